"""Starts a test's own `spawn` children from templates, in the trials where the engine says so.

The first trial that starts such children is always cold: it shows what they import.
"""

import contextlib
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing import popen_spawn_posix, util
from typing import Any

from pytest_raceprobe.agent.adapters.processes import following
from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.processes.warm import imports
from pytest_raceprobe.processes.warm.fork_starts import ForkStarts
from pytest_raceprobe.processes.warm.forkserver_starts import ForkserverStarts
from pytest_raceprobe.processes.warm.pool import pool_of
from pytest_raceprobe.processes.warm.template import HASH_SEED, Launch, Template
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.patches import Patches
from pytest_raceprobe.system.unpatched import os, thread

# Two load side by side on any machine, and give two ranks different seeds. Each holds a torch.
_FEWEST_TEMPLATES, _MOST_TEMPLATES = 2, 4
# Another is added once warm trials have run for this many times what the last took to load.
_PAYBACK = 10
_MOST_REASONS = 3
_MOST_LOGS = 8  # more children than that are copies of each other
_IGNORES_ENVIRONMENT = {"-E", "-I"}


@dataclass
class StartCounts:
    """How one trial's children were started."""

    warm: int = 0
    cold: int = 0
    beside_templates: bool = False


class WarmStarts:
    """One test's use of the templates."""

    def __init__(self, workspace: Workspace, own_files: Collection[str], *, is_on: bool) -> None:
        self._workspace, self._own_files, self._pid = workspace, own_files, os.getpid()
        self._pool = pool_of(workspace)
        self._observed: dict[str, Launch] = {}  # by the path of its log
        self._imports: imports.Imports | None = None
        self._is_loaded = False
        self._trouble: str | None = None
        self._seconds_to_growth = 0.0
        self._unused: list[Template] = []  # in this trial
        self._missed: list[int] = []  # hash seeds that a schedule asked for, and no template had
        self._is_warm, self._seen = False, StartCounts()
        self._launching: set[int] = set()  # threads
        self._turn = thread.allocate_lock()
        self._patches = Patches()
        self._reasons: set[str] = set()  # why any child was cold that could have been warm
        self._forkserver = ForkserverStarts(workspace, own_files)
        self._forks = ForkStarts(workspace)
        if is_on and sys.platform == "linux":
            self._forks.install()
            self._forkserver.install(self._patches)
            self._patches.wrap(popen_spawn_posix.Popen, "_launch", self._around_launch)
            self._patches.wrap(util, "spawnv_passfds", self._around_spawn)

    def close(self) -> None:
        """The templates stay for the next test, and end with the workspace."""
        self._patches.undo()
        self._forks.give_up()

    def end_templates(self, *, for_good: bool) -> None:
        self._pool.make_room(0)
        self._is_loaded = False
        if for_good:
            self.close()
            self._forkserver.give_up()
            self._imports, self._observed = None, {}

    def notes(self) -> list[str]:
        reasons = sorted(self._reasons)[:_MOST_REASONS]
        notes = [f"a child was started cold: {reason}" for reason in reasons]
        return [*notes, *filter(None, [self._forks.note])]

    @property
    def hash_seeds(self) -> list[int]:
        """A child that asks for another seed starts cold. Empty until there are templates."""
        return [one.hash_seed for one in self._pool.templates] if self._is_loaded else []

    def forget_hash_seeds(self) -> None:
        """Templates take the first children's seeds, which is of use only if those failed."""
        for log, launch in self._observed.items():
            self._observed[log] = replace(launch, our_hash_seed=None)

    def _prepare(self) -> None:
        """Start the templates that are wanted, which takes about as long as a cold start."""
        if self._imports is None or self._trouble is not None:
            return
        launches = list(self._observed.values())
        seeds = list(dict.fromkeys(one.hash_seed for one in launches if one.hash_seed is not None))
        count = len(self._pool.templates) + (self._seconds_to_growth < 0) if self._is_loaded else 0
        count = min(max(count, len(launches), _FEWEST_TEMPLATES), _MOST_TEMPLATES)
        if seeds and HASH_SEED in os.environ:  # the user's choice, for every child
            count = 1
        # Seeds that are asked for again are being confirmed, which takes many runs.
        again = [seed for seed, misses in Counter(self._missed).items() if misses > 1]
        if 0 < len(again) <= _MOST_TEMPLATES:
            self._missed.clear()
            self._pool.make_room(_MOST_TEMPLATES - len(again))
            seeds, count = again, len(self._pool.templates) + len(again)
        elif self._is_loaded and count <= len(self._pool.templates):
            return
        began = now()
        try:
            self._pool.fit(launches[0], self._imports, seeds[:count], count)
        except OSError as error:
            self._trouble = f"no template could be started ({error})"
        self._is_loaded = True
        self._seconds_to_growth = _PAYBACK * (now() - began)

    @contextlib.contextmanager
    def trial(self, *, warm: bool) -> Iterator[StartCounts]:
        if warm:
            self._prepare()
        self._forkserver.begin_trial(warm=warm)
        self._forks.begin_trial(warm=warm)
        self._unused, self._seen = [], StartCounts(beside_templates=bool(self._pool.templates))
        self._is_warm = warm and (self._is_loaded or self._trouble is not None)
        began = now()
        try:
            yield self._seen
        finally:
            self._is_warm = False
            if self._seen.warm:
                self._seconds_to_growth -= now() - began
            self._forkserver.end_trial()
            self._forks.end_trial()
            self._seen.warm += self._forkserver.warm
            if self._imports is None and self._observed:
                self._imports = imports.read_logs(self._observed, self._own_files)

    def _around_launch(self, launch: Callable[..., None], popen: Any, process: Any) -> None:
        __tracebackhide__ = True
        if following.is_started_by_the_test(process):
            self._launching.add(thread.get_ident())
        try:
            launch(popen, process)
        finally:
            self._launching.discard(thread.get_ident())

    def _around_spawn(
        self, spawn: Callable[..., int], path: Any, command: Sequence[Any], passed: Sequence[int]
    ) -> int:
        __tracebackhide__ = True
        is_child = "--multiprocessing-fork" in command[-1:] and "-c" in command
        probe = state.probe
        if not is_child or probe is None or thread.get_ident() not in self._launching:
            return spawn(path, command, passed)
        # Only an ancestor of a template can adopt its children, which a fork of pytest is not.
        if os.getpid() != self._pid:
            return spawn(path, command, passed)
        with probe.unobserved(), self._turn:
            if self._imports is None:
                command = self._observing(list(command), passed, probe)
            elif self._is_warm and (pid := self._start_warm(command, passed, probe)):
                self._seen.warm += 1
                return pid
            self._seen.cold += 1
        return spawn(path, command, passed)

    def _observing(
        self, command: list[Any], passed: Sequence[int], probe: Participant
    ) -> list[Any]:
        if len(self._observed) < _MOST_LOGS:
            log = self._workspace.scratch(f"imports-{secrets.token_hex(8)}")
            launch = self._observed[log] = Launch.now(command, passed, hash_seed.choose(probe))
            if _IGNORES_ENVIRONMENT & set(launch.interpreter):
                self._trouble = "under -E or -I a template can't be given a hash seed"
            at = command.index("-c") + 1
            command[at] = imports.with_log(command[at], log)
        return command

    def _start_warm(
        self, command: Sequence[Any], passed: Sequence[int], probe: Participant
    ) -> int | None:
        launch = Launch.now(command, passed, hash_seed.pinned(probe))
        template = self._choose(launch)
        if self._trouble is not None or template is None:
            reason = self._trouble or f"no template has its {HASH_SEED}"
            if self._trouble is None and launch.our_hash_seed and HASH_SEED not in launch.env:
                self._missed.append(launch.our_hash_seed)
                return None
        elif not (reason := template.objection(launch) or ""):
            try:
                pid = template.fork(launch)
            except OSError as error:
                reason = self._trouble = f"a template failed ({error})"
            else:
                if not hash_seed.is_users(launch.env):
                    hash_seed.record(probe, template.hash_seed)
                return pid
        self._reasons.add(reason)
        return None

    def _choose(self, launch: Launch) -> Template | None:
        """Children of one trial get different seeds, for as long as the seeds last."""
        templates = self._pool.templates
        if launch.hash_seed is not None:
            return next((one for one in templates if one.hash_seed == launch.hash_seed), None)
        self._unused = self._unused or list(templates)
        return self._unused.pop(secrets.randbelow(len(self._unused))) if self._unused else None
