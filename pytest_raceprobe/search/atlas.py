"""The sites that earlier trials saw, and how promising each is."""

import itertools
import math
import random
import re
import statistics
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytest_raceprobe.agent.actors import matches
from pytest_raceprobe.agent.source import OWN
from pytest_raceprobe.diagnose.evidence import Evidence, Function, Visit
from pytest_raceprobe.model.seeds import Part
from pytest_raceprobe.plan import Hold, Place, Site
from pytest_raceprobe.search.appeal import appeal

_MOST_SITES = 40_000
_LEAST_RUNTIME_MS = 4.0


class Pool:
    """Draws by weight, and of a few draws takes the best that has been least aimed at."""

    def __init__(self, weights: dict[Site, float], aims: Counter[Site]) -> None:
        self.sites = list(weights)
        self._cumulative = list(itertools.accumulate(weights.values()))
        self._weights, self._aims = weights, aims

    def draw(self, rng: random.Random) -> Site:
        drawn = rng.choices(self.sites, cum_weights=self._cumulative, k=3)
        site = max(drawn, key=lambda site: self._weights[site] / 8 ** min(20, self._aims[site]))
        self._aims[site] += 1
        return site

    def is_covered(self) -> bool:
        aimed = sum(weight for site, weight in self._weights.items() if site in self._aims)
        return bool(self.sites) and aimed > 0.6 * self._cumulative[-1]

    def sample(self, rng: random.Random, count: int) -> list[Site]:
        """Up to `count` different ones, by weight alone."""
        drawn = rng.choices(self.sites, cum_weights=self._cumulative, k=3 * count)
        return list(dict.fromkeys(drawn))[:count]


