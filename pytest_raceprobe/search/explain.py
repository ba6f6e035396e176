"""From failing trials to a plan that fails reliably, with the fewest and shortest pauses.

The first plan to fail is often not the cause: it may only have lined the actors up. So this
tries single pauses before whole plans, and goes on near the failure until one is reliable.
"""

import contextlib
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_raceprobe.agent.source import LABEL, OWN, RETURN
from pytest_raceprobe.diagnose.evidence import Paused, Visit
from pytest_raceprobe.plan import Hold, Place, Plan, Site
from pytest_raceprobe.search.atlas import Atlas, scope
from pytest_raceprobe.search.shrink import ddmin, last_true
from pytest_raceprobe.search.strategies import log_uniform

# Safely under the 100 ms from which a pause may be outlasting a timer of the test's.
SHORT_MS = 80.0
_SHORTEST_MS = 0.5
_MOST_RUNS = 2500
_MOST_SUSPECTS = 24
_MOST_PAUSES = 3
_MOST_BLIND_TRIES = 300


class Sample(NamedTuple):
    """A provoked trial that failed."""

    plan: Plan
    pauses: Sequence[Paused]

    def size(self) -> int:
        return len(self.pauses) or 1000

    def as_plan(self) -> Plan:
        holds = (
            Hold(*pause.site, ms=pause.seconds * 1000, on=pause.on)
            for pause in self.pauses
            if pause.seconds > 0
        )
        knobs = replace(
            Plan(), switch_interval=self.plan.switch_interval, one_cpu=self.plan.one_cpu
        )
        return replace(knobs, holds=tuple(holds))


class Run(NamedTuple):
    is_hit: bool  # it failed as the finding does
    failed: bool  # in any way
    seconds: float


@dataclass(frozen=True)
class Cause:
    plan: Plan
    reliable: bool
    shortest_ms: float | None = None
    fails_when_short: bool = False


class _OutOfTime(Exception):
    pass


def total_ms(plan: Plan) -> float:
    return sum(hold.ms for hold in plan.holds)


def scaled(plan: Plan, total: float) -> Plan:
    factor = total / total_ms(plan)
    holds = (replace(hold, ms=float(f"{hold.ms * factor:.2g}")) for hold in plan.holds)
    return replace(plan, holds=tuple(holds))


