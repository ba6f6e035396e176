"""Gives each new interpreter a hash seed that is known: the schedule's, or else a random one."""

from __future__ import annotations

import os as shared_os
from _thread import get_ident

from pytest_raceprobe.agent.adapters.processes.commands import ENV_AT, command_words, runs_python
from pytest_raceprobe.agent.conditions.condition import Condition
from pytest_raceprobe.agent.session import environ, state
from pytest_raceprobe.model.records import HashSeedGiven, Note
from pytest_raceprobe.system.unpatched import os, thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

    from pytest_raceprobe.agent.session.participant import Participant

VARIABLE = "PYTHONHASHSEED"
# Tells boot/sitecustomize.py that the seed is ours, and is to be taken out of the environment.
OURS = "RACEPROBE_HASH_SEED"
SEEDS = 2**32  # and 0 turns the randomising off
USERS_NOTE = (
    f"{VARIABLE} is set, so every interpreter walks a set in one order. That may hide a bug: "
    "unset it to try others"
)
_drawn: dict[tuple[int, str], int] = {}  # for the child that is being started, by epoch and name
_lock = thread.allocate_lock()


def is_users(env: Mapping[str, str]) -> bool:
    return env.get(VARIABLE, "") not in ("", "random")


def draw() -> int:
    return 1 + int.from_bytes(os.urandom(8), "big") % (SEEDS - 1)


def pinned(probe: Participant) -> int | None:
    """What the schedule says of the child that this thread is starting."""
    seeds: dict[str, int] = probe.conditions.get(HashSeed.kind) or {}
    return seeds.get(probe.forking.get(get_ident(), ("",))[0])


def choose(probe: Participant) -> int:
    """The seed that the child which this thread is starting will have, if it starts cold."""
    key = (probe.epoch, probe.forking.get(get_ident(), ("",))[0])
    return pinned(probe) or _drawn.setdefault(key, draw())


def record(probe: Participant, seed: int) -> None:
    if (child := probe.forking.get(get_ident())) is not None:
        _drawn.pop((probe.epoch, child[0]), None)
        probe.log.write(HashSeedGiven(child[0], seed))


def for_child(probe: Participant, words: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """The variables to add for a Python command, which must be one that will hide them again."""
    if is_users(shared_os.environ):
        probe.log.write(Note(USERS_NOTE))
    if env.get(VARIABLE) or environ.VARIABLE not in env or _skips_our_start_up(words):
        return {}
    record(probe, seed := choose(probe))
    return {VARIABLE: str(seed), OURS: "1"}


def _skips_our_start_up(words: Sequence[str]) -> bool:
    for before, word in zip(words, words[1:], strict=False):  # noqa: RUF007
        if before in ("-W", "-X") or word[:2] in ("-W", "-X", "--"):
            continue
        if not word.startswith("-") or word[:2] in ("-c", "-m"):
            break
        if not set("EIS").isdisjoint(word):
            return True
    return False


def _around_popen(execute: Callable[..., None], popen: Any, *args: Any) -> None:
    """Add the seed to a command that the `processes` adapter has just given its address."""
    __tracebackhide__ = True
    probe, env = state.probe, args[ENV_AT]
    if probe is not None and env is not None and get_ident() in probe.forking:
        words = command_words(args[0])[1]
        env = env | for_child(probe, words, env) if runs_python(words) else env
    execute(popen, *args[:ENV_AT], env, *args[ENV_AT + 1 :])


def _around_fork_exec(fork_exec: Callable[..., int], command: Any, *args: Any) -> int:
    """Below warm starts, which come to this only for a child that they start cold."""
    __tracebackhide__ = True
    probe = state.probe
    is_spawn = type(command) is list and command[-1:] == ["--multiprocessing-fork"]
    if probe is None or not is_spawn or get_ident() not in probe.forking:
        return fork_exec(command, *args)
    ours = for_child(probe, list(map(os.fsdecode, command)), shared_os.environ)
    # The child takes libc's environment. Two threads may each be starting one.
    with _lock:
        try:
            for name, value in ours.items():
                os.putenv(name, value)
            return fork_exec(command, *args)
        finally:
            for name in ours:
                os.unsetenv(name)


class HashSeed(Condition):
    """Its value has the seeds by the names of their processes. Forks have their parent's."""

    kind = "hash_seed"

    def begin(self, *, is_fork: bool) -> None:
        global _lock
        if is_fork:
            _lock = thread.allocate_lock()  # another thread may have held it

    def attach(self) -> None:
        patches = self.probe.patches
        patches.when_imported(
            "subprocess", lambda module: patches.wrap(module.Popen, "_execute_child", _around_popen)
        )
        patches.when_imported(
            "_posixsubprocess", lambda module: patches.wrap(module, "fork_exec", _around_fork_exec)
        )
