"""Inside one trial: starts the test's own `multiprocessing` children warm, or watches cold ones.

`WarmStarts` makes an `Offer`, and learns from what was `Started`. Both are plain data, since the
trial may run in a copy of pytest's process.
"""

import contextlib
import os as shared_os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing import forkserver, popen_forkserver, popen_spawn_posix, spawn, util
from typing import Any

from pytest_raceprobe.agent.adapters.processes import following
from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.processes.warm import imports, variables
from pytest_raceprobe.processes.warm.template import HASH_SEED, Launch, Template
from pytest_raceprobe.system.patches import Patches
from pytest_raceprobe.system.unpatched import os, thread

_MOST_LOGS = 8  # more children than that are copies of each other
_LONGEST_STATUS = 16


@dataclass(frozen=True)
class Offer:
    """What one trial's children may start from, and which kinds note their imports."""

    logs: str  # how the paths of those notes begin
    watched: frozenset[str]  # start methods
    templates: Sequence[Template] = ()
    server: forkserver.ForkServer | None = None


@dataclass
class Started:
    """How one trial's children were started."""

    warm: int = 0
    spawned: dict[str, Launch] = field(default_factory=dict)  # by the path of its imports
    served: list[str] = field(default_factory=list)  # the paths of forkserver children's imports
    server_preload: Sequence[str] = ()  # what the program has asked its own server to import
    missed_seeds: list[int] = field(default_factory=list)  # asked for, and no template had them
    reasons: set[str] = field(default_factory=set)  # why any was cold that could have been warm
    trouble: str | None = None  # why no more can be warm


@contextlib.contextmanager
def taking(offer: Offer | None) -> Iterator[Started]:
    """Start the block's children as offered."""
    started, patches = Started(), Patches()
    launcher = _Launcher(offer, started) if offer else None
    try:
        if launcher is not None:
            launcher.install(patches)
        yield started
    finally:
        patches.undo()


class _Observer:
    """Rides in the first thing that a child unpickles, and has it note its imports."""

    def __init__(self, log: str) -> None:
        self._program = imports.with_log("", log)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._program, {})


class _WarmPopen(popen_spawn_posix.Popen):
    """multiprocessing's handle on a warm child, whose exit status comes through a pipe."""

    status_pipe: int

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None:
            with contextlib.suppress(OSError, ValueError):  # it's running, or another has read it
                os.set_blocking(self.status_pipe, flag != os.WNOHANG)
                self.returncode = int(os.read(self.status_pipe, _LONGEST_STATUS))
        return self.returncode


