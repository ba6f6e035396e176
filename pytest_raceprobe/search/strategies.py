"""The ways to pause one trial. No single one finds most races, so "auto" draws from them all."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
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

# The thread switch interval, and whether to keep to one CPU.
_KNOBS = ((1e-6, False), (0.05, True), (1e-5, True), (None, True))

Strategy = Callable[[random.Random], Plan]


def random_plan(rng: random.Random) -> Plan:
    return Plan(dense=rng.choice(_RANDOM_SCALES), seed=rng.getrandbits(48))


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(max(low, high))))


class Search:
    def __init__(self, atlas: Atlas, max_pause_ms: float) -> None:
        self._atlas, self._max_ms = atlas, max_pause_ms
        self._planned = 0
        self._starved: Counter[str] = Counter()
        self._delayed: Counter[str] = Counter()
        self._held_back: Counter[str] = Counter()
        self._knob_settings = itertools.cycle(_KNOBS)
        # The opening: what finds the most for the least, in case the run is short.
        self._deck: list[Strategy] = [
            *(self._starve, self._single, self._lockstep, self._starve, self._single),
            *(self._survey, self._single, self._widen, self._single, self._lockstep_in_library),
            *(self._starve, self._late_finish, self._everyone, self._single, self._very_long),
        ]
        self._deck.reverse()

    def plan(self, rng: random.Random) -> Plan:
        self._planned += 1
        if not self._atlas.depths:
            return self._survey(rng) if self._planned % 10 < 3 else self._dense(rng)
        if not self._deck:
            self._shuffle(rng)
        return self._deck.pop()(rng)

    def _shuffle(self, rng: random.Random) -> None:
        """A deck and not dice, so that no strategy stays away for long."""
        rare: list[Strategy] = [
            self._survey,
            self._knobs,
            self._very_long,
            self._late_start,
            self._lag,
        ]
        rng.shuffle(rare)
        for strategy in rare:
            hand: list[Strategy] = [
                *(self._single, self._single, self._few_long, self._starve, self._dense),
                rng.choice((self._lockstep, self._lockstep_in_library, self._lockstep_in_library)),
                *(self._widen, self._widen, self._pair, self._until, self._late_finish),
                *(self._everyone, self._everyone),
                *[self._stall_streams] * (4 if self._atlas.cuda_processes else 0),
            ]
            rng.shuffle(hand)
            self._deck += [strategy, *hand]

    def _long_ms(self, rng: random.Random) -> float:
        """Up to twice the test's own run time, after which the others have done all they can."""
        runtime = self._atlas.runtime_ms
        return min(self._max_ms, log_uniform(rng, runtime / 6, 2 * runtime))

    @property
    def _patience_ms(self) -> float:
        return min(self._max_ms / 2, 2 * self._atlas.runtime_ms + 10)

    def _quiet_ms(self, rng: random.Random) -> float:
        """Another process's CPU time shows only at the kernel's next tick. The longer ones let an
        actor that polls come round again."""
        return log_uniform(rng, 5, 18) if self._atlas.has_processes else log_uniform(rng, 1.5, 15)

    def _affordable(self, ms_each: float) -> int:
        return max(4, int(min(self._max_ms / 2, max(80.0, 1.5 * self._atlas.runtime_ms)) / ms_each))

    def _hold(self, site: Site, ms: float) -> Hold:
        return Hold(*site, ms=ms)

    def _yield(self, site: Site, quiet_ms: float) -> Hold:
        return Hold(*site, ms=self._patience_ms + quiet_ms, quiet_ms=quiet_ms)

    def _for_all(self, hold: Hold) -> Hold:
        visit = None if self._atlas.most_visits[hold.place] <= 8 else hold.visit
        return replace(hold, actor="*", visit=visit)

    def _survey(self, rng: random.Random) -> Plan:
        return replace(self._dense(rng), survey=True)

    def _dense(self, rng: random.Random) -> Plan:
        """A random schedule of the test's own lines."""
        longest = rng.choice((10.0, 20.0) if self._atlas.has_processes else (4.0, 12.0))
        sites = len(self._atlas.own.sites) or 40
        chance = min(rng.choice((0.3, 0.5)), max(0.02, self._affordable(longest / 3) / sites))
        dense = Dense(chance, longest / 12, longest, rng.choice((0, self._patience_ms / 2)))
        return Plan(dense=dense, seed=rng.getrandbits(48))

    def _single(self, rng: random.Random) -> Plan:
        """One drop in priority, as in PCT (ASPLOS 2010). A second would mostly undo the first."""
        return Plan(holds=(self._yield(self._atlas.draw(rng), 2 * self._quiet_ms(rng)),))

    def _everyone(self, rng: random.Random) -> Plan:
        """One line at which each actor gives way: the first lets another catch up, and that one
        lets the first get on. So one site makes the two pauses that some races need."""
        if not self._atlas.common.sites:
            return self._pair(rng)
        hold = self._yield(self._atlas.common.draw(rng), 2 * self._quiet_ms(rng))
        return Plan(holds=(self._for_all(hold),))

    def _few_long(self, rng: random.Random) -> Plan:
        """For rivals that sleep or wait on I/O, and so look idle though they aren't done."""
        sites = {self._atlas.draw(rng): None for _ in range(rng.choice((1, 2, 4, 8)))}
        return Plan(holds=tuple(self._hold(site, self._long_ms(rng)) for site in sites))

    def _victim(self, rng: random.Random, turns: Counter[str], actors: Iterable[str]) -> str:
        """Each in turn, and last the main thread, which mostly starts the others and waits."""
        victim = min(actors, key=lambda name: turns[name] + rng.random() + (name == "main"))
        turns[victim] += 1
        return victim

    def _starve(self, rng: random.Random) -> Plan:
        """One victim gives way at every turn, as in rr's chaos mode. Whatever it must do before
        another actor does something else, it does after."""
        atlas = self._atlas
        if not atlas.by_actor:
            return self._single(rng)
        victim = self._victim(rng, self._starved, atlas.by_actor)
        quiet = self._quiet_ms(rng)
        count = self._affordable(quiet)
        own = [site for site in atlas.by_actor[victim].sites if atlas.is_own(site)]
        own.sort(key=lambda site: -atlas.scores[site] * rng.random())
        sites = dict.fromkeys([*own[:count], *atlas.by_actor[victim].sample(rng, count)])
        return Plan(holds=tuple(self._yield(site, quiet) for site in list(sites)[:count]))

    def _lockstep(self, rng: random.Random) -> Plan:
        """All take turns line by line, so that two pass the same check before either acts."""
        quiet = self._quiet_ms(rng)
        pool = self._atlas.own if self._atlas.own.sites else self._atlas.library
        return self._in_turns(pool.sample(rng, 2 * self._affordable(quiet)), quiet)

    def _lockstep_in_library(self, rng: random.Random) -> Plan:
        count = rng.choice((1, 2, 3)) if self._atlas.shared.sites else 1
        functions = {self._shared_site(rng).place for _ in range(count)}
        sites = [
            site
            for place in sorted(functions)
            for site in self._atlas.by_scope[scope(place)]
            if site.place[:2] == place[:2]
        ]
        return self._in_turns(sites, self._quiet_ms(rng) / 1.5)

    def _in_turns(self, sites: Sequence[Site], quiet_ms: float) -> Plan:
        holds = dict.fromkeys(self._for_all(self._yield(site, quiet_ms)) for site in sites)
        return Plan(holds=tuple(holds)[: self._affordable(quiet_ms / 1.5)])

    def _very_long(self, rng: random.Random) -> Plan:
        """For whatever runs on a timer."""
        atlas = self._atlas
        ms = self._max_ms * rng.uniform(0.6, 1)
        if not atlas.by_actor:
            return Plan(holds=(self._hold(atlas.draw(rng), ms),))
        victim = self._victim(rng, self._delayed, atlas.by_actor)
        sites = atlas.by_actor[victim].sites
        sites = list(filter(atlas.is_own, sites)) or sites
        # The earlier, the more of what the actor does comes late. So its first turn is earliest.
        reach = 1 if self._delayed[victim] == 1 else rng.choice((3, None))
        return Plan(holds=(self._hold(rng.choice(sites[:reach]), ms),))

    def _shared_site(self, rng: random.Random) -> Site:
        return self._atlas.windows.sample(rng, 1)[0]

    def _pair(self, rng: random.Random) -> Plan:
        """Two or three pauses of different lengths, for races that need them all at once."""
        atlas = self._atlas
        first = atlas.draw(rng)
        near = atlas.by_scope[scope(first.place)]
        others = rng.choices(near, [atlas.scores[site] for site in near], k=rng.choice((1, 2)))
        sites = dict.fromkeys([first, *others])
        return Plan(
            holds=tuple(
                self._yield(site, self._quiet_ms(rng) * rng.choice((1, 3))) for site in sites
            )
        )

    def _widen(self, rng: random.Random) -> Plan:
        """Widen a few likely windows for whoever comes by, while short pauses vary who that is."""
        most = 5 if self._atlas.shared.sites else 1  # processes share less than threads do
        best = self._atlas.windows.sample(rng, min(most, rng.choice((2, 3, 5))))
        quiet = 2 * self._quiet_ms(rng) + 8
        holds = dict.fromkeys(self._for_all(self._yield(site, quiet)) for site in best)
        return replace(self._dense(rng), holds=tuple(holds))

    def _until(self, rng: random.Random) -> Plan:
        """Hold one actor until another has passed a site, and then hold that one just after it."""
        atlas = self._atlas
        first = atlas.draw(rng)
        others = [site for site in atlas.by_scope[scope(first.place)] if site.actor != first.actor]
        if not others or rng.random() < 0.4:
            others = [site for site in atlas.own.sites if site.actor != first.actor]
        if not others:
            return self._pair(rng)
        gate = rng.choices(others, [atlas.scores[site] for site in others])[0]
        holds = [replace(self._hold(first, self._patience_ms), until=gate.place)]
        trail = [visit.site for visit in atlas.trail(gate.actor, gate.place)]
        if gate in trail[:-1]:
            holds.append(self._yield(trail[trail.index(gate) + 1], self._quiet_ms(rng)))
        return Plan(holds=tuple(holds))

    def _late_start(self, rng: random.Random) -> Plan:
        trail = rng.choice(list(self._atlas.trails[0].values()))
        return Plan(holds=(self._hold(trail[0].site, self._outlasting_ms(rng)),))

    def _late_finish(self, rng: random.Random) -> Plan:
        """Hold one actor just short of its end, while the others go on to theirs."""
        trails = rng.choice(self._atlas.trails)
        victim = self._victim(rng, self._held_back, trails)
        trail = [visit.site for visit in trails[victim]]
        trail = list(filter(self._atlas.is_own, trail)) or trail
        return Plan(holds=(self._hold(rng.choice(trail[-3:]), self._outlasting_ms(rng)),))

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
        interval, one_cpu = next(self._knob_settings)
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
