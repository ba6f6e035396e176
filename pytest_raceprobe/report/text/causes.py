"""Every sentence about a cause, and the fix that follows from it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, assert_never

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Verb
from pytest_raceprobe.report import words
from pytest_raceprobe.report.causes import (
    Always,
    Cause,
    Deadlock,
    Doubt,
    EarlierRuns,
    EarlyExit,
    EarlyUse,
    Late,
    LateNative,
    Order,
    Outlasted,
    PortInUse,
    RankAhead,
    TooLate,
    UnderCondition,
    Unknown,
    Use,
)
from pytest_raceprobe.report.model import Counts, Finding, OutlastedTimer

_MOST_CLAUSES = 3
_NOUNS = {"read": "read", "write": "store"}
_MODES = {"read": "reads", "write": "writes", "lock": "takes"}
_VERBS = {
    Verb.ITERATES: "iterates over",
    Verb.ADDS_TO: "adds to",
    Verb.TAKES_FROM: "takes from",
    Verb.LOOKS_AT: "looks at",
    Verb.CALLS: "calls {method}() on",
    Verb.USES: "uses",
    Verb.LOOKS_FOR: "looks for",
    Verb.LISTS: "lists",
    Verb.CHANGES: "changes",
    Verb.CREATES: "creates",
    Verb.RENAMES: "renames",
    Verb.REPLACES: "replaces",
    Verb.REMOVES: "removes",
    Verb.LOCKS: "locks",
    Verb.SIGNALS: "sends",
    Verb.SETS_HANDLER: "sets a handler for",
    Verb.BINDS: "binds",
    Verb.CONNECTS: "connects to",
    Verb.SENDS_TO: "sends to",
    Verb.CALLS_COLLECTIVE: "calls a collective on",
    Verb.ISSUES: "uses",
    Verb.CANCELS: "cancels",
    Verb.COMPLETES: "completes",
    Verb.RESUMES: "resumes",
    Verb.RETAKES: "retakes",
    Verb.UNLOCKS: "unlocks",
    Verb.KILLS: "signals",
    Verb.ENDS: "ends",
    Verb.WAITS_FOR: "waits for",
    Verb.LETS_GO: "lets go of",
    Verb.CALLS_MOCK: "calls",
    Verb.PATCHES: "patches",
    Verb.RESTORES: "restores",
}
_MOMENTS = {
    "start": "goes on, after it has started",
    "woken": "goes on, after it has been woken",
    "waking": "goes on, after it has woken another thread",
    "sent": "goes on, after it has sent",
    "received": "goes on, after it has received",
    sites.SHUTDOWN: "the interpreter shuts down",
    sites.EXIT: "the process exits",
}
_ENDED_BY = dict.fromkeys(
    ("pt_gloo_runloop", "gloo_tcp_loop"), "call dist.destroy_process_group() before the rank exits"
)


class _Words(NamedTuple):
    """Of one kind of condition. A fault's sentence names its `actor` and `resource`."""

    sentence: str
    cure: str


_CONDITIONS = {
    "hash_seed": _Words(
        "the order of a set, which differs with each interpreter's hash seed, decides it",
        "walk sorted(...) where the order of a set matters. A fixed seed only hides it",
    ),
    "random_seed": _Words(
        "what it draws from a global generator (random, NumPy or torch) decides it",
        "seed the generator in the test, or make the test hold for every draw",
    ),
    "port_taken": _Words(
        "{actor} picks a free port and lets it go, so another process can take it before it's "
        "bound again",
        "keep the socket open and pass it on, have the server bind port 0 itself, or retry with "
        "another port",
    ),
    "wall_clock": _Words(
        "a new {resource} begins between two readings of the clock",
        "read the clock once, or freeze it in the test",
    ),
    "short_read": _Words(
        "a read in {actor} gives {resource}, as a socket or pipe may, and that is taken for all",
        "read in a loop until the whole message is there, or through a buffered file such as "
        "socket.makefile()",
    ),
    "killed": _Words(
        "{actor} is killed while it holds {resource}, and leaves it behind as it was",
        "use a lock that dies with its holder, such as fcntl.flock, and write a file under "
        "another name and rename it",
    ),
}


