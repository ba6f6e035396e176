"""Explains a race with a thread that no pause can reach, such as one that C++ has started.

Nothing can make that thread late, but the code that races with it can be. So this looks for the
line after which a delay prevents the failure, and before which it doesn't.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pytest_raceprobe.experiment.compare import Answer, Arm, compare
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import STRAND_BITS, Event, Trace

DELAY_MS = 200
_RUNS_TO_PASS = 2  # while the line is looked for
_MOST_LINES = 12
_MOST_TOO_LATE = 5  # lines at the end where the harm is done already


class Settling(NamedTuple):
    """A line whose work goes on unseen, and the runs that show it."""

    line: Event
    trace: Trace
    is_last: bool  # its process or thread then ends
    delayed_before: Arm
    delayed_after: Arm


def find(experiments: Experiments, trace: Trace) -> Settling | None:
    """Find the line among those of a trace, which needn't be of a failure.

    Copies of a child are all delayed alike, so they keep their order. Nothing is recorded, since
    that may itself give the thread the time that it needs.
    """
    lines = _lines(trace)[-_MOST_LINES:]
    experiments.begin("settle")

    def fails(index: int) -> bool:
        pause = Pause(actor="*", at=lines[index].site, visit=lines[index].visit, ms=DELAY_MS)
        schedule = Schedule((pause,), records="nothing", real_time=True)
        return experiments.run(schedule).failure is not None

    index = _latest_too_early(fails, len(lines))
    while index is not None and index + 1 < len(lines):
        before, after = Arm(partial(fails, index)), Arm(partial(fails, index + 1))
        if _is_cured(before, after, experiments):
            is_last = index + 2 == len(lines) and lines[-1].site.endswith(sites.RETURN_TEXT)
            return Settling(lines[index], trace, is_last, before, after)
        index = index + 1 if after.failures else None  # it had only passed by luck
    return None


def _is_cured(before: Arm, after: Arm, experiments: Experiments) -> bool:
    return compare(before, after, experiments.budget, unless=lambda: after.failures) is Answer.MORE


def _latest_too_early(fails: Callable[[int], bool], count: int) -> int | None:
    """Go back from the last line, to the first where a delay fails though a later one passed."""
    has_passed = False
    for index in reversed(range(count if count > 1 else 0)):
        if not any(fails(index) for _ in range(_RUNS_TO_PASS)):
            has_passed = True
        elif has_passed:
            return index
        elif count - index == _MOST_TOO_LATE:
            break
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