class Atlas:
    def __init__(self, part: Part) -> None:
        self._part = part
        self.functions: dict[tuple[str, str], Function] = {}
        self.depths: dict[Site, int] = {}
        self.tries: Counter[Site] = Counter()
        self._aims: Counter[Site] = Counter()
        self._common_aims: Counter[Site] = Counter()
        self.trails: deque[dict[str, list[Visit]]] = deque(maxlen=4)
        self.most_visits: dict[Place, int] = {}
        self.cuda_processes: set[str] = set()
        self.is_concurrent = False
        self.has_processes = False
        self.surveys = 0
        self.scores: dict[Site, float] = {}
        self.own = self.library = self.shared = self.windows = Pool({}, self._aims)
        self.common = Pool({}, Counter())  # the test's own lines that several actors run
        self.by_scope: dict[tuple[str, str], list[Site]] = {}
        self.by_actor: dict[str, Pool] = {}
        self._appeal: dict[Place, float] = {}
        self._in_company: set[Site] = set()
        self._process_of: dict[str, int] = {}
        self._runtimes: deque[float] = deque(maxlen=15)

    @property
    def runtime_ms(self) -> float:
        return max(_LEAST_RUNTIME_MS, statistics.median_low(self._runtimes or [0.0]) * 1000)

    @property
    def tried(self) -> int:
        return len(self.tries)

    @property
    def seen(self) -> int:
        return len(self.depths) + sum(site not in self.depths for site in self.tries)

    def note_runtime(self, seconds: float) -> None:
        self._runtimes.append(seconds)

    def learn(self, evidence: Evidence) -> None:
        self.functions |= evidence.functions
        self.is_concurrent |= len(evidence.lives) > 1 or bool(evidence.children)
        if len(self.tries) < _MOST_SITES:
            self.tries.update(pause.site for pause in evidence.pauses if pause.seconds > 0)
        if evidence.visits:
            self._learn_survey(evidence)

    def _learn_survey(self, evidence: Evidence) -> None:
        self.surveys += 1
        self.cuda_processes |= evidence.on_cuda
        self.has_processes |= len(evidence.processes) > 1
        pids = {pid: number for number, pid in enumerate(evidence.processes)}
        self._process_of |= {
            actor: pids.get(pid, 0) for (pid, _), actor in evidence.threads.items()
        }
        known = len(self.depths) + len(self._in_company)
        trails: dict[str, list[Visit]] = {}
        for visit in evidence.visits:
            trails.setdefault(visit.site.actor, []).append(visit)
        for actor, trail in trails.items():
            first, last = _company(evidence, actor)
            for site, time, depth in trail[: _MOST_SITES - len(self.depths)]:
                self.depths[site] = min(max(0, depth), self.depths.get(site, 99))
                self.most_visits[site.place] = max(site.visit, self.most_visits.get(site.place, 0))
                if first <= time <= last:
                    self._in_company.add(site)
        self.trails.appendleft(trails)
        if len(self.depths) + len(self._in_company) > known:
            self._rank()

    def _rank(self) -> None:
        """Favour sites near the test's own code, and where two threads came near one another:
        the near-miss idea of TSVD (SOSP 2019), by function and class, since reading `self` from a
        frame can itself cause a race."""
        users: dict[tuple[str, str], set[str]] = {}
        self.by_scope = {}
        for site in self.depths:
            users.setdefault(site.place[:2], set()).add(site.actor)
            users.setdefault(scope(site.place), set()).add(site.actor)
            self.by_scope.setdefault(scope(site.place), []).append(site)
        sharing = {key: self._sharing(actors) for key, actors in users.items()}
        for place in self.most_visits.keys() - self._appeal.keys():
            self._appeal[place] = appeal(place, self.functions[place[:2]])
        for site, depth in self.depths.items():
            place = site.place
            score = self._appeal[place] * (1 + 2 * sharing[place[:2]] + sharing[scope(place)])
            score *= (1 if site in self._in_company else 0.02) / math.sqrt(site.visit)
            is_elsewhere = self._part.of > 1 and not self._is_mine(site)
            self.scores[site] = score / (1 + depth / 4) / (8 if is_elsewhere else 1)
        self.own = self._pool(self.is_own)
        self.library = self._pool(lambda site: not self.is_own(site))
        self.shared = self._pool(lambda site: sharing[scope(site.place)] == 1)
        self.windows = Pool(self._best_per_place(self.shared.sites or self.scores), self._aims)
        common = [site for site in self.own.sites if sharing[site.place[:2]]]
        self.common = Pool(self._best_per_place(common), self._common_aims)
        by_actor: dict[str, dict[Site, float]] = {}
        for site in filter(self._in_company.__contains__, self.scores):
            by_actor.setdefault(site.actor, {})[site] = self.scores[site]
        self.by_actor = {actor: Pool(sites, self._aims) for actor, sites in by_actor.items()}

    def _best_per_place(self, sites: Iterable[Site]) -> dict[Site, float]:
        best = {site.place: site for site in sorted(sites, key=self.scores.__getitem__)}
        return {site: self.scores[site] ** 2 for site in best.values()}

    def _pool(self, belongs: Callable[[Site], bool]) -> Pool:
        return Pool(
            {site: score for site, score in self.scores.items() if belongs(site)}, self._aims
        )

    def is_own(self, site: Site) -> bool:
        return self.functions[site.place[:2]].kind == OWN

    def _is_mine(self, site: Site) -> bool:
        """Each worker and shard leans to sites of its own."""
        return zlib.crc32(ascii(site).encode()) % self._part.of == self._part.number

    def _sharing(self, actors: set[str]) -> float:
        """Threads share memory. Processes share only what's outside it, so they count for less."""
        processes = Counter(self._process_of.get(actor, 0) for actor in actors)
        is_pool = any(actor.endswith(("/pool", "/rpc")) for actor in actors)
        return 1.0 if is_pool or max(processes.values()) > 1 else 0.25 if len(actors) > 1 else 0.0

    def draw(self, rng: random.Random, own_share: float = 0.5) -> Site:
        """The test's own sites get less once the likelier ones have each had their turn."""
        if self.own.is_covered():
            own_share /= 2
        is_own = not self.library.sites or (self.own.sites and rng.random() < own_share)
        return (self.own if is_own else self.library).draw(rng)

    def trail(self, actor: str, place: Place) -> Sequence[Visit]:
        """The sites that `actor` passed, in order, in a survey in which it came to `place`."""
        for trails in self.trails:
            for name, trail in trails.items():
                if matches(actor, name) and any(visit.site.place == place for visit in trail):
                    return trail
        return ()

    def locate(self, hold: Hold) -> tuple[Sequence[Visit], int | None]:
        """A trail through a pause's site, and the step in it that comes nearest."""
        trail = self.trail(hold.actor, hold.place)
        same = [step for step, visit in enumerate(trail) if visit.site.place == hold.place]
        wanted = hold.visit or 1
        return trail, min(same, key=lambda at: abs(trail[at].site.visit - wanted), default=None)

    def own_line(self, hold: Hold) -> Place:
        """The line of the test's own code that a pause is in, or under."""
        trail, at = self.locate(hold)
        before = reversed(trail[: 0 if at is None else at + 1])
        return next((visit.site.place for visit in before if visit.depth == 0), hold.place)

    def for_siblings(self, hold: Hold) -> Hold | None:
        """The same pause for every rank, or every copy of a thread, if others run that function."""
        pattern = re.sub(r"^rank\d+", "rank*", re.sub(r"#\d+$", "", hold.actor))
        if not pattern.startswith("rank*"):
            pattern += "*"
        rivals = {
            site.actor
            for site in self.by_scope.get(scope(hold.place), ())
            if site.place[:2] == hold.place[:2] and matches(pattern, site.actor)
        }
        is_new = "*" not in hold.actor and rivals - {hold.actor}
        return replace(hold, actor=pattern) if is_new else None


def scope(place: Place) -> tuple[str, str]:
    """The class of a method, else the function itself."""
    return place.module, place.function.rpartition(".")[0] or place.function


def _company(evidence: Evidence, actor: str) -> tuple[float, float]:
    """From when to when a pause of `actor` can matter: while some other actor is about."""
    others = [life for name, life in evidence.lives.items() if name != actor]
    if not others:
        return 0.0, math.inf  # its rival may be native, or older than the trial
    # A new interpreter is at work for a while before it says so.
    boot = max(
        (one.cpu_at_start for one in evidence.processes.values() if one.pid in evidence.children),
        default=0.0,
    )
    return min(life[0] for life in others) - 2 * boot - 0.0005, max(
        [*life, math.inf][1] for life in others
    )
