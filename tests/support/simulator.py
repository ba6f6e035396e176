"""A second executor: small modelled programs, really interleaved, in simulated time.

An actor is a generator that yields steps such as `read("x")`, and gets their results. A step is its
own site. A variable whose name begins with "native" shows in no trace.
A failed `assert` fails the run at that actor's latest step, and so does a deadlock.

`chance(p)` is true so often, whatever the order. `feels("warm")`, "clock" or "tracer" says whether
the run has that shortcut or that part of us, as only a test that is sensitive to it could tell.
"""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.evidence import Evidence, Incident
from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.engine.session import ProbeSession, Request
from pytest_raceprobe.execution.time_limit import TimeLimit
from pytest_raceprobe.experiment.budget import Budget
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.explain.explainer import explain
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import NATURAL
from pytest_raceprobe.model.seeds import Part
from pytest_raceprobe.model.sites import IDLE
from pytest_raceprobe.model.trace import (
    STRAND_BITS,
    Access,
    Event,
    Place,
    Point,
    Timer,
    Trace,
    Verb,
    Wait,
)
from pytest_raceprobe.report.model import Finding
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.portfolio import Portfolio

STEP_SECONDS = 1e-5
NEVER = float("inf")


class Fails(AssertionError):
    """A failure that is told from others by its name."""

    def __init__(self, name):
        self.name = name


def _step(kind):
    return lambda subject, value=None: (kind, subject, value)


read, write, take, release = map(_step, ("read", "write", "take", "release"))
start, join, sleep = map(_step, ("start", "join", "sleep"))
signal, wait = map(_step, ("signal", "wait"))  # an event, and a wait for it with a time limit
spawn, chance, feels = map(_step, ("spawn", "chance", "feels"))  # `spawn` starts a rank


@dataclass
class Thread:
    name: str
    number: int
    is_blocked: object = bool
    wakes_at: float = NEVER
    turn: tuple = ()  # its place in the queue, while a pause holds it
    is_released: bool = False
    is_done: bool = False
    latest_site: str = ""
    locks: list = field(default_factory=list)
    visits: Counter = field(default_factory=Counter)


