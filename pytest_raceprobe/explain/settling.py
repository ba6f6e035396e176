"""Explains a race with a thread that no pause can reach, such as one that C++ has started.

Nothing can make that thread late, but the code that races with it can be. So this looks for the
line after which a delay prevents the failure, and before which it doesn't.
"""

from typing import NamedTuple

from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.explain.seeds import chance_of_split
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import STRAND_BITS, Event, Trace

DELAY_MS = 200
_LUCK = 0.02
_MOST_RUNS = 8  # on each side of the line
_RUNS_TO_PASS = 2  # while the line is looked for
_MOST_LINES = 30
_MOST_TOO_LATE = 5  # lines at the end where the harm is done already


class Settling(NamedTuple):
    """A line whose work goes on unseen, and the runs that show it."""

    line: Event
    trace: Trace
    is_last: bool  # its process or thread then ends
    runs: int  # with the delay before it. As many with the delay after it all passed
    failures: int


def find(experiments: Experiments, failed: Attempt) -> Settling | None:
    """Find the line, going back from the end. Copies are all delayed alike, so keep their order."""
    lines = _lines(failed.trace)
    if len(lines) < 2:
        return None
    experiments.begin("settle")

    def fails(line: Event) -> bool:
        pause = Pause(actor="*", at=line.site, visit=line.visit, ms=DELAY_MS)
        return experiments.run(Schedule((pause,), real_time=True)).failure is not None

    after = None
    for count, before in enumerate(reversed(lines[-_MOST_LINES:]), 1):
        if not any(fails(before) for _ in range(_RUNS_TO_PASS)):
            after = before
        elif after is not None or count == _MOST_TOO_LATE:
            break
    if after is None or after is before:
        return None
    failures = 0
    for runs in range(1, _MOST_RUNS + 1):
        if fails(after):
            return None
        failures += fails(before)
        if chance_of_split(runs, failures, runs, 0) < _LUCK:
            is_last = after is lines[-1] and after.site.endswith(sites.RETURN_TEXT)
            return Settling(before, failed.trace, is_last, runs, failures)
    return None


def _lines(trace: Trace) -> list[Event]:
    """List a child's own statements, unless some actor in Python could be the other side.

    None can if each child has one thread and runs the same lines, while the test only waits.
    """
    events = [one for one in trace.events if one.site]
    own = [one for one in events if one.phase == "start" and trace.point(one.site).is_own]
    by_strand: dict[int, list[Event]] = {}
    for event in own:
        if event.process != own[0].process:
            by_strand.setdefault(event.strand, []).append(event)
    lines = next(iter(by_strand.values()), [])
    in_children = {one.strand for one in events if lines and one.process != own[0].process}
    are_copies = len({tuple(one.site for one in each) for each in by_strand.values()}) == 1
    if not are_copies or len({strand >> STRAND_BITS for strand in in_children}) < len(in_children):
        return []
    meanwhile = (one for one in own if lines[0].time < one.time < lines[-1].time)
    return [] if any(one.strand not in by_strand for one in meanwhile) else lines
