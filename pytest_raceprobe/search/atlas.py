"""The sites that earlier trials saw, and how promising each is."""

import itertools
import math
import random
import re
import statistics
import zlib
from collections import Counter, deque
from collections.abc import Sequence

from pytest_raceprobe.agent.source import FOCUS, OWN, RETURN
from pytest_raceprobe.diagnose.evidence import Evidence, Function, Visit
from pytest_raceprobe.plan import Place, Site
from pytest_raceprobe.search.schedule import Part

_MOST_SITES = 40_000
# Words for what actors share: locks, queues, files, processes and process groups.
_MEETING = re.compile(
    r"lock|acquire|release|wait|notify|\.set\(|\.clear\(|\.put|\.get\(|\.pop|\.append|\.remove|join"
    r"|open\(|write|read|close|flush|rename|replace|unlink|exists|mkdir|makedirs|save|load"
    r"|send|recv|barrier|all_|broadcast|gather|scatter|rpc|shutdown|start\(|kill|signal|poll",
    re.IGNORECASE,
)
_SHARED_STATE = re.compile(r"^\w+(\.\w+|\[.*\])+ *[-+|]?= |^(if|elif|while|for|del) .*\w(\.\w|\[)")
# A pause inside these does little that one at the caller's line doesn't.
_PLUMBING = (
    "threading",
    "contextlib",
    "selectors",
    "enum",
    "typing",
    "abc",
    "pathlib",
    "posixpath",
)
_LEAST_RUNTIME_MS = 4.0


class Pool:
    """Draws by weight, and of a few draws takes the least tried."""

    def __init__(self, weights: dict[Site, float], tries: Counter[Site]) -> None:
        self.sites = list(weights)
        self._cumulative = list(itertools.accumulate(weights.values()))
        self._tries = tries

    def draw(self, rng: random.Random) -> Site:
        drawn = rng.choices(self.sites, cum_weights=self._cumulative, k=4)
        return min(drawn, key=lambda site: self._tries[site])


class Atlas:
    def __init__(self, part: Part) -> None:
        self._part = part
        self.functions: dict[tuple[str, str], Function] = {}
        self.depths: dict[Site, int] = {}
        self.tries: Counter[Site] = Counter()
        self.trails: deque[dict[str, list[Visit]]] = deque(maxlen=4)
        self.most_visits: dict[Place, int] = {}
        self.cuda_processes: set[str] = set()
        self.is_concurrent = False
        self.surveys = 0
        self.scores: dict[Site, float] = {}
        self.own = self.library = self.shared = Pool({}, self.tries)
        self.by_scope: dict[tuple[str, str], list[Site]] = {}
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
        pids = {pid: number for number, pid in enumerate(evidence.processes)}
        self._process_of |= {
            actor: pids.get(pid, 0) for (pid, _), actor in evidence.threads.items()
        }
        births = sorted(life[0] for life in evidence.lives.values())
        company_from = births[1] if len(births) > 1 else 0.0
        known = len(self.depths) + len(self._in_company)
        trails: dict[str, list[Visit]] = {}
        for visit in evidence.visits:
            site = visit.site
            trails.setdefault(site.actor, []).append(visit)
            if site in self.depths or len(self.depths) < _MOST_SITES:
                self.depths[site] = min(max(0, visit.depth), self.depths.get(site, 99))
                self.most_visits[site.place] = max(site.visit, self.most_visits.get(site.place, 0))
                # A child that takes long to appear was started a little before it does.
                if visit.time >= company_from - 0.002 or len(evidence.processes) > 1:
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
        appeal = {place: self._appeal(place) for place in self.most_visits}
        own: dict[Site, float] = {}
        library: dict[Site, float] = {}
        shared: dict[Site, float] = {}
        for site, depth in self.depths.items():
            place = site.place
            in_function, in_scope = sharing[place[:2]], sharing[scope(place)]
            score = appeal[place] * (1 + 2 * in_function + in_scope) / (1 + depth / 2)
            score *= (1 if site in self._in_company else 0.03) / math.sqrt(site.visit)
            self.scores[site] = score
            if self._part.of > 1 and not self._is_mine(site):
                score /= 8
            is_own = self.functions[place[:2]].kind == OWN
            (own if is_own else library)[site] = score
            if in_scope == 1 or (is_own and in_scope):
                shared[site] = score
        self.own, self.library, self.shared = (
            Pool(weights, self.tries) for weights in (own, library, shared)
        )

    def _is_mine(self, site: Site) -> bool:
        """Each worker and shard leans to sites of its own."""
        return zlib.crc32(ascii(site).encode()) % self._part.of == self._part.number

    def _sharing(self, actors: set[str]) -> float:
        """Threads share memory. Processes share only what's outside it, so they count for less."""
        processes = Counter(self._process_of.get(actor, 0) for actor in actors)
        is_pool = any(actor.endswith(("/pool", "/rpc")) for actor in actors)
        return 1.0 if is_pool or max(processes.values()) > 1 else 0.25 if len(actors) > 1 else 0.0

    def _appeal(self, place: Place) -> float:
        function = self.functions[place[:2]]
        text = function.text(place)
        appeal = 3.0 if function.kind == FOCUS else 1.0
        if _MEETING.search(text if place.line != RETURN else place.function):
            appeal *= 2
        if _SHARED_STATE.search(text):
            appeal *= 2
        if function.kind != OWN and place.module.partition(".")[0] in _PLUMBING:
            appeal /= 6
        return appeal / 2 if place.function.endswith("__init__") else appeal

    def draw(self, rng: random.Random, own_share: float = 0.4) -> Site:
        is_own = not self.library.sites or (self.own.sites and rng.random() < own_share)
        return (self.own if is_own else self.library).draw(rng)

    def trail(self, actor: str, place: Place) -> Sequence[Visit]:
        """The sites that `actor` passed, in order, in a survey in which it came to `place`."""
        for trails in self.trails:
            if any(visit.site.place == place for visit in trails.get(actor, ())):
                return trails[actor]
        return ()


def scope(place: Place) -> tuple[str, str]:
    """The class of a method, else the function itself."""
    return place.module, place.function.rpartition(".")[0] or place.function