class Explainer:
    def __init__(
        self,
        run: Callable[[Plan], Run],
        time_left: Callable[[], float],
        atlas: Atlas,
        rng: random.Random,
        max_pause_ms: float,
    ) -> None:
        self._run, self._time_left = run, time_left
        self._atlas, self._rng, self._max_ms = atlas, rng, max_pause_ms
        self._budget = time_left()
        self._records: dict[Plan, list[Run]] = {}
        self._runs = 0
        self._failure_seconds = 0.0
        self._fails_when_short = False
        self._found: Plan | None = None
        self._shortest_ms: float | None = None

    def explain(self, samples: Sequence[Sample], near: Sequence[tuple[str, int]]) -> Cause | None:
        """`near` are the files and lines in the failure's traceback and stacks."""
        with contextlib.suppress(_OutOfTime):
            self._found = next(filter(self._is_reliable, self._candidates(samples, near)), None)
            if self._found is not None:
                self._runs = 0
                self._refine(self._found)
        if self._found is not None:
            return Cause(self._found, True, self._shortest_ms, self._fails_when_short)
        repeated = [plan for plan in self._promising() if self._hits(plan) > 1]
        small = [plan for plan in repeated if len(plan.holds) <= _MOST_PAUSES]
        best = max(small or repeated, key=self._rate, default=None)
        return Cause(best, False, None, self._fails_when_short) if best else None

    def _try(self, plan: Plan) -> Run:
        if self._time_left() <= 0 or self._runs >= _MOST_RUNS:
            raise _OutOfTime
        self._runs += 1
        run = self._run(plan)
        self._records.setdefault(plan, []).append(run)
        if run.is_hit:
            self._failure_seconds = run.seconds
            every_visit = any(hold.visit is None for hold in plan.holds)
            self._fails_when_short |= total_ms(plan) <= SHORT_MS and not every_visit
        return run

    def _hits(self, plan: Plan) -> int:
        return sum(run.is_hit for run in self._records.get(plan, ()))

    def _rate(self, plan: Plan) -> float:
        return (self._hits(plan) + 0.5) / (len(self._records.get(plan, ())) + 2)

    def _promising(self) -> list[Plan]:
        return [plan for plan in self._records if self._hits(plan)]

    def _affordable_hits(self) -> int:
        """A failure that waits out a timeout costs a thousand times a passing run."""
        return max(2, min(14, int(self._budget / 7 / max(self._failure_seconds, 0.001))))

    def _is_reliable(self, plan: Plan, share: float = 1.0) -> bool:
        runs = self._records.setdefault(plan, [])
        while True:
            needed = max(1, round(self._affordable_hits() * share))
            misses = sum(not run.failed for run in runs)
            if runs and (not self._hits(plan) or misses > (len(runs) >= 6) + len(runs) // 20):
                return False
            if len(runs) - misses >= needed + 4 * misses:
                return True
            self._try(plan)

    def _fails_within(self, plan: Plan, tries: int) -> bool:
        return any(self._try(plan).is_hit for _ in range(tries))

    def _single(self, site: Site, ms: float, on: str = "host") -> Plan:
        return Plan(holds=(Hold(*site, ms=float(f"{min(ms, self._max_ms):.2g}"), on=on),))

    def _candidates(
        self, samples: Sequence[Sample], near: Sequence[tuple[str, int]]
    ) -> Iterator[Plan]:
        """Short pauses first: a long one can fake the same failure by outlasting a timeout."""
        whole = [sample.as_plan() for sample in samples]
        suspects = _suspects(whole)
        enough = max(10.0, 2 * self._atlas.runtime_ms)
        sweep = self._sweep_order(suspects, near)
        for hold in suspects:
            yield self._single(_site(hold), min(SHORT_MS, max(enough, 2 * hold.ms)), hold.on)
        yield from (scaled(plan, SHORT_MS * 0.9) for plan in whole[:3] if total_ms(plan) > SHORT_MS)
        yield from (plan for plan in whole if not plan.holds and plan != Plan())
        yield from self._sweep(sweep[:30], min(SHORT_MS, enough), until_share=0.75)
        longest = max(map(total_ms, whole), default=0.0)
        for hold in suspects[:8]:
            yield self._single(_site(hold), hold.ms, hold.on)
            if max(enough, longest) > SHORT_MS:
                yield self._single(_site(hold), max(enough, 1.5 * longest), hold.on)
        yield from self._shrunk(whole[:2])
        if not (self._promising() or self._atlas.is_concurrent):
            return
        yield from self._sweep(sweep[:300], enough, until_share=0.6)
        yield from self._shrunk(whole[2:6])
        # A failure that no plan has ever brought back may have nothing to do with order.
        for attempt in itertools.count():
            if attempt > _MOST_BLIND_TRIES and not self._promising():
                return
            yield self._mutant([plan for plan in whole if plan.holds], sweep[:60])

    def _sweep(self, sites: Sequence[Site], ms: float, *, until_share: float) -> Iterator[Plan]:
        for site in sites:
            if self._time_left() > self._budget * until_share:
                yield self._single(site, ms)

    def _sweep_order(self, suspects: Sequence[Hold], near: Sequence[tuple[str, int]]) -> list[Site]:
        atlas = self._atlas
        scopes = {scope(hold.place) for hold in suspects[:8]}
        in_failure = {
            key
            for key, function in atlas.functions.items()
            if any(function.file.endswith(file) and line in function.lines for file, line in near)
        }

        def promise(site: Site) -> float:
            is_own = atlas.functions[site.place[:2]].kind == OWN
            nearness = 1 + 4 * (site.place[:2] in in_failure) + (scope(site.place) in scopes)
            return atlas.scores[site] * nearness * (2 if is_own else 1)

        return sorted(atlas.scores, key=promise, reverse=True)

    def _shrunk(self, plans: Sequence[Plan]) -> Iterator[Plan]:
        for plan in plans:
            if plan.holds and self._fails_within(plan, 4):
                yield self._fewest(plan, lambda fewer: self._fails_within(fewer, 3))

    @staticmethod
    def _fewest(plan: Plan, fails: Callable[[Plan], bool]) -> Plan:
        return replace(plan, holds=ddmin(plan.holds, lambda kept: fails(replace(plan, holds=kept))))

    def _mutant(self, whole: Sequence[Plan], sites: Sequence[Site]) -> Plan:
        """A hill climb for races that need several pauses in the right proportion."""
        rng = self._rng
        parents = [plan for plan in self._promising() if plan.holds] or list(whole)
        if not parents:
            raise _OutOfTime
        plan = max(
            rng.choices(parents, k=6),
            key=lambda plan: self._rate(plan) * rng.uniform(0.7, 1) / len(plan.holds) ** 0.5,
        )
        holds = list(plan.holds)
        index = rng.randrange(len(holds))
        total = total_ms(plan)
        move = rng.choice(("all", "one", "one", "drop", "add", "add", "slide", "swap"))
        if move == "all":
            total *= rng.choice((2, 4))
            return scaled(plan, min(self._max_ms, total))
        if move == "one":
            holds[index] = replace(holds[index], ms=holds[index].ms * rng.choice((0.3, 0.5, 2, 4)))
        elif move == "slide" and (beside := self._beside(holds[index])):
            holds[index] = _moved(holds[index], rng.choice(beside).site)
        elif len(holds) > _MOST_PAUSES or (move == "drop" and len(holds) > 1):
            rng.shuffle(holds)
            del holds[: max(1, len(holds) // 4)]
        elif sites:
            if move == "swap" and len(holds) > 1:
                del holds[index]
            holds.append(Hold(*rng.choice(sites), ms=total * log_uniform(rng, 0.1, 2)))
        plan = replace(plan, holds=tuple(holds))
        return scaled(plan, min(self._max_ms, max(_SHORTEST_MS, total_ms(plan))))

    def _position(self, hold: Hold) -> tuple[Sequence[Visit], int | None]:
        trail = self._atlas.trail(hold.actor, hold.place)
        same = [index for index, visit in enumerate(trail) if visit.site.place == hold.place]
        wanted = hold.visit or 1
        return trail, min(same, key=lambda at: abs(trail[at].site.visit - wanted), default=None)

    def _beside(self, hold: Hold) -> Sequence[Visit]:
        trail, at = self._position(hold)
        return () if at is None else trail[max(0, at - 4) : at + 5]

    def _refine(self, plan: Plan) -> None:
        """Each step leaves its result in _found, since time may run out in the next."""

        def still_fails(changed: Plan) -> bool:
            return self._is_reliable(changed, share=0.7)

        if not plan.holds:
            return
        plan = self._found = self._fewest(plan, still_fails)
        steps = [self._blame, self._shorten]
        # Whether it's a timing finding matters more than which line is named.
        for step in steps if total_ms(plan) <= SHORT_MS else steps[::-1]:
            plan = self._found = step(plan, still_fails)

    def _blame(self, plan: Plan, still_fails: Callable[[Plan], bool]) -> Plan:
        for index in range(len(plan.holds)):
            plan = self._found = self._blame_one(plan, index, still_fails)
        return plan

    def _blame_one(self, plan: Plan, index: int, still_fails: Callable[[Plan], bool]) -> Plan:
        """Move a pause out to the outermost caller at which it works, and then as late as it can
        go: the line that a person blames is the one that comes too late."""
        hold = plan.holds[index]
        trail, at = self._position(hold)
        if at is None or hold.place.line == LABEL:
            return plan

        def at_step(step: int) -> Plan:
            holds = list(plan.holds)
            holds[index] = _moved(hold, trail[step].site)
            return replace(plan, holds=tuple(holds))

        best = plan
        # A later visit tends to work only while nothing else disturbs the order.
        first = next(step for step, visit in enumerate(trail) if visit.site.place == hold.place)
        if first < at and still_fails(at_step(first)):
            best, at = at_step(first), first
        for step in _outward(trail, at):
            if still_fails(at_step(step)):
                best = self._found = at_step(step)
                at = step
                break
        later = _onward(trail, at)[:100]
        last = last_true(len(later), lambda number: still_fails(at_step(later[number])))
        return best if last < 0 else at_step(later[last])

    def _shorten(self, plan: Plan, still_fails: Callable[[Plan], bool]) -> Plan:
        low, high = _SHORTEST_MS / 2, total_ms(plan)
        if not self._fails_when_short:
            low = SHORT_MS
        self._shortest_ms = high
        # Only near 100 ms does the exact length decide anything.
        while high / low > (1.1 if high > SHORT_MS else 2.5):
            middle = scaled(plan, math.sqrt(low * high))
            if not low < total_ms(middle) < high:
                break
            if self._is_reliable(middle, share=0.25):
                high = self._shortest_ms = total_ms(middle)
            else:
                low = total_ms(middle)
            if low == SHORT_MS and high < 1.15 * SHORT_MS:
                low = _SHORTEST_MS / 2
        # With room to spare, since the replay must fail on a busier machine too.
        roomy = max(2.5 * high, high + 10 * len(plan.holds))
        roomy = min(roomy, self._max_ms, SHORT_MS if 1.5 * high < SHORT_MS else math.inf)
        shorter = scaled(plan, roomy)
        return shorter if self._is_reliable(shorter) else plan


def _site(hold: Hold) -> Site:
    return Site(hold.actor, hold.place, hold.visit or 1)


def _moved(hold: Hold, site: Site) -> Hold:
    return replace(hold, place=site.place, visit=site.visit)


def _suspects(plans: Sequence[Plan]) -> list[Hold]:
    """The pauses of the failing trials: first those that stood out most, in most of them."""
    blame: dict[tuple[str, Place, str], float] = defaultdict(float)
    longest: dict[tuple[Site, str], Hold] = {}
    for plan in plans:
        total = total_ms(plan)
        for hold in plan.holds:
            blame[hold.actor, hold.place, hold.on] += hold.ms / total
            key = (_site(hold), hold.on)
            longest[key] = max(longest.get(key, hold), hold, key=lambda one: one.ms)
    ranked = sorted(
        longest.values(), key=lambda one: (-blame[one.actor, one.place, one.on], -one.ms)
    )
    return ranked[:_MOST_SUSPECTS]


def _outward(trail: Sequence[Visit], at: int) -> list[int]:
    """Around each call that encloses a step, outermost first: its line, and the line after."""
    steps: list[int] = []
    depth = trail[at].depth
    for step in reversed(range(at)):
        if trail[step].depth < depth and trail[step].site.place.line != RETURN:
            depth = trail[step].depth
            after = (later for later in range(at, len(trail)) if trail[later].depth <= depth)
            steps[:0] = [step, next(after, step)]
    return list(dict.fromkeys(steps))


def _onward(trail: Sequence[Visit], at: int) -> list[int]:
    """The lines after a step, without going down into the libraries that they call."""
    steps, depth = [], trail[at].depth
    for step in range(at + 1, len(trail)):
        if trail[step].depth <= depth:
            depth = trail[step].depth
            if trail[step].site.place.line != RETURN:
                steps.append(step)
    return steps