class Run:
    """One trial. A thread runs until it blocks, or by chance until it's preempted."""

    def __init__(self, schedule, rng, preemption, *, is_warm=False):
        self.schedule, self.rng, self.preemption = schedule, rng, preemption
        self.time, self.trace, self.incident = 1.0, Trace(), None
        self.memory, self.owners, self.gates = {}, {}, {}
        self.threads, self.bodies, self.names = [], {}, Counter()
        self.felt = {"warm": is_warm, "clock": not schedule.real_time, "tracer": schedule.tracing}

    def start(self, function, parent=None, *, is_rank=False):
        self.names[key := "rank" if is_rank else function.__name__] += 1
        count = self.names[key]
        if is_rank:
            name, process = f"rank{count - 1}", count
        elif parent:
            name = f"{parent.name.partition('/')[0]}/{key}" + f"#{count}" * (count > 1)
            process = parent.number >> STRAND_BITS
        else:
            name, process = "main", 0
        thread = Thread(name, (process << STRAND_BITS) + len(self.threads))
        self.threads.append(thread)
        self.bodies[thread.number] = self.body(thread, function)
        if parent:
            self.record(thread, "", 0, Access(parent.number, "follow"))
        return thread

    def record(self, thread, site, visit, *accesses, phase="start"):
        self.time += STEP_SECONDS
        if self.schedule.records != "nothing":
            where = (self.time, thread.name, thread.number, 1, site, visit)
            self.trace.events.append(Event(*where, accesses, tuple(thread.locks), None, phase))

    def body(self, thread, function):
        program, result = function(), None
        while True:
            try:
                kind, subject, value = program.send(result)
            except StopIteration:
                thread.is_done = True
                return
            label = getattr(subject, "__name__", "thread" if kind == "join" else subject)
            text = f"{kind} {label}"
            site = f"sim::{function.__name__}::{text}"
            line = len(self.trace.points) + 1
            self.trace.points.setdefault(site, Point("sim.py", line, function.__name__, text, True))
            thread.visits[site] += 1
            thread.latest_site = site
            place = Place(site, thread.visits[site])
            yield from self.arrive(thread, place)
            result = yield from self.perform(thread, place, kind, subject, value)
            yield from self.pass_gates(thread, place)
            yield

    def perform(self, thread, place, kind, subject, value):
        if kind in ("read", "write"):
            is_file = subject.startswith("/")
            access = Access(subject, kind, subject, is_external=is_file)
            self.record(thread, *place, *[access] * (not subject.startswith("native")))
            if kind == "write":
                self.memory[subject] = value
            return self.memory.get(subject)
        if kind == "signal":
            self.record(thread, *place, Access(subject, "send", subject))
            self.memory[subject] = True
            return None
        self.record(
            thread, *place, *[Access(subject, "lock", subject, Verb.ENTERS)] * (kind == "take")
        )
        if kind == "chance":
            return self.rng.random() < subject
        if kind == "feels":
            return bool(self.felt[subject])
        if kind == "take":
            if not (
                yield from self.wait_for(thread, place, lambda: subject not in self.owners, value)
            ):
                return False
            self.owners[subject] = thread
            thread.locks.append((subject, place))
            return True
        if kind == "release":
            del self.owners[subject]
            thread.locks = [lock for lock in thread.locks if lock[0] != subject]
        elif kind in ("start", "spawn"):
            child = self.start(subject, thread, is_rank=kind == "spawn")
            yield "let it run"  # as Thread.start does
            return child
        elif kind == "wait":
            is_set = yield from self.wait_for(thread, place, lambda: subject in self.memory, value)
            self.record(thread, *place, *[Access(subject, "receive")] * is_set, phase="within")
            return is_set
        elif kind == "join":
            yield from self.block(thread, lambda: not subject.is_done)
            self.record(thread, *place, Access(subject.number, "follow"), phase="within")
        else:
            began = self.time
            yield from self.block(thread, lambda: True, began + subject)
            self.note_timer(thread, place, "sleep", began, subject, has_expired=True)
        return None

    def wait_for(self, thread, place, has_come, limit):
        """An eased limit isn't charged for our pauses, and here none is longer than 200 s."""
        began, seconds = self.time, limit or NEVER
        is_eased = place.site in self.schedule.eased
        yield from self.block(thread, lambda: not has_come(), began + seconds + 200 * is_eased)
        if limit:
            self.note_timer(thread, place, "limit", began, limit, has_expired=not has_come())
        return has_come()

    def note_timer(self, thread, place, kind, began, seconds, *, has_expired):
        where = ("sim.py", self.trace.points[place.site].line)
        who = (began, thread.name, thread.number, kind, seconds)
        if self.schedule.provoked:
            self.trace.timers.append(Timer(*who, where, None, place.site, self.time, has_expired))

    def block(self, thread, is_blocked, wakes_at=NEVER):
        thread.is_blocked, thread.wakes_at = is_blocked, wakes_at
        while is_blocked() and self.time < wakes_at:
            yield
        thread.is_blocked, thread.wakes_at = bool, NEVER

    def arrive(self, thread, place):
        if self.schedule.disarmed:
            return
        for rule, pause in enumerate(self.schedule.pauses):
            is_here = pause.at == place.site and pause.visit in (None, place.visit)
            if is_here and fnmatchcase(thread.name, pause.actor):
                yield from self.hold(thread, place, pause, rule)
        scatter = self.schedule.scatter
        if scatter and fnmatchcase(thread.name, scatter.actor):
            draw = random.Random(f"{scatter.seed} {thread.name} {place}")
            if draw.random() < scatter.chance:
                ms = draw.uniform(scatter.shortest_ms, scatter.longest_ms) or None
                pause = Pause(actor="*", at="anywhere", ms=ms, until=None if ms else IDLE)
                yield from self.hold(thread, place, pause, None)

    def pass_gates(self, thread, place):
        for rule, pause in enumerate(() if self.schedule.disarmed else self.schedule.pauses):
            is_here = pause.until == place.site and pause.until_visit in (None, place.visit)
            if is_here and fnmatchcase(thread.name, pause.by or "*"):
                is_first = rule not in self.gates
                self.gates.setdefault(rule, set()).add(thread.number)
                is_awaited = any(other.turn[2:] == (rule,) for other in self.threads)
                if pause.ms is None and (is_first or is_awaited):
                    yield from self.hold(thread, place, None, rule)

    def hold(self, thread, place, pause, rule):
        began, is_order = self.time, pause is not None and pause.is_order

        def has_passed():
            return is_order and bool(self.gates.get(rule, set()) - {thread.number})

        deadline = NEVER if pause is None or pause.ms is None else began + pause.ms / 1000
        thread.is_released = False
        if deadline == NEVER:
            thread.turn = (is_order, began, rule) if is_order else (False, began)
        kind = "hand over" if pause is None else "give way" if pause.until else "sleep"
        where = (began, thread.name, thread.number, *place, rule)
        wait, index = Wait(*where, "order" if is_order else kind, 1, "over"), len(self.trace.waits)
        self.trace.waits.append(wait)
        yield from self.block(thread, lambda: not (has_passed() or thread.is_released), deadline)
        thread.turn = ()
        ending = "passed" if has_passed() else "idle" if thread.is_released else "time"
        self.trace.waits[index] = wait._replace(seconds=self.time - began, ending=ending)

    def finish(self, main):
        """The kind of failure, or None."""
        current = self.start(main)
        while live := [thread for thread in self.threads if not thread.is_done]:
            ready = [one for one in live if not one.is_blocked() or self.time >= one.wakes_at]
            if not ready:
                if not self.stall(live):
                    return "deadlock"
                continue
            if current not in ready or self.rng.random() < self.preemption:
                current = self.rng.choice(ready) if self.preemption else ready[-1]
            try:
                if next(self.bodies[current.number], None):
                    current = self.threads[-1]
            except AssertionError as error:
                frames = [self.trace.point(current.latest_site)[:3]]
                self.incident = Incident(
                    "test", current.name, "AssertionError", "", frames, "", self.time
                )
                return getattr(error, "name", "assertion")
        return None

    def stall(self, live):
        """Nobody can run: let time pass, or let the first held thread go."""
        wakes_at = min(thread.wakes_at for thread in live)
        first = min((one for one in live if one.turn), key=lambda one: one.turn, default=None)
        patience = self.schedule.patience or 0.25
        if first is not None and wakes_at > first.turn[1] + patience:
            first.is_released = True
        elif wakes_at < NEVER:
            self.time = wakes_at
        return first is not None or wakes_at < NEVER


