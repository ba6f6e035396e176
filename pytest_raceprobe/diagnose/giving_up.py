"""Tells, from two traces, whether an actor that gave up waiting only said so, or went on to act."""

from collections import Counter
from collections.abc import Hashable, Sequence, Set

from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.failing_step import up_to_failure
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.tasks import is_of_a_loop, is_task, thread_of
from pytest_raceprobe.model.trace import Access, Event, Timer, Trace, Verb
from pytest_raceprobe.search.failing_statement import resources_checked
from pytest_raceprobe.search.timers import POLLING_ROUNDS, expired_during
from pytest_raceprobe.system import source

_CHECKS = ("AssertionError", "Failed")
_REMOVALS = (Verb.TAKES_FROM, Verb.REMOVES, Verb.RENAMES, Verb.REPLACES)


def suspects(failed: Trace, control: Trace, failure: Incident) -> list[Timer]:
    """List the timers that ran out before the failure, and that don't when nothing is paused.

    One that runs out just as often in a passing run is a sleep, whatever it's called. Sleeps count
    only as the rounds of a loop that ends when something has happened.
    """
    expired = [one for one in failed.timers if one.has_expired and one.ended <= failure.time]
    counts, usual = (
        Counter(one.key for one in timers if one.has_expired)
        for timers in (expired, control.timers)
    )
    in_one_pause: Counter[str] = Counter()
    for wait in failed.waits:
        in_one_pause |= Counter(one.key for one in expired_during(wait, failed))

    def is_suspect(timer: Timer) -> bool:
        count, control_count = counts[timer.key], usual[timer.key]
        if count == control_count or timer.kind == "limit":
            return count != control_count
        return count > max(1, control_count) or in_one_pause[timer.key] >= POLLING_ROUNDS

    return list(filter(is_suspect, expired))


def has_acted(given_up: Sequence[Timer], failure: Incident, failed: Trace, passed: Trace) -> bool:
    """`given_up` are the timers and readings without which it passed, and `passed` is that run."""
    lines = {frame[:2] for frame in failure.frames}
    last = given_up[-1]
    events = [one for one in failed.events if one.site and one.time <= failure.time]
    last_uses = _last_uses(events)
    # A pool raises its worker's exception again in another actor, so ask who ran the line.
    until_failure = up_to_failure(failed, failure)
    failing, needed = until_failure.failing, resources_checked(until_failure)
    if any(_takes_the_late_answer(timer, events) for timer in given_up if timer.kind == "limit"):
        return True
    if last.where in lines or (last.via in lines and thread_of(last.actor) == failure.actor):
        return False  # the wait itself raised the failure
    since = next((one.ended for one in given_up if one.kind == "limit"), last.began)
    threads = {thread_of(one.actor) for one in given_up}
    changes = [
        (event, access)
        for event in events
        if event.time > since and thread_of(event.actor) in threads
        if not _is_machinery(event, failed)
        for access in event.accesses
        if access.mode in ("write", "send")
        if access.is_external or _is_felt(event, access, last_uses)
    ]
    if any(_is_new_or_again(event, access, events, passed) for event, access in changes):
        return True
    if any(_undoes_the_late_ones_work(event, access, failed, needed) for event, access in changes):
        return True
    if failure.actor in threads or (failing and thread_of(failing.actor) in threads):
        return False
    if any(_ends_at_a_lock(one, failed) for one in given_up):
        return True
    # Another actor that gives up can only report by leaving something for a check to find.
    goes_on = changes and any(
        (one.strand, one.key) == (timer.strand, timer.key) and one.began > changes[0][0].time
        for timer in (given_up[0], last)
        for one in failed.timers
    )
    return bool(goes_on) or failure.name not in _CHECKS


def _undoes_the_late_ones_work(
    event: Event, change: Access, trace: Trace, needed: Set[Hashable]
) -> bool:
    """Whether it went on to change what the failure is about, and the held actor then did too.

    That is what the wait was there to prevent, as when `acquire(timeout)` is ignored. To add to a
    container undoes nothing, and is how a watcher reports.
    """
    if change.mode != "write" or change.verb is Verb.ADDS_TO or change.resource not in needed:
        return False
    held = {wait.strand for wait in trace.waits} - {event.strand}
    later = (one for one in trace.events if one.strand in held and one.time > event.time)
    uses = (access for one in later for access in one.accesses)
    return any((one.resource, one.mode) == (change.resource, "write") for one in uses)


def _ends_at_a_lock(timer: Timer, trace: Trace) -> bool:
    """Whether its strand went on to ask for a lock that it never got, as in a deadlock."""
    own = (one for one in reversed(trace.events) if one.strand == timer.strand and one.site)
    if (last := next(own, None)) is None:
        return False
    return last.time > timer.began and any(one.mode == "lock" for one in last.accesses)


def _is_machinery(event: Event, trace: Trace) -> bool:
    """A timeout has its own paths through locks, loops and logging, and they do no harm."""
    module = sites.split(event.site)[0]
    return (
        is_of_a_loop(module)
        or module.startswith("anyio.")
        or source.is_standard(trace.point(event.site).file)
    )


def _last_uses(events: list[Event]) -> dict[Hashable, dict[int, float]]:
    uses: dict[Hashable, dict[int, float]] = {}
    for event in events:
        for access in event.accesses:
            uses.setdefault(access.resource, {})[event.strand] = event.time
    return uses


def _is_felt(event: Event, change: Access, last_uses: dict[Hashable, dict[int, float]]) -> bool:
    """Whether another strand used the resource afterwards."""
    uses = last_uses[change.resource].items()
    return any(strand != event.strand and time > event.time for strand, time in uses)


def _takes_the_late_answer(timer: Timer, events: list[Event]) -> bool:
    """Whether it waited again where it had given up, and then took something."""
    own = [one for one in events if one.strand == timer.strand]
    waited = next((one for one in reversed(own) if one.time <= timer.ended), None)
    again = [one for one in own if waited and one.site == waited.site and one.visit > waited.visit]
    if is_task(timer.actor):
        return any(Verb.RESUMES in (use.verb for use in one.accesses) for one in again)
    uses = [access for event in again for access in event.accesses]
    taken = {one.resource for one in uses if one.mode == "write" and one.method != "wait"}
    return any(one.mode == "receive" and one.resource in taken for one in uses)


def _is_new_or_again(event: Event, access: Access, events: list[Event], passed: Trace) -> bool:
    """Whether it removes what a passing run leaves, or does once more what that does already."""

    def times(among: list[Event]) -> int:
        return len({(one.strand, one.visit) for one in among if one.site == event.site})

    usual = times(passed.events)
    if access.is_weak and access.mode == "write":
        return False
    return times(events) > usual and (usual > 0 or access.verb in _REMOVALS)
