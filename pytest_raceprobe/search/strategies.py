"""The ways to pause one trial. No single one finds most races, so "auto" draws from them all."""

import math
import random
from collections.abc import Callable
from dataclasses import replace

from pytest_raceprobe.plan import Dense, Hold, Plan, Site
from pytest_raceprobe.search.atlas import Atlas, scope

# jitter="random". Changing these makes its rates incomparable with those of earlier reports.
_RANDOM_SCALES = (
    Dense(0.5, 0.1, 1),
    Dense(0.3, 0.5, 5),
    Dense(0.2, 2, 20),
    Dense(0.1, 10, 100),
)
_FIRST_SURVEYS = 2


def random_plan(rng: random.Random) -> Plan:
    return Plan(dense=rng.choice(_RANDOM_SCALES), seed=rng.getrandbits(48))


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(max(low, high))))


class Search:
    def __init__(self, atlas: Atlas, max_pause_ms: float) -> None:
        self._atlas, self._max_ms = atlas, max_pause_ms
        self._planned = 0
        self._deck: list[Callable[[random.Random], Plan]] = []

    def plan(self, rng: random.Random) -> Plan:
        self._planned += 1
        if self._planned == 1 or not self._atlas.depths:
            return self._survey(rng) if self._planned % 10 < 3 else self._dense(rng)
        if self._planned == 5 and self._atlas.surveys < _FIRST_SURVEYS:
            return self._survey(rng)
        if not self._deck:
            self._shuffle(rng)
        return self._deck.pop()(rng)

    def _shuffle(self, rng: random.Random) -> None:
        """A deck and not dice, so that no strategy stays away for long."""
        self._deck = [self._survey, self._knobs, self._very_long, self._late_start, self._lag]
        if self._atlas.cuda_processes:
            self._deck += [self._stall_streams] * 6
        rng.shuffle(self._deck)
        rare, self._deck = self._deck, []
        for strategy in rare:
            hand = [self._dense, self._few_long, self._few_long, self._meeting, self._everyone]
            hand.append(self._until)
            rng.shuffle(hand)
            self._deck += [strategy, *hand]

    def _long_ms(self, rng: random.Random) -> float:
        """Up to twice the test's own run time, after which the others have done all they can."""
        runtime = self._atlas.runtime_ms
        return min(self._max_ms, log_uniform(rng, runtime / 6, 2 * runtime))

    def _hold(self, site: Site, ms: float) -> Hold:
        return Hold(site.actor, site.place, site.visit, ms)

    def _survey(self, rng: random.Random) -> Plan:
        return replace(self._dense(rng), survey=True)

    def _dense(self, rng: random.Random) -> Plan:
        runtime = self._atlas.runtime_ms
        longest = rng.choice((3.0, 10.0, max(10.0, runtime / 2)))
        affordable = max(40.0, runtime) / (longest / 3) / max(1, len(self._atlas.own.sites))
        chance = min(rng.choice((0.25, 0.5)), max(0.02, affordable))
        return Plan(dense=Dense(chance, longest / 15, longest), seed=rng.getrandbits(48))

    def _few_long(self, rng: random.Random) -> Plan:
        """Few, well-placed delays, as in PCT (ASPLOS 2010), with time in place of priorities."""
        sites = {self._atlas.draw(rng): None for _ in range(rng.choice((1, 2, 3, 4, 8)))}
        return Plan(holds=tuple(self._hold(site, self._long_ms(rng)) for site in sites))

    def _very_long(self, rng: random.Random) -> Plan:
        """For whatever runs on a timer."""
        sites = [self._atlas.draw(rng, own_share=1) for _ in range(4)]
        site = min(sites, key=lambda site: site.actor == "main")
        return Plan(holds=(self._hold(site, self._max_ms * rng.uniform(0.3, 1)),))

    def _shared_site(self, rng: random.Random) -> Site:
        atlas = self._atlas
        return atlas.shared.draw(rng) if atlas.shared.sites else atlas.draw(rng)

    def _meeting(self, rng: random.Random) -> Plan:
        """Several pauses in one class or function, for races that need two or three at once."""
        near = self._atlas.by_scope[scope(self._shared_site(rng).place)]
        weights = [self._atlas.scores[site] for site in near]
        sites = dict.fromkeys(rng.choices(near, weights, k=rng.choice((2, 3, 6))))
        holds = tuple(self._hold(site, self._long_ms(rng)) for site in sites)
        return replace(self._dense(rng) if rng.random() < 0.5 else Plan(), holds=holds)

    def _everyone(self, rng: random.Random) -> Plan:
        """Widen a few windows for whoever comes by, while short sleeps vary who that is."""
        places = {self._shared_site(rng).place: None for _ in range(rng.choice((2, 4, 8)))}
        holds = tuple(
            Hold(
                "*",
                place,
                None if self._atlas.most_visits[place] <= 8 else 1,
                self._long_ms(rng) / 2,
            )
            for place in places
        )
        return replace(self._dense(rng), holds=holds)

    def _until(self, rng: random.Random) -> Plan:
        """Hold one actor until another has passed a site, and then hold that one just after it."""
        atlas = self._atlas
        first = self._shared_site(rng) if rng.random() < 0.5 else atlas.draw(rng)
        others = [site for site in atlas.by_scope[scope(first.place)] if site.actor != first.actor]
        if not others or rng.random() < 0.4:
            others = [site for _ in range(6) if (site := atlas.draw(rng)).actor != first.actor]
        if not others:
            return self._few_long(rng)
        gate = rng.choices(others, [atlas.scores[site] for site in others])[0]
        patience = min(self._max_ms / 2, 2 * atlas.runtime_ms)
        holds = [replace(self._hold(first, patience), until=gate.place)]
        trail = [visit.site for visit in atlas.trail(gate.actor, gate.place)]
        if gate in trail[:-1]:
            holds.append(self._hold(trail[trail.index(gate) + 1], self._long_ms(rng)))
        return Plan(holds=tuple(holds))

    def _late_start(self, rng: random.Random) -> Plan:
        trail = rng.choice(list(self._atlas.trails[0].values()))
        return Plan(holds=(self._hold(trail[0].site, self._outlasting_ms(rng)),))

    def _lag(self, rng: random.Random) -> Plan:
        """Let one actor run ahead to its exit, by holding each of the others near its end."""
        trails = list(self._atlas.trails[0].values())
        rng.shuffle(trails)
        sites = [rng.choice(trail[len(trail) * 2 // 3 :]).site for trail in trails[1:5] or trails]
        ms = self._outlasting_ms(rng) / math.sqrt(len(sites))
        return Plan(holds=tuple(self._hold(site, ms) for site in sites))

    def _outlasting_ms(self, rng: random.Random) -> float:
        return min(self._max_ms, self._atlas.runtime_ms * rng.uniform(1, 2))

    def _knobs(self, rng: random.Random) -> Plan:
        """No sleeps, which can hide a race with a native thread."""
        interval, one_cpu = rng.choice(((1e-6, False), (1e-5, True), (0.05, True), (None, True)))
        return Plan(switch_interval=interval, one_cpu=one_cpu)

    def _stall_streams(self, rng: random.Random) -> Plan:
        """A sleep on the host only lets the GPU catch up."""
        on_gpu = self._atlas.cuda_processes
        drawn = (self._atlas.draw(rng, own_share=0.8) for _ in range(rng.choice((2, 4, 8))))
        sites = {
            site: None
            for site in drawn
            if site.actor.partition("/")[0] in on_gpu or site.actor in on_gpu
        }
        holds = (replace(self._hold(site, log_uniform(rng, 1, 30)), on="cuda") for site in sites)
        return Plan(holds=tuple(holds))
