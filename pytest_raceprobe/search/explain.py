"""From failing trials to a plan that fails reliably, with the fewest and shortest pauses."""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_raceprobe.agent.source import LABEL, RETURN
from pytest_raceprobe.diagnose.evidence import Visit
from pytest_raceprobe.plan import Hold, Plan
from pytest_raceprobe.search.atlas import Atlas
from pytest_raceprobe.search.candidates import MOST_PAUSES, Candidates, Sample
from pytest_raceprobe.search.lab import SHORT_MS, SHORTEST_MS, Lab, OutOfTime, Run, scaled, total_ms
from pytest_raceprobe.search.shrink import fewest_holds, last_true

_MOST_STEPS = 100
# Where failures are dear, one lucky run can carry a step. So what is kept must fail this often.
_SURE_HITS = 4


@dataclass(frozen=True)
class Cause:
    plan: Plan
    reliable: bool
    shortest_ms: float | None = None
    fails_when_short: bool = False


class Explainer:
    def __init__(
        self,
        run: Callable[[Plan], Run],
        time_left: Callable[[], float],
        atlas: Atlas,
        rng: random.Random,
        max_pause_ms: float,
    ) -> None:
        self._lab = Lab(run, time_left)
        self._atlas, self._rng, self._max_ms = atlas, rng, max_pause_ms
        self._found: Plan | None = None
        self._shortest_ms: float | None = None

    def explain(self, samples: Sequence[Sample], near: Sequence[tuple[str, int]]) -> Cause | None:
        """`near` are the files and lines in the failure's traceback and stacks."""
        lab = self._lab
        candidates = Candidates(lab, self._atlas, self._rng, self._max_ms, samples, near)
        with contextlib.suppress(OutOfTime):
            self._found = next(filter(lab.is_reliable, candidates), None)
            if self._found is not None and self._found.holds:
                lab.runs = 0
                self._refine(self._found)
        if self._found is not None:
            return Cause(self._found, True, self._shortest_ms, lab.fails_when_short)
        repeated = [plan for plan in lab.promising() if lab.hits(plan) > 1]
        small = [plan for plan in repeated if len(plan.holds) <= MOST_PAUSES]
        best = max(small or repeated, key=lab.rate, default=None)
        return Cause(best, False, None, lab.fails_when_short) if best else None

    def _still_fails(self, plan: Plan) -> bool:
        return self._lab.is_reliable(plan, share=0.6)

    def _refine(self, plan: Plan) -> None:
        """Each step leaves its result in _found, since time may run out in the next."""
        plan = self._found = fewest_holds(plan, self._still_fails)
        steps = [self._blame, self._generalise, self._shorten]
        if total_ms(plan) > SHORT_MS:
            # Whether it's a timing finding matters more than which line is named.
            steps.insert(0, steps.pop())
        stages = [plan]
        for step in steps:
            plan = self._found = step(plan)
            stages.append(plan)
        for stage in reversed(stages):
            self._found = stage
            if self._lab.is_reliable(stage, share=0.6, at_least=_SURE_HITS):
                return

    def _blame(self, plan: Plan) -> Plan:
        for index in range(len(plan.holds)):
            plan = self._found = self._blame_one(plan, index)
        return plan

    def _blame_one(self, plan: Plan, index: int) -> Plan:
        """Move a pause out to the outermost caller at which it works, and then as late as it can
        go: the line that a person blames is the one that comes too late."""
        hold = plan.holds[index]
        trail, at = self._atlas.locate(hold)
        if at is None or hold.place.line == LABEL:
            return plan

        def moved(step: int) -> Plan:
            site = trail[step].site
            return _with(plan, index, replace(hold, place=site.place, visit=site.visit))

        best = plan
        # A later visit tends to work only while nothing else disturbs the order.
        first = next(step for step, visit in enumerate(trail) if visit.site.place == hold.place)
        if first < at and self._still_fails(moved(first)):
            best, at = moved(first), first
        for step in self._outward(trail, at):
            if self._still_fails(moved(step)):
                best = self._found = moved(step)
                at = step
                break
        later = self._onward(trail, at)[:_MOST_STEPS]
        last = last_true(len(later), lambda number: self._still_fails(moved(later[number])))
        return best if last < 0 else moved(later[last])

    def _is_statement(self, visit: Visit) -> bool:
        """Not a return, and not the way back through a loop's head or out of a `with`."""
        place = visit.site.place
        text = self._atlas.functions[place[:2]].text(place)
        is_revisit = visit.site.visit > 1 and text.startswith(("for ", "while ", "with "))
        return place.line != RETURN and not is_revisit

    def _outward(self, trail: Sequence[Visit], at: int) -> list[int]:
        """Around each call that encloses a step, outermost first: its line, and the line after.
        Then, if the step is no statement, the one before it."""
        steps: list[int] = []
        depth = trail[at].depth
        earlier = [step for step in reversed(range(at)) if self._is_statement(trail[step])]
        for step in earlier:
            if trail[step].depth < depth:
                depth = trail[step].depth
                after = (later for later in range(at, len(trail)) if trail[later].depth <= depth)
                steps[:0] = [step, next(after, step)]
        if not self._is_statement(trail[at]):
            steps += [step for step in earlier if trail[step].depth <= trail[at].depth][:1]
        return list(dict.fromkeys(steps))

    def _onward(self, trail: Sequence[Visit], at: int) -> list[int]:
        """The lines after a step, without going down into the libraries that they call."""
        steps, depth = [], trail[at].depth
        for step in range(at + 1, len(trail)):
            if trail[step].depth <= depth:
                depth = trail[step].depth
                if self._is_statement(trail[step]):
                    steps.append(step)
        return steps

    def _generalise(self, plan: Plan) -> Plan:
        """Where alike actors race through one line, which is first is luck. So pause them all."""
        if len(plan.holds) > 1:
            return plan
        hold = self._atlas.for_siblings(plan.holds[0]) or plan.holds[0]
        for_all = _with(plan, 0, hold)
        if "*" not in hold.actor or not self._lab.is_reliable(for_all, 0.6, _SURE_HITS):
            return plan
        first, *others = self._lab.paused_actors(for_all) or [hold.actor]
        return for_all if others else _with(plan, 0, replace(hold, actor=first))

    def _shorten(self, plan: Plan) -> Plan:
        lab = self._lab
        low = SHORTEST_MS / 2 if lab.fails_when_short else SHORT_MS
        high = self._shortest_ms = total_ms(plan)
        # Only near 100 ms does the exact length decide anything.
        while high / low > (1.1 if high > SHORT_MS else 1.5):
            middle = scaled(plan, math.sqrt(low * high))
            if not low < total_ms(middle) < high:
                break
            if lab.is_reliable(middle, share=0.25):
                high = self._shortest_ms = total_ms(middle)
            else:
                low = total_ms(middle)
            if low == SHORT_MS and high < 1.15 * SHORT_MS:
                low = SHORTEST_MS / 2
        # With room to spare, since the replay must fail on a busier machine too.
        roomy = max(2.5 * high, high + 10 * len(plan.holds), self._atlas.runtime_ms / 4)
        roomy = min(roomy, self._max_ms, SHORT_MS if 1.5 * high < SHORT_MS else 2.5 * high)
        shorter = scaled(plan, roomy)
        return shorter if lab.is_reliable(shorter) else plan


def _with(plan: Plan, index: int, hold: Hold) -> Plan:
    return replace(plan, holds=(*plan.holds[:index], hold, *plan.holds[index + 1 :]))