class _Said(NamedTuple):
    """What one cause puts into a finding."""

    cause: str = ""
    fix: str = ""
    explanation: str = ""


def told(finding: Finding, causes: Sequence[Cause], remarks: Iterable[str] = ()) -> Finding:
    """Return the finding with these causes in words. The first that has a fix gives it."""
    said = list(map(_said, causes))
    sentences: list[list[str]] = [[]]
    for cause, words_of in zip(causes, said, strict=True):
        if isinstance(cause, Outlasted | Deadlock):
            sentences.append([])
        sentences[-1] += [words_of.cause] * bool(words_of.cause)
    clauses = (list(dict.fromkeys(sentence))[:_MOST_CLAUSES] for sentence in sentences)
    return replace(
        finding,
        cause=". ".join(filter(None, map(", and ".join, clauses))),
        fix=next(filter(None, (one.fix for one in said)), ""),
        explanation="; ".join(filter(None, (*(one.explanation for one in said), *remarks))),
        fails_always=any(isinstance(one, Always) and one.runs > 1 for one in causes),
    )


def hedged(finding: Finding) -> Finding:
    """Mark a cause that no experiment has confirmed. No fix follows from it."""
    cause = finding.cause and f"unconfirmed: {finding.cause}"
    return replace(finding, cause=cause, fix="")


def _said(cause: Cause) -> _Said:
    match cause:
        case Order():
            return _Said(_order(cause), _fix_of_order(cause))
        case Late():
            return _Said(_late(cause), _fix_between(cause.ranks))
        case LateNative():
            return _late_native(cause)
        case EarlyExit(process, actor, place):
            return _Said(
                f"{process} exits before {actor} has run {place}, which needs it to be running",
                f"keep {process} running until {actor} is past that line, as with a barrier",
            )
        case EarlyUse(actor, resource):
            what = f"uses {resource}" if resource else "goes on"
            fix = "call wait() on the collective's handle first"
            return _Said(f"{actor} {what} before its collective has finished", fix)
        case Deadlock():
            return _deadlock(cause)
        case Outlasted():
            return _outlasted(cause)
        case TooLate(late):
            return _Said(words.margin_text(replace(late, text="")).rstrip())
        case UnderCondition(kind, actor, resource):
            sentence, cure = _CONDITIONS[kind]
            return _Said(sentence.format(actor=actor, resource=resource), explanation=cure)
        case PortInUse(was_fault_tried):
            more = "" if was_fault_tried else ". --race-faults=ports shows where it's let go"
            return _Said(
                "the port was taken before it was bound: one that is picked and let go, or fixed, "
                "is free for any process to take",
                explanation=_CONDITIONS["port_taken"].cure + more,
            )
        case EarlierRuns():
            return _earlier_runs(cause)
        case Always(1):
            return _Said(
                explanation="it failed in its only run, without pauses: run it again to see it"
            )
        case Always(runs):
            return _Said(
                explanation=f"it fails every time, so it's no flake: all {runs} runs failed in the "
                "same way, without pauses too"
            )
        case Unknown():
            return _Said(explanation=_unknown(cause))
        case _:
            assert_never(cause)


def _does(use: Use) -> str:
    return (_VERBS.get(use.verb) or _MODES[use.mode]).format(method=use.method)


def _order(order: Order) -> str:
    first, second, resource = order.first, order.second, order.resource
    if order.is_half_done:
        return f"{first.actor} reads {resource} while {second.actor} is still writing it"
    if second.verb is Verb.ENDS:
        return f"{first.actor} {_does(first)} {second.actor} while that is still running"
    if order.is_only_between and order.interrupted is not None:
        again = " again" if _does(second) == _does(order.interrupted) else ""
        return (
            f"{first.actor} {_does(first)} {resource} after {second.actor} "
            f"{_does(order.interrupted)} it, but before {second.actor} {_does(second)} it{again}"
        )
    sentence = f"{first.actor} {_does(first)} {resource} before {second.actor} {_does(second)} it"
    if order.is_variable and {first.mode, second.mode} == set(_NOUNS):
        return f"the {_NOUNS[first.mode]} comes before the {_NOUNS[second.mode]}: {sentence}"
    return sentence