class _Launcher:
    """The hooks. They serve one process: its children start theirs as they would without us."""

    def __init__(self, offer: Offer, started: Started) -> None:
        self._offer, self._started, self._pid = offer, started, os.getpid()
        self._environment = dict(shared_os.environ) if "fork" in offer.watched else {}
        self._unused: list[Template] = []
        self._launching: dict[int, Any] = {}  # each Popen, by its thread
        self._turn = thread.allocate_lock()

    def install(self, patches: Patches) -> None:
        offer = self._offer
        if "fork" in offer.watched:
            util.register_after_fork(self, _Launcher._watch_fork)  # which holds it weakly
        if offer.templates or "spawn" in offer.watched:
            patches.wrap(popen_spawn_posix.Popen, "_launch", self._around_launch)
            patches.wrap(util, "spawnv_passfds", self._around_spawn)
        if offer.server or "forkserver" in offer.watched:
            patches.wrap(popen_forkserver.Popen, "__init__", self._around_launch)
            patches.wrap(spawn, "get_preparation_data", self._around_preparation)
            patches.wrap(forkserver, "connect_to_new_process", self._around_connecting)

    def _new_log(self) -> str:
        return f"{self._offer.logs}{secrets.token_hex(8)}"

    def _watch_fork(self) -> None:
        """In a new child. If the test has changed what an import reads, it must be the child's."""
        changed = variables.changed(self._environment, shared_os.environ)
        if "torch" in sys.modules and not any("TORCH" in name for name in changed):
            exec(imports.with_log("", f"{self._offer.logs}forks"), {})

    def _around_launch(self, launch: Callable[..., None], popen: Any, process: Any) -> None:
        __tracebackhide__ = True
        if following.is_started_by_the_test(process) and os.getpid() == self._pid:
            self._launching[thread.get_ident()] = popen
        try:
            launch(popen, process)
        finally:
            self._launching.pop(thread.get_ident(), None)

    def _around_preparation(
        self, prepare: Callable[[str], dict[str, Any]], name: str
    ) -> dict[str, Any]:
        __tracebackhide__ = True
        data, logs = prepare(name), self._started.served
        is_served = isinstance(self._launching.get(thread.get_ident()), popen_forkserver.Popen)
        if is_served and "forkserver" in self._offer.watched and len(logs) < _MOST_LOGS:
            logs.append(log := self._new_log())
            data["raceprobe imports"] = _Observer(log)
            self._started.server_preload = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
        return data

    def _around_connecting(self, connect: Callable[[Any], Any], descriptors: Any) -> Any:
        __tracebackhide__ = True
        server, probe = self._offer.server, state.probe
        if server is None or probe is None or thread.get_ident() not in self._launching:
            return connect(descriptors)
        self._started.warm += 1
        with probe.unobserved():
            return server.connect_to_new_process(descriptors)

    def _around_spawn(
        self, start: Callable[..., int], path: Any, command: Sequence[Any], passed: Sequence[int]
    ) -> int:
        __tracebackhide__ = True
        is_child = "--multiprocessing-fork" in command[-1:] and "-c" in command
        probe = state.probe
        if not is_child or probe is None or thread.get_ident() not in self._launching:
            return start(path, command, passed)
        with probe.unobserved(), self._turn:
            if "spawn" in self._offer.watched:
                command = self._watching(list(command), passed, probe)
            elif self._started.trouble is None and (
                pid := self._start_warm(command, passed, probe)
            ):
                self._started.warm += 1
                return pid
        return start(path, command, passed)

    def _watching(self, command: list[Any], passed: Sequence[int], probe: Participant) -> list[Any]:
        if len(self._started.spawned) < _MOST_LOGS:
            log = self._new_log()
            self._started.spawned[log] = Launch.now(command, passed, hash_seed.choose(probe))
            at = command.index("-c") + 1
            command[at] = imports.with_log(command[at], log)
        return command

    def _start_warm(
        self, command: Sequence[Any], passed: Sequence[int], probe: Participant
    ) -> int | None:
        started, launch = self._started, Launch.now(command, passed, hash_seed.pinned(probe))
        template = self._choose(launch)
        if template is None and launch.our_hash_seed and HASH_SEED not in launch.env:
            started.missed_seeds.append(launch.our_hash_seed)
        elif template is None:
            started.reasons.add(f"no template has its {HASH_SEED}")
        elif objection := template.objection(launch):
            started.reasons.add(objection)
        else:
            try:
                return self._fork(template, launch, probe)
            except OSError as error:
                started.trouble = f"a template failed ({error})"
        return None

    def _fork(self, template: Template, launch: Launch, probe: Participant) -> int:
        forked, status_pipe = template.fork(launch)
        popen = self._launching[thread.get_ident()]
        popen.__class__, popen.status_pipe = _WarmPopen, status_pipe
        util.Finalize(popen, os.close, (status_pipe,))
        probe.shared.enrol(forked.waiter)  # the trial isn't idle while that passes a status on
        if not hash_seed.is_users(launch.env):
            hash_seed.record(probe, template.hash_seed)
        return forked.pid

    def _choose(self, launch: Launch) -> Template | None:
        """Children of one trial get different seeds, for as long as the seeds last."""
        templates = self._offer.templates
        if launch.hash_seed is not None:
            return next((one for one in templates if one.hash_seed == launch.hash_seed), None)
        self._unused = self._unused or list(templates)
        return self._unused.pop(secrets.randbelow(len(self._unused)))
