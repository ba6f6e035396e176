"""What one test's ranks need across its trials: GPUs, a forkserver and, with reuse, themselves."""

import contextlib
import hashlib
import importlib.util
import multiprocessing
import os
import pickle
import secrets
import sys
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.agent.session.shared_state import SPAWNED
from pytest_raceprobe.config.gpu_inventory import usable_gpus
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.model.address import RANK
from pytest_raceprobe.processes import environment
from pytest_raceprobe.processes.ports import LOOPBACK, reserved_port
from pytest_raceprobe.processes.warm import fork_safety, fork_server, variables
from pytest_raceprobe.ranks import gpus, group, shipping, worker
from pytest_raceprobe.ranks.carried import Carried
from pytest_raceprobe.ranks.late_imports import LateImports
from pytest_raceprobe.ranks.process import RankProcess
from pytest_raceprobe.ranks.settings import RankSettings
from pytest_raceprobe.ranks.supervisor import RankSupervisor
from pytest_raceprobe.system import source

_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_ON_LOOPBACK = {f"{prefix}_SOCKET_IFNAME": _INTERFACE for prefix in ("GLOO", "NCCL", "TP")}
# After a timeout NCCL's watchdog sleeps for four times this, a minute by default, and then aborts.
_PROMPT_ABORT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
_SET_BY_US = (*variables.PER_RANK, "OMP_NUM_THREADS", environ.VARIABLE)
_GROUP_TIMEOUT_MARGIN = 10.0
_SCRIPT_BOOT = "__import__('pytest_raceprobe.ranks.worker').ranks.worker.run_script({fd}, {path!r})"


@dataclass(frozen=True)
class RunnerServices:
    """What ranks need of the test runner."""

    modules: Mapping[str, shipping.Compiled]
    preload: Mapping[str, str]  # by name, with their files
    conclude: Callable[[str, str], NoReturn]  # "skip" or "xfail", and why
    warn: Callable[[str], None]  # of an exception in a rank's thread
    debugs: bool = False  # a debugger is to stop where a rank fails