def _fix_of_order(order: Order) -> str:
    look, change = order.interrupted, order.second
    is_a_call = change.verb in (Verb.CALLS, Verb.CALLS_MOCK)
    if look is not None and (look.mode, change.mode) == ("read", "write") and not is_a_call:
        return (
            f"hold one lock from the look at {order.resource} to the change, "
            "or use one call that does both"
        )
    return _fix_between(order.ranks)


def _fix_between(ranks: RankAhead | None) -> str:
    if ranks is None:
        return ""
    ahead, behind, call = ranks.ahead, ranks.behind, ranks.call
    return {
        "plainly": f"have {ahead} wait for {behind} first, as with a barrier",
        "left the call": f"{ahead} has returned from {call}() while {behind} is still in it: "
        f"have {ahead} wait for {behind} there or after it, as with a barrier",
        "left its callers": f"have {ahead} wait until its peers' calls have returned, as with a "
        "barrier, before it goes on",
        "called early": f"have callers of {call}() wait for {behind} first, as with a barrier",
    }[ranks.how]


def _late(late: Late) -> str:
    actor, place = late.actor, late.place
    sentence = {
        "reach": f"{actor} is late to reach {place}",
        "resume": f"{actor} is late to resume from {place}",
        "retake a lock": f"{actor} has been woken at {place}, but is late to retake the lock",
        "reply": f"{actor} is late to reply to a peer's call of {late.call}()",
        "run on the GPU": f"the stream of {actor} is late at {place}",
    }[late.to]
    if late.other:
        return f"{sentence}, and {late.other} runs {late.other_place} without waiting for it"
    return sentence


def _deadlock(deadlock: Deadlock) -> _Said:
    sentence = "; ".join(
        f"{wait.actor} waits at {wait.place} for {wait.lock}, which "
        f"{f'{wait.holder} holds' if wait.holder else 'it holds already'} since {wait.taken_at}"
        for wait in deadlock.waits
    )
    if not deadlock.is_cycle:
        return _Said(sentence)
    fix = "take the locks in one order everywhere, or let go of one before taking the next"
    fix = fix if len(deadlock.waits) > 1 else "let go of the lock first, or use an RLock"
    return _Said(f"deadlock: {sentence}", fix)


def _outlasted(cause: Outlasted) -> _Said:
    timer, late = cause.timer, cause.late
    who, length = late.actor, words.milliseconds(1000 * timer.seconds)
    place = f"{late.file}:{late.line}" if late.file else late.text
    at, is_its_own = f"{timer.file}:{timer.line}", who == timer.actor
    done = f"got past {place}"
    if cause.is_native:
        done = f"done the work of {place}" if late.file else "done its work"
    counting = f"and counts on {who} having {done} by then"
    if timer.kind == "clock":
        counted = "itself" if is_its_own else who
        sentence = (
            f"{timer.actor} reads the clock, and counts on {counted} not being slow at {place}"
        )
        fix = "allow more time, or give the code a clock that the test controls"
    elif timer.kind == "sleep":
        sentence = f"{timer.actor} sleeps {length} {counting}"
        fix = (
            "" if is_its_own else f"wait for {who}, with an event or a join, in place of the sleep"
        )
    elif cause.is_timing:
        sentence = f"{timer.actor} waits up to {length} {counting}"
        fix = (
            "raise the limit, which costs nothing while the test passes, or handle its running out"
        )
    else:
        sentence = (
            f"{timer.actor} gives up after {length} at {at}, and goes on as if {who} had {done}"
        )
        fix = f"wait for {who} itself, or go no further when that limit runs out"
    if is_its_own and timer.kind == "limit":
        sentence = f"the limit of {length} at {at} runs out while {who} is at {place}"
        if not cause.is_timing:
            sentence += ", and what it cuts short is left half done"
            fix = "when that limit runs out, undo or finish what was under way"
    if cause.shared and fix:
        fix += f". If the two may overlap, put a lock around their use of {cause.shared}"
    return _Said(f"{sentence}. It fails if {who} is {words.milliseconds(late.ms)} late", fix)


