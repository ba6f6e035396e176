"""Tells a pause that only outlasted the test's own sleep or timeout from one that shows a race."""

import re
from collections.abc import Iterable

from pytest_raceprobe.agent import source
from pytest_raceprobe.diagnose.evidence import Dwell, Evidence
from pytest_raceprobe.diagnose.stacks import Locator

TIMED_WAIT = re.compile(
    r"sleep|timeout|\.(join|wait|wait_for|get|put|result|acquire|poll|select)\([^)]", re.IGNORECASE
)
_ABOUT_TIME = re.compile(
    r"time|elapsed|ttl|deadline|sleep|wait|delay|expir|duration|interval|second|took|lease|stale"
    r"|monotonic|perf_counter|latency|grace|period|budget|limit|_ms\b|_s\b|\bstart",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?<![\w.])(\d*\.\d+|\d+)(?![\w.])")


def outlasted_timer(
    evidence: Evidence, shortest: float, locator: Locator, own_files: Iterable[str]
) -> str | None:
    """Which timer a pause of `shortest` seconds outlasts, given a watched trial that failed.

    An expired timeout proves nothing alone, since a lost wake-up ends in one too. It must run
    out during the pause, and be about as long as the pause has to be.
    """
    pauses = [pause for pause in evidence.pauses if pause.seconds > 0]
    if not pauses:
        return None
    began = min(pause.time for pause in pauses)
    ended = max(pause.time + pause.seconds for pause in pauses)
    if _work_filled(evidence, began, ended, shortest):
        return None
    waited: dict[str, list[Dwell]] = {}
    for dwell in evidence.dwells:
        text = evidence.functions[dwell.place[:2]].text(dwell.place)
        is_idle = dwell.cpu_after - dwell.cpu_before < (dwell.ended - dwell.began) / 4
        if began < dwell.ended <= ended and is_idle and TIMED_WAIT.search(text):
            waited.setdefault(dwell.actor, []).append(dwell)
    for actor, dwells in waited.items():
        if sum(dwell.ended - dwell.began for dwell in dwells) >= shortest / 2:
            longest = max(dwells, key=lambda dwell: dwell.ended - dwell.began)
            return f"the wait of {actor} at {_own_line(evidence, longest, locator)}"
    files = {*own_files, *(f.file for f in evidence.functions.values() if f.kind == source.OWN)}
    return _matching_constant(sorted(files), shortest, locator)


def _work_filled(evidence: Evidence, began: float, ended: float, shortest: float) -> bool:
    """Whether the pause has to be that long because another actor has that much to do."""
    for process in evidence.processes.values():
        if began < process.began < ended and process.cpu_at_start >= shortest / 4:
            return True  # an interpreter starting
    by_actor: dict[str, list[Dwell]] = {}
    for dwell in sorted(evidence.dwells, key=lambda dwell: dwell.ended):
        by_actor.setdefault(dwell.actor, []).append(dwell)
    for dwells in by_actor.values():
        during = [dwell for dwell in dwells if began < dwell.ended <= ended]
        if during and during[-1].cpu_after - during[0].cpu_before >= shortest / 4:
            # One that spins for as long as the pause lasts is waiting, not working.
            late = [dwell for dwell in during if dwell.began > ended - (ended - began) / 5]
            if not late or late[-1].cpu_after - late[0].cpu_before < (ended - began) / 20:
                return True
    return False


def _own_line(evidence: Evidence, dwell: Dwell, locator: Locator) -> str:
    """The line of the test's own code that led to a wait, which may be deep in a library."""
    own = [
        visit
        for visit in evidence.visits
        if visit.site.actor == dwell.actor and visit.depth == 0 and visit.time <= dwell.began
    ]
    place = dwell.place
    if evidence.functions[place[:2]].kind != source.OWN and own and own[-1].site.place.line > 0:
        place = own[-1].site.place
    function = evidence.functions[place[:2]]
    return f"{locator.short(function.file)}:{place.line}  {function.text(place)}"


def _matching_constant(files: Iterable[str], shortest: float, locator: Locator) -> str | None:
    """For a limit that nobody waits on, such as `assert elapsed < 0.5` or a cache's ttl."""
    for file in files:
        for number, line in enumerate(source.source_lines(file), 1):
            code = line.partition("#")[0]
            if not _ABOUT_TIME.search(code) or "raceprobe" in code:
                continue
            for literal in map(float, _NUMBER.findall(code)):
                if any(
                    0.8 * shortest <= value <= 1.6 * shortest for value in (literal, literal / 1000)
                ):
                    return f"the limit at {locator.short(file)}:{number}  {code.strip()}"
    return None
