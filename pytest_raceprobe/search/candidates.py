"""The plans that might make a finding fail reliably, likeliest and simplest first.

The first plan to fail is often not the cause: it may only have lined the actors up. So single
pauses come before whole plans, and the search goes on near the failure.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_raceprobe.diagnose.evidence import Paused
from pytest_raceprobe.plan import Hold, Place, Plan, Site
from pytest_raceprobe.search.atlas import Atlas, scope
from pytest_raceprobe.search.lab import SHORT_MS, SHORTEST_MS, Lab, rounded, scaled, total_ms
from pytest_raceprobe.search.shrink import fewest_holds
from pytest_raceprobe.search.strategies import log_uniform

MOST_PAUSES = 3
_MOST_SUSPECTS = 24
_MOST_BLIND_TRIES = 300


class Sample(NamedTuple):
    """A provoked trial that failed."""

    plan: Plan
    pauses: Sequence[Paused]

    def size(self) -> int:
        return len(self.pauses) or 1000

    def as_plan(self) -> Plan:
        """The pauses as they turned out."""
        made = (pause for pause in self.pauses if pause.seconds > 0)
        holds = tuple(Hold(*pause.site, ms=pause.seconds * 1000, on=pause.on) for pause in made)
        return Plan(
            holds=holds, switch_interval=self.plan.switch_interval, one_cpu=self.plan.one_cpu
        )


class Candidates:
    def __init__(
        self,
        lab: Lab,
        atlas: Atlas,
        rng: random.Random,
        max_pause_ms: float,
        samples: Sequence[Sample],
        near: Sequence[tuple[str, int]],
    ) -> None:
        self._lab, self._atlas, self._rng, self._max_ms = lab, atlas, rng, max_pause_ms
        self._whole = [sample.as_plan() for sample in samples]
        self._suspects = self._rank_suspects()
        self._sites = self._rank_sites(near)
        self._enough_ms = max(10.0, 2 * atlas.runtime_ms)

    def __iter__(self) -> Iterator[Plan]:
        # Short pauses first: a long one can fake the same failure by outlasting a timeout.
        yield from self._short()
        yield from self._long()
        yield from self._shrunk(self._whole[:1])
        if self._lab.promising() or self._atlas.is_concurrent:
            yield from self._until(0.55, self._pairs())
            yield from self._shrunk(self._whole[1:3])
            yield from self._until(0.4, self._sweep(self._sites[:300], self._enough_ms))
            yield from self._mutants()

    def _until(self, share_left: float, plans: Iterator[Plan]) -> Iterator[Plan]:
        return itertools.takewhile(lambda _: self._lab.share_left > share_left, plans)

    def _single(self, hold: Hold, ms: float) -> Iterator[Plan]:
        hold = replace(hold, ms=rounded(min(ms, self._max_ms)))
        yield Plan(holds=(hold,))
        if for_all := self._atlas.for_siblings(hold):
            yield Plan(holds=(for_all,))

    def _sweep(self, sites: Sequence[Site], ms: float) -> Iterator[Plan]:
        for site in sites:
            yield from self._single(Hold(*site, ms=ms), ms)

    def _short(self) -> Iterator[Plan]:
        for hold in self._suspects:
            ms = min(SHORT_MS, max(self._enough_ms, 2 * hold.ms))
            for plan in self._single(hold, ms):
                yield plan
                # It has struck, so it's no timer's doing, and may only be too short to be sure.
                if self._lab.hits(plan) and self._enough_ms > ms:
                    yield scaled(plan, min(self._enough_ms, self._max_ms))
        for plan in self._whole[:3]:
            if total_ms(plan) > SHORT_MS:
                yield from self._shrunk([scaled(plan, SHORT_MS * 0.9)], tries=1)
        yield from self._until(0.75, self._sweep(self._sites[:30], min(SHORT_MS, self._enough_ms)))
        # Last, since a switch interval or a single CPU blames no line.
        yield from (plan for plan in self._whole if not plan.holds and plan != Plan())

    def _long(self) -> Iterator[Plan]:
        longest = max(self._enough_ms, 1.5 * max(map(total_ms, self._whole), default=0.0))
        for hold in self._suspects[:8]:
            yield from self._single(hold, hold.ms)
            if longest > SHORT_MS:
                yield from self._single(hold, longest)

    def _shrunk(self, plans: Sequence[Plan], tries: int = 3) -> Iterator[Plan]:
        lab = self._lab
        for plan in plans:
            if plan.holds and lab.fails_within(plan, tries):
                yield fewest_holds(
                    plan, lambda fewer: lab.share_left > 0.4 and lab.fails_within(fewer, 2)
                )

    def _pairs(self) -> Iterator[Plan]:
        """One actor waits for another to get into its window, and then acts while it's there."""
        suspects = self._suspects[:12]
        holds = [*suspects, *(Hold(*site, ms=0) for site in self._sites[:20])]
        ranked = sorted(
            itertools.product(range(len(suspects)), range(len(holds))),
            key=lambda pair: (pair[0] + 1) ** 1.5 * (pair[1] + 2),
        )
        for one, other in ((suspects[first], holds[second]) for first, second in ranked):
            is_pool = one.actor.endswith("/pool")
            if one.place != other.place and (one.actor != other.actor or is_pool):
                ms = min(self._enough_ms * 0.75, self._max_ms / 4)
                for outer, inner in ((one, other), (other, one)):
                    yield Plan(
                        holds=(replace(outer, ms=rounded(3 * ms)), replace(inner, ms=rounded(ms)))
                    )

    def _mutants(self) -> Iterator[Plan]:
        """A hill climb, for races that need several pauses in the right proportion."""
        lab, rng = self._lab, self._rng

        def fitness(plan: Plan) -> float:
            return lab.rate(plan) * rng.uniform(0.7, 1) / math.sqrt(max(2, len(plan.holds)))

        for attempt in itertools.count():
            promising = [plan for plan in lab.promising() if plan.holds]
            parents = promising or [plan for plan in self._whole if plan.holds]
            # A failure that no plan has ever brought back may have nothing to do with order.
            if not parents or (attempt > _MOST_BLIND_TRIES and not promising):
                return
            mutant = self._mutate(max(parents, key=fitness))
            yield scaled(mutant, min(self._max_ms, max(SHORTEST_MS, total_ms(mutant))))

    def _mutate(self, plan: Plan) -> Plan:
        rng, holds = self._rng, list(plan.holds)
        index = rng.randrange(len(holds))
        hold = holds[index]
        trail, at = self._atlas.locate(hold)
        move = rng.choice(("all", "one", "one", "drop", "add", "add", "slide", "swap"))
        if move == "all":
            return scaled(plan, total_ms(plan) * rng.uniform(1.5, 4))
        if move == "one":
            holds[index] = replace(hold, ms=hold.ms * log_uniform(rng, 0.25, 4))
        elif move == "slide" and at is not None:
            site = rng.choice(trail[max(0, at - 4) : at + 5]).site
            holds[index] = replace(hold, place=site.place, visit=site.visit)
        elif len(holds) > MOST_PAUSES or (move == "drop" and len(holds) > 1):
            rng.shuffle(holds)
            del holds[: max(1, len(holds) // 4)]
        elif self._sites:
            if len(holds) == MOST_PAUSES or (move == "swap" and len(holds) > 1):
                del holds[index]
            ms = total_ms(plan) * log_uniform(rng, 0.05, 1)
            holds.append(Hold(*rng.choice(self._sites[:60]), ms=ms))
        return replace(plan, holds=tuple(holds))

    def _rank_suspects(self) -> list[Hold]:
        """The pauses of the failing trials: first those that stood out most, in most of them, and
        that the passing trials had least."""
        blame: dict[tuple[Place, str], float] = defaultdict(float)
        longest: dict[tuple[Site, str], Hold] = {}
        for plan in self._whole:
            total = total_ms(plan)
            for hold in plan.holds:
                blame[hold.place, hold.on] += hold.ms / total
                key = (Site(hold.actor, hold.place, hold.visit or 1), hold.on)
                longest[key] = max(longest.get(key, hold), hold, key=lambda one: one.ms)

        def suspicion(key: tuple[Site, str]) -> float:
            site, on = key
            rarity = math.sqrt(longest[key].ms) / math.pow(max(1, self._atlas.tries[site]), 0.4)
            return blame[site.place, on] * rarity

        return [longest[key] for key in sorted(longest, key=suspicion, reverse=True)][
            :_MOST_SUSPECTS
        ]

    def _rank_sites(self, near: Sequence[tuple[str, int]]) -> list[Site]:
        atlas = self._atlas
        scopes = {scope(hold.place) for hold in self._suspects[:8]}
        in_failure = {
            key
            for key, function in atlas.functions.items()
            if any(function.file.endswith(file) and line in function.lines for file, line in near)
        }

        def promise(site: Site) -> float:
            nearness = 1 + 4 * (site.place[:2] in in_failure) + (scope(site.place) in scopes)
            return atlas.scores[site] * nearness * (3 if atlas.is_own(site) else 1)

        return sorted(atlas.scores, key=promise, reverse=True)