def _earlier_runs(cause: EarlierRuns) -> _Said:
    sentence = (
        "it can't run twice in one process: its first run passes, and its second fails"
        if cause.runs == 1
        else "an earlier trial leaves something behind in its process: it fails after "
        f"{cause.runs} runs there, with or without pauses"
    )
    advice = "undo what it leaves behind, or run each trial in a copy: isolate=True, --race-isolate"
    return _Said(sentence, explanation=advice)


def _late_native(late: LateNative) -> _Said:
    process, _, name = late.thread.rpartition("/")
    whose = "its" if process == late.other else f"{process}'s"
    thread = f"{whose} native thread" + ("" if name == sites.UNNAMED else f" {name}")
    work = f"the work of {late.work}" if late.work else "its work"
    state = {
        "starting": f"is still starting for {work}" if late.work else "is still starting",
        "woken": f"has yet to take up {work}",
        "at work": f"is still finishing {work}",
    }[late.state]
    if late.exits:
        fix = _ENDED_BY.get(name, "wait for that thread, or stop it, before the process exits")
        return _Said(f"{late.other} exits while {thread} {state}", fix)
    if not late.other_place:
        return _Said(f"{thread} is late with {work}")
    fix = f"wait for {work} before {late.other_place}" if late.work else ""
    return _Said(f"{late.other} runs {late.other_place} while {thread} {state}", fix)


def moment_in_words(site: str) -> str | None:
    """Return the text of a step that is at no line."""
    return _MOMENTS.get(sites.split_native(site)[0] or site)


def _unknown(unknown: Unknown) -> str:
    replay, control = unknown.replay, unknown.control
    more = f": raise `{unknown.limit}`" if unknown.limit else ""
    counts = f"the best schedule failed {words.ratio(replay)}"
    counts += f", against {words.ratio(control)} left alone" if control.trials else ""
    match unknown.doubt:
        case Doubt.NO_TIME:
            return f"no time was left to search for its cause{more}"
        case Doubt.ALONE:
            return "it fails without pauses, and has no second thread or process to race with"
        case Doubt.NOT_REPRODUCED:
            in_time = more and f", in the time that it had{more}"
            return f"no order was found that makes it fail again{in_time}"
        case Doubt.NO_DIFFERENCE:
            why = "it fails about as often without pauses, so the order is probably not the cause"
            return f"{why} ({counts})" if replay.trials else why
        case Doubt.UNDECIDED:
            return f"{counts}, which could be chance" + (more and f". The time ran out{more}")


def only_outlasted(timer: OutlastedTimer | None) -> str:
    limit = f"the limit at {timer.file}:{timer.line}  {timer.text}" if timer else "a limit"
    return f"the pause only outlasts {limit}"


def remarks_on_replay(
    schedule: Schedule, contrast: Counts | None, *, is_reliable: bool
) -> list[str]:
    """Say what else a confirmed replay needs, what it was compared with, and if it may pass."""
    settings = ["one CPU"] if schedule.one_cpu else []
    if schedule.switch_interval:
        settings.append(f"a thread switch interval of {schedule.switch_interval:g} s")
    if schedule.scatter is not None:
        settings.append("pauses scattered over the test's own code")
    remarks = [f"it shows with {' and '.join(settings)}"] if settings else []
    if contrast is not None and schedule.pauses:
        passes = contrast.trials - contrast.failures
        remarks.append(f"without this order it passed {passes} runs of {contrast.trials}")
    if not is_reliable:
        remarks.append("no order was found that fails every time; this one came nearest")
    return remarks


def remarks_on_late_target(*, is_in_real_time: bool) -> list[str]:
    remarks = [
        "no order was found that needs no such lateness. A machine that stalls would give this "
        "failure, but so may a hang that the search has missed"
    ]
    return remarks + ["so long a lateness was tried on the trial clock only"] * (
        not is_in_real_time
    )