class Simulator:
    """An `Executor` for the engine. It can also be called, to run one schedule."""

    has_older_actors = left_stuck_threads = has_copies = runs_in_place = False
    why_in_place = real_time_reason = None

    def __init__(self, main, seed=0, preemption=0.0, *, warm=False, clock=False):
        """With `warm` or `clock`, runs take that shortcut unless their schedule forbids it."""
        self.main, self.rng, self.preemption = main, random.Random(seed), preemption
        self.origins, self.seed, self.seconds = [], seed, 0.0
        self.limit, self.locator = TimeLimit(None), Locator(["sim.py"], "/")
        self.has_templates, self.has_clock, self.failures = warm, clock, 0

    def now(self):
        return self.seconds

    def run(self, schedule, *, is_counted):
        is_warm = self.has_templates and not schedule.cold
        run = Run(schedule, self.rng, self.preemption, is_warm=is_warm)
        failure = run.finish(self.main)
        seconds = run.time - 1.0
        self.seconds += seconds
        self.failures += is_counted and failure is not None
        evidence = Evidence(lives={one.name: [1.0] for one in run.threads}, trace=run.trace)
        evidence.skipped = seconds if self.has_clock and not schedule.real_time else 0.0
        is_hang = failure == "deadlock"
        finding = failure and Finding(failure, "hang" if is_hang else "error", 1, failure)
        return Outcome(
            *(schedule, Result(), evidence, seconds, finding, run.incident),
            hung=is_hang,
            warm=is_warm,
        )

    def may_be_echo(self, outcome):
        return False

    def excuse(self, identity, is_excused): ...

    def why_cold(self):
        return "it's simulated"

    def end_templates(self):
        self.has_templates = False

    def notes(self):
        return ()

    def close(self): ...

    def probe(self, *, budget=None, wide_fixtures=False, rechecks=(), **settings):
        """Run the whole engine, and return the test's entry in the report."""
        request = Request(
            "sim", self.seed, Part(), budget, rechecks, has_wide_fixtures=wide_fixtures
        )
        return ProbeSession(self, Settings(**settings), request).run()

    def __call__(self, schedule, label="test"):
        self.origins.append(getattr(label, "by", label))
        run = Run(schedule, self.rng, self.preemption)
        failure = run.finish(self.main)
        return Attempt(schedule, run.trace, run.time - 1.0, failure)

    def search(self, trials, strategies=()):
        """The first failing attempt, if any."""
        self.knowledge = Knowledge(max_pause=1.0)
        portfolio = Portfolio(self.knowledge, strategies)
        proposals = (portfolio.propose(self.rng) for _ in itertools.count())
        for proposal in itertools.islice(
            itertools.chain([(NATURAL, "natural")], proposals), trials
        ):
            attempt = self(*proposal)
            portfolio.observe(attempt)
            if attempt.failure:
                return attempt
        return None

    def experiments(self, attempt, runs=2000):
        last = len(self.origins) + runs
        return Experiments(
            self,
            attempt.failure,
            Budget(self.now, lambda: NEVER if len(self.origins) < last else 0),
        )

    def explain(self, attempt, *, is_unavoidable=False, **limits):
        experiments = self.experiments(attempt, **limits)
        return explain(experiments, [attempt], attempt if is_unavoidable else None)
