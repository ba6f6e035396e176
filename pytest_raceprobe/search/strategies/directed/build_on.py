"""Adds a flip to a schedule that showed a new order without failing.

A coverage-guided fuzzer keeps its inputs in the same way (AFL; for schedules, RFF, ASPLOS 2024).
It reaches races that need two or three orders at once.
"""

from pytest_raceprobe.search.flips import flips
from pytest_raceprobe.search.knowledge import Lesson
from pytest_raceprobe.search.strategies.directed.reverse import Candidate, Reverse

# Nearly all real bugs need an order of at most four accesses (Lu et al., ASPLOS 2008).
_MOST_PAUSES = 3
_PER_PAUSE = 0.4  # each further order that a race needs makes it rarer
_NEW_CODE = 4.0  # a path that only a pause opens is one that the tests never ran
_SEEN_BEFORE = 0.3  # `reverse` has these two lines already


class BuildOn(Reverse):
    """Reverses the conflicts that only an earlier pause brought about."""

    name, share = "build_on", 2.5

    def gather(self, lesson: Lesson) -> None:
        attempt = lesson.attempt
        base, trace = attempt.schedule.pauses, attempt.trace
        if not 0 < len(base) < _MOST_PAUSES or attempt.failure or attempt.schedule.scatter:
            return
        if len(trace.reached()) < len(base) or any(pause.ms for pause in base):
            return
        began = trace.waits[0].began
        later = [one for one in lesson.conflicts if one.first.event.time > began]
        new = {conflict.lines for conflict in lesson.new_conflicts}
        for flip in flips(later, trace):
            if all((flip.pause.actor, flip.pause.at) != (one.actor, one.at) for one in base):
                value = flip.promise * _PER_PAUSE ** len(base)
                value *= _NEW_CODE if flip.lines & lesson.new_sites else 1.0
                value *= 1.0 if flip.lines in new else _SEEN_BEFORE
                self.add(Candidate(flip._replace(promise=value), base))
