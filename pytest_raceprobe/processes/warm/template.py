"""A template, as pytest sees it: an interpreter that has made a child's imports already."""

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import ctypes
import itertools
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import FileIO
from os import fsdecode
from typing import Any

from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.link import MOST_DESCRIPTORS, Link
from pytest_raceprobe.processes.warm import variables
from pytest_raceprobe.processes.warm.requests import Fork, Forked, Load
from pytest_raceprobe.system import marking
from pytest_raceprobe.system.source import PACKAGE_DIR
from pytest_raceprobe.system.unpatched import os

HASH_SEED = "PYTHONHASHSEED"
# It leaves no name in __main__, which its children inherit.
_PROGRAM = (
    "__import__('sys').path.insert(0, {home!r}); "
    "__import__('pytest_raceprobe.processes.warm.template_main', fromlist=[''])"
    ".serve({fd}, {address!r})"
)
_LONGEST_LOAD_SECONDS, _LONGEST_FORK_SECONDS = 300.0, 20.0
_INHERITED = (b"Umask:", b"Uid:", b"Gid:", b"Groups:", b"SigIgn:", b"NSsid:")
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Launch:
    """A child that multiprocessing is about to start."""

    command: list[str]
    descriptors: list[int]
    env: dict[str, str]
    path: list[str]
    argv: list[str]
    inheritance: object
    our_hash_seed: int | None = None  # unless the environment has one

    @classmethod
    def now(
        cls, command: Sequence[str | bytes], passed: Sequence[int], hash_seed: int | None = None
    ) -> "Launch":
        descriptors = sorted({0, 1, 2, *map(int, passed)})
        path, argv = list(map(str, sys.path)), list(map(str, sys.argv))
        words = list(map(fsdecode, command))
        return cls(words, descriptors, _environment(), path, argv, _inheritance(), hash_seed)

    @property
    def interpreter(self) -> list[str]:
        """With its flags."""
        return self.command[: self.command.index("-c")]

    @property
    def hash_seed(self) -> int | None:
        asked = self.env.get(HASH_SEED, "")
        return int(asked) if asked.isdecimal() else self.our_hash_seed

    @property
    def start_up_env(self) -> dict[str, str]:
        """Without the hash seed, and our own variables, which a `spawn` child never reads."""
        env = {name: value for name, value in self.env.items() if name != HASH_SEED}
        environ.unmark(env)
        return env


def _environment() -> dict[str, str]:
    """libc's, which is what a child gets. os.environ misses what native code has set."""
    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc, "environ")
    pairs = (fsdecode(entry).partition("=") for entry in itertools.takewhile(bool, entries))
    return {name: value for name, _, value in pairs}


def _inheritance() -> object:
    """What a new process takes from this one, and a template's child can't be given."""
    with FileIO("/proc/self/status") as status, FileIO("/proc/self/limits") as limits:
        lines = [line for line in status.read().splitlines() if line.startswith(_INHERITED)]
        lines += [one for one in limits.read().splitlines() if marking.LINE_IN_PROC not in one]
        return lines, os.getpriority(os.PRIO_PROCESS, 0)


class Template:
    """Forks children that are like `like`, all with one hash seed. Its methods raise OSError.

    This handle is plain data, so any process of the run can be given it. The template listens on a
    socket in `folder`.
    """

    def __init__(self, like: Launch, hash_seed: int, folder: str) -> None:
        self.hash_seed, self._like, self._inheritance = hash_seed, like, _inheritance()
        self._start_up_env = like.start_up_env
        self._env = {**self._start_up_env, HASH_SEED: str(hash_seed)}
        self._read: set[str] = set()
        self._held: set[int] = set()
        self._folder, self._name = folder, f"template-{secrets.token_hex(8)}"
        self.pid = 0  # until it has been asked to load
        home, address = os.path.dirname(os.path.dirname(PACKAGE_DIR)), f"{folder}/{self._name}"
        with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as server:
            with self._short_address() as short:
                server.bind(short)
            server.listen()
            program = _PROGRAM.format(home=home, fd=server.fileno(), address=address)
            with subprocess.Popen(
                [*like.interpreter, "-c", program],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[server.fileno()],
                restore_signals=False,
                process_group=0,  # out of Ctrl-C's reach, but in the session that its children join
            ) as starter:
                self._group = starter.pid

    @contextlib.contextmanager
    def _short_address(self) -> Iterator[str]:
        """A socket's address holds 108 bytes, and the temporary folder's path may be longer."""
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{folder}/{self._name}"
        finally:
            os.close(folder)

    def _connect(self) -> Link:
        with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as client:
            with self._short_address() as short:
                client.connect(short)
            return Link(client.detach())

    @property
    def is_running(self) -> bool:
        with contextlib.suppress(OSError):
            return os.getpgid(self.pid) == self._group and by_id.has_pid(self.pid)
        return False

    @contextlib.contextmanager
    def loading(self, names: list[str]) -> Iterator[None]:
        """Have it import these during the block, and then wait until it has."""
        with contextlib.closing(self._connect()) as link:
            link.send(Load(names, self._like.path, self._like.argv))
            self.pid = link.receive(_LONGEST_FORK_SECONDS)[0]
            yield
            loaded, _ = link.receive(_LONGEST_LOAD_SECONDS)
        self._read |= loaded.variables
        self._held = loaded.descriptors

    def objection(self, launch: Launch) -> str | None:
        """Why a fork of this wouldn't be the child that was asked for. Apart from its hash seed."""
        if launch.interpreter != self._like.interpreter:
            return "its interpreter or flags differ from the template's"
        if launch.path != self._like.path:
            return "its sys.path differs from the template's"
        changed = variables.changed(self._start_up_env, launch.start_up_env)
        if names := variables.too_late(changed, self._read):
            return f"its {', '.join(names[:3])}, read at import, differs from the template's"
        if launch.inheritance != self._inheritance:
            return "its user, limits, umask or ignored signals differ from the template's"
        if len(launch.descriptors) >= MOST_DESCRIPTORS or self._held & set(launch.descriptors):
            return "its descriptors can't be passed to the template"
        return None

    def fork(self, launch: Launch) -> tuple[Forked, int]:
        """Return a new child, and the pipe from which its exit status can be read."""
        changed = {name: launch.env.get(name) for name in variables.changed(self._env, launch.env)}
        request = Fork(
            launch.command,
            launch.descriptors,
            changed,
            os.getcwd(),
            os.getpid(),
            os.getpgrp(),
            _signal.pthread_sigmask(signal.SIG_BLOCK, ()),
            os.sched_getaffinity(0),
        )
        reader, writer = os.pipe()
        try:
            with contextlib.closing(self._connect()) as link:
                link.send(request, [*launch.descriptors, writer])
                return link.receive(_LONGEST_FORK_SECONDS)[0], reader
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{self._folder}/{self._name}")  # which ends one that isn't known by id yet
        if self.is_running:
            with contextlib.suppress(OSError):
                os.killpg(self._group, signal.SIGKILL)
                os.waitpid(self.pid, 0)  # as pid 1, pytest has become its parent after all