class Launcher:
    """Starts the ranks of one test, and keeps them between trials if it may."""

    def __init__(self, settings: RankSettings, host: RunnerServices, late: LateImports) -> None:
        self.settings, self.host, self.late = settings, host, late
        self.gpus = 0
        self._kept: tuple[object, RankSupervisor] | None = None
        self._kept_environment: dict[bytes, bytes] = {}  # ours, as the kept ranks last heard of it
        self._kept_carried = Carried()  # likewise

    def choose_backend(self, gpus_asked: int, *, require_gpu: bool = False) -> None:
        """Settles "auto", and how many GPUs to lease."""
        settings = self.settings
        backend = settings.backend
        if backend is not None and importlib.util.find_spec("torch") is None:
            raise UsageError(
                f"backend={backend!r} needs torch, which isn't installed: "
                "pip install 'pytest-raceprobe[torch]', or drop backend="
            )
        asked = gpus_asked if settings.gpus is None else max(settings.gpus, gpus_asked)
        if backend == "auto":
            backend = "nccl" if self._can_use_nccl(asked) else "gloo"
            if require_gpu and backend == "gloo" and not asked and settings.gpus is None:
                raise UsageError(
                    f'backend="auto" would run on the CPU, since NCCL can\'t have a GPU for each '
                    f"of {settings.world_size} ranks here; --race-require-gpu forbids that"
                )
        self.settings = replace(settings, backend=backend)
        self.gpus = asked
        if self._uses_nccl:
            self.gpus = asked if settings.gpus is not None else max(asked, settings.world_size)
            self._check_gpu_per_rank(settings.world_size)
            if settings.world_size > 1 and any(gpu.is_instance for gpu in usable_gpus()):
                raise UsageError(
                    "NCCL can't join MIG instances. Use gloo, or give CUDA_VISIBLE_DEVICES only "
                    "whole GPUs"
                )

    def _can_use_nccl(self, asked: int) -> bool:
        settings = self.settings
        if settings.gpus is not None and asked < settings.world_size:
            return False
        usable = usable_gpus()
        if settings.gpus is None and len(usable) < settings.world_size:
            return False
        # NCCL can't join MIG instances.
        has_instances = any(gpu.is_instance for gpu in usable)
        return not has_instances and bool(group.load_torch().is_nccl_available())

    @property
    def _uses_nccl(self) -> bool:
        return "nccl" in (self.settings.backend or "")

    def _check_gpu_per_rank(self, world_size: int) -> None:
        if self._uses_nccl and self.gpus < world_size:
            raise UsageError(
                f"NCCL needs a GPU for each rank, and this has {world_size} ranks on {self.gpus}: "
                f"give the ranks marker gpus={world_size}, or use gloo"
            )

    def warm_up(self) -> None:
        """What would otherwise be paid for in every rank of every trial."""
        if self.settings.start_method == "forkserver":
            self._choose_server({})
        elif self.settings.start_method == "fork" and self.settings.backend:
            group.load_torch()

    def _choose_server(self, env: Mapping[str, str]) -> None:
        torch = dict.fromkeys(("torch", "torch.distributed") if self.settings.backend else (), "")
        late = dict.fromkeys(self.late.names or (), fork_server.IMPORTED_LATE)
        modules = {**torch, **self.host.preload, **late}
        fork_server.start(modules, {**os.environ, "OMP_NUM_THREADS": "1", **env})

    def discard(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            kept[1].close()

    def _new_supervisor(
        self, trial: Trial, world_size: int, env: Mapping[str, str], *, is_kept: bool = False
    ) -> tuple[RankSupervisor, Callable[[RankProcess], worker.Setup]]:
        self._check_gpu_per_rank(world_size)
        settings = self.settings
        supervisor = RankSupervisor(
            world_size, has_group=settings.backend is not None, is_kept=is_kept
        )
        port = supervisor.cleanup.enter_context(reserved_port())
        rendezvous = None
        if settings.backend is not None:
            store = trial.workspace.scratch(f"store-{secrets.token_hex(8)}")
            supervisor.cleanup.callback(
                trial.workspace.remove_files, [os.path.relpath(store, trial.workspace.root)]
            )
            rendezvous = group.Rendezvous(settings.backend, store, self._group_timeout(trial))
        shared = _ON_LOOPBACK | (_PROMPT_ABORT if self._uses_nccl else {}) | dict(os.environ)
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
        shared |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}

        def setup(member: RankProcess) -> worker.Setup:
            own = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(member.rank))
            own |= (gpus.share_of(member.rank) if self.gpus else {}) | dict(env)
            method, modules = settings.start_method, self.host.modules
            return worker.Setup(
                member.rank, world_size, method, own, modules, rendezvous, is_kept, self.host.debugs
            )

        return supervisor, setup

    def _group_timeout(self, trial: Trial) -> float | None:
        """A little after the trial's own, since our watchdog has more to say than the group's."""
        if self.settings.group_timeout is not None or trial.longest == float("inf"):
            return self.settings.group_timeout
        return float(trial.longest + trial.probe.plan["budget"] + _GROUP_TIMEOUT_MARGIN)

    def launch(
        self,
        trial: Trial,
        job: worker.Job,
        world_size: int,
        env: Mapping[str, str],
        carried: Carried,
    ) -> RankSupervisor:
        __tracebackhide__ = True
        if not self.settings.reuse:
            return self._start(trial, job, world_size, env, carried)
        packed = [_pack_for_kept_rank(job) for _ in range(world_size)]
        key = (world_size, env)
        if self._kept is None or self._kept[0] != key or not _is_intact(self._kept[1]):
            self.discard()
            self._kept = (key, self._start(trial, job, world_size, env, carried))
            self._kept_environment, self._kept_carried = _raw_environment(), carried
        supervisor = self._kept[1]
        surroundings = (
            os.getcwd(),
            self._environment_changes(env),
            carried.since(self._kept_carried),
        )
        self._kept_carried = carried
        trial.shared.counters[SPAWNED] = 1
        supervisor.await_group()
        for member, data in zip(supervisor.members, packed, strict=True):
            if not member.raised:
                member.report = None
                address = str(trial.probe.address(member.name, RANK))
                member.send(pickle.dumps((address, (*surroundings, data))))
        return supervisor

    def expect(self, trial: Trial) -> None:
        """Kept ranks join the trial now, while pytest is still on its way to the test."""
        if self._kept is not None:
            trial.shared.counters[SPAWNED] = 1
            for member in self._kept[1].members:
                member.send(pickle.dumps((str(trial.probe.address(member.name, RANK)), None)))

    def _environment_changes(self, env: Mapping[str, str]) -> dict[str, str | None]:
        """A fixture may set a variable anew in each trial, as to its own tmp_path."""
        before, current = self._kept_environment, _raw_environment()
        self._kept_environment = current
        changed = {os.fsdecode(name) for name, _ in before.items() ^ current.items()}
        return {name: os.environ.get(name) for name in changed - {*env, *_SET_BY_US}}

    def _start(
        self,
        trial: Trial,
        job: worker.Job,
        world_size: int,
        env: Mapping[str, str],
        carried: Carried,
    ) -> RankSupervisor:
        __tracebackhide__ = True
        method = self.settings.start_method
        if method == "fork" and self.gpus and fork_safety.fork_breaks_cuda():
            raise UsageError(
                "CUDA was initialised in pytest's process (torch.cuda.is_available() is enough), "
                'and can\'t be used after a fork: use start_method="forkserver" or "spawn", or '
                "keep CUDA calls inside the ranks"
            )
        supervisor, setup_of = self._new_supervisor(
            trial, world_size, env, is_kept=self.settings.reuse
        )
        # Kept ranks only load this job, so that its imports aren't timed as part of a trial.
        parcel = shipping.Parcel((self.settings.initializer, job))
        has_server = method == "forkserver" and not self.settings.reuse
        more: dict[str, Any] = {
            "carried": carried,
            "keeps_default_start_method": not self.settings.names_start_method,
            "import_log": self.late.watch(trial.workspace) if has_server else None,
        }

        def launch(member: RankProcess) -> None:
            __tracebackhide__ = True
            if method == "forkserver" and member.rank == 0:
                self._choose_server(env)
            # A new interpreter reads some of these as it starts.
            with environment.changed(env if method == "spawn" else {}):
                member.start_process(setup_of(member)._replace(**more), parcel)
            if supervisor.is_kept:
                trial.workspace.keep(member.pid)
                supervisor.cleanup.callback(trial.workspace.release, member.pid)

        with contextlib.ExitStack() as on_error:
            on_error.callback(supervisor.close)
            supervisor.start(trial, launch)
            on_error.pop_all()
        return supervisor

    def launch_script(
        self, trial: Trial, script: str | os.PathLike[str], world_size: int, env: Mapping[str, str]
    ) -> RankSupervisor:
        __tracebackhide__ = True
        path = _script_file(trial, script)
        # So that the script can import what the test can.
        own = [
            os.path.abspath(folder) for folder in sys.path if not source.is_installed(f"{folder}/")
        ]
        given = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
        search_path = os.pathsep.join(dict.fromkeys(filter(os.path.isdir, [*given, *own])))
        supervisor, setup_of = self._new_supervisor(
            trial, world_size, {**env, "PYTHONPATH": search_path}
        )

        def launch(member: RankProcess) -> None:
            setup = setup_of(member)._replace(start_method="spawn")
            if setup.group is None and self.settings.initializer is None:
                member.start_command([sys.executable, "-u", path], setup.env, "rank")
                return
            message = pickle.dumps((setup, shipping.Parcel((self.settings.initializer, None))))
            member.channel, theirs = multiprocessing.Pipe()
            with theirs:
                boot = _SCRIPT_BOOT.format(fd=theirs.fileno(), path=path)
                member.start_command(
                    [sys.executable, "-u", "-c", boot], setup.env, "rank", [theirs.fileno()]
                )
            member.send(message)

        with contextlib.ExitStack() as on_error:
            on_error.callback(supervisor.close)
            supervisor.start(trial, launch)
            on_error.pop_all()
        return supervisor


