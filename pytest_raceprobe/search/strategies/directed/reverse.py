"""Forces each conflict of a survey the other way, as RaceFuzzer does (Sen, PLDI 2008)."""

import math
from collections import Counter
from dataclasses import replace
from random import Random
from typing import NamedTuple

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.search.flips import Flip, flips
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.orders import family
from pytest_raceprobe.search.strategy import Strategy
from pytest_raceprobe.search.timers import is_proof

_MOST_CANDIDATES = 3_000
# What is left of a flip's promise after each trial of its site, and of its two lines.
_SITE_TRIED, _LINES_TRIED = 0.6, 0.7
_ORDERED = 0.05  # a trial has shown that the two lines can't swap
_LEAST_DRAW = 0.95  # a promise is scaled by a draw from this to 1, to break ties


class Candidate(NamedTuple):
    """A flip, and the pauses that led to the trace in which it was seen."""

    flip: Flip
    base: tuple[Pause, ...] = ()


class Reverse(Strategy):
    """Tries each flip once, the most promising first."""

    name, share = "reverse", 6.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._candidates: dict[tuple[Pause, ...], Candidate] = {}
        self._tried: set[tuple[Pause, ...]] = set()
        self._tries: Counter[object] = Counter()
        self._running: Candidate | None = None

    def add(self, candidate: Candidate) -> None:
        pauses = (*candidate.base, candidate.flip.pause)
        known = self._candidates.get(pauses)
        has_room = len(self._candidates) < _MOST_CANDIDATES and pauses not in self._tried
        if has_room and (known is None or known.flip.promise < candidate.flip.promise):
            self._candidates[pauses] = candidate

    def propose(self, rng: Random) -> Schedule | None:
        if not self._candidates:
            return None
        ordered = self.knowledge.ordered

        def worth(pauses: tuple[Pause, ...]) -> float:
            flip = self._candidates[pauses].flip
            value = flip.promise * (_ORDERED if flip.lines in ordered else 1.0)
            value *= (
                _SITE_TRIED ** self._tries[_site(flip)] * _LINES_TRIED ** self._tries[flip.lines]
            )
            return float(value * rng.uniform(_LEAST_DRAW, 1.0))

        pauses = max(self._candidates, key=worth)
        self._running = self._candidates.pop(pauses)
        flip = self._running.flip
        self._tried.add(pauses)
        self._tries.update((_site(flip), flip.lines))
        return self.knowledge.schedule(*pauses, gap=flip.gap, records=self.knowledge.recording)

    def observe(self, lesson: Lesson) -> None:
        running, self._running = self._running, None
        trace = lesson.attempt.trace
        if running is not None and running.flip.pause.is_order:
            waits = [one for one in trace.waits if one.rule == len(running.base)]
            waits = [one for one in waits if one.kind == "order"]
            has_turned = any(wait.ending == "passed" for wait in waits)
            if has_turned or any(is_proof(one, running.flip.pause.until, trace) for one in waits):
                self.knowledge.note_flip(running.flip.lines, has_turned)
        elif running is not None:
            self._weigh_orders(running, trace)
        if running is not None and len(running.base) not in trace.reached():
            # Caches make a later trial differ from its survey, and then the visits do too.
            pause = replace(running.flip.pause, visit=1)
            self.add(running._replace(flip=running.flip._replace(pause=pause)))
        self.gather(lesson)

    def _weigh_orders(self, loose: Candidate, trace: Trace) -> None:
        """Giving way has shown how far the others can get while an actor is held there."""
        wait = next((one for one in trace.waits if one.rule == len(loose.base)), None)
        if wait is None or wait.ending not in ("idle", "unseen"):
            return
        ended = wait.began + wait.seconds
        reached = {event.site for event in trace.events if wait.began <= event.time <= ended}
        for pauses, (flip, base) in list(self._candidates.items()):
            if base == loose.base and flip.pause.is_order and _site(flip) == _site(loose.flip):
                factor = 1 / _SITE_TRIED if flip.pause.until in reached else _ORDERED
                self._candidates[pauses] = Candidate(
                    flip._replace(promise=flip.promise * factor), base
                )

    def gather(self, lesson: Lesson) -> None:
        """Up to its first pause any trial ran as a survey would, and may show what that didn't."""
        trace = lesson.attempt.trace
        began = trace.waits[0].began if trace.waits else math.inf
        is_survey = self.knowledge.surveys and trace is self.knowledge.surveys[0]
        conflicts = lesson.conflicts if is_survey else lesson.new_conflicts
        early = [one for one in conflicts if is_survey or one.first.event.time < began]
        for flip in flips(early, trace):
            self.add(Candidate(flip))


def _site(flip: Flip) -> tuple[str, str]:
    return family(flip.pause.actor), flip.pause.at