def _raw_environment() -> dict[bytes, bytes]:
    """Decoding every variable is too slow for a kept rank's trial."""
    return dict(getattr(os.environ, "_data", None) or os.environb)


def _is_intact(supervisor: RankSupervisor) -> bool:
    return all(
        member.report and not member.raised and member.exitcode is None
        for member in supervisor.members
    )


def _pack_for_kept_rank(job: worker.Job) -> bytes:
    __tracebackhide__ = True
    try:
        return shipping.pack(job)
    except RuntimeError as error:
        if "through inheritance" not in str(error):
            raise
        raise UsageError(
            "a barrier, value, lock or queue can be sent only to a process as it starts, so not to "
            "ranks that reuse=True keeps: drop reuse, or synchronise through the process group"
        ) from None


def _script_file(trial: Trial, script: str | os.PathLike[str]) -> str:
    if not isinstance(script, str):
        if not isinstance(script, os.PathLike) or not os.path.isfile(script):
            raise UsageError(
                f"ranks.python takes source text or the Path of a file, not {script!r}"
            )
        return os.path.abspath(script)
    text = textwrap.dedent(script)
    # The file's name is the same for every script, since pinned pauses name it.
    folder = trial.workspace.scratch(hashlib.sha256(text.encode()).hexdigest()[:16])
    path = f"{folder}/ranks_python.py"
    if not os.path.exists(path):
        os.makedirs(folder, exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    return path
