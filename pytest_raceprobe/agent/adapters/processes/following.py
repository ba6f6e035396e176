"""Brings each process that the test starts into its trial."""

from __future__ import annotations

import os as shared_os
import sys
from _thread import get_ident
from os import fsdecode

from pytest_raceprobe.agent.adapters import workers
from pytest_raceprobe.agent.adapters.processes import endings
from pytest_raceprobe.agent.adapters.processes.commands import (
    ENV_AT,
    command_words,
    program_name,
    runs_python,
)
from pytest_raceprobe.agent.session import environ, postmortem, state
from pytest_raceprobe.agent.session.shared_state import SPAWNED
from pytest_raceprobe.model.address import CHILD, HIDDEN, RANK
from pytest_raceprobe.model.records import SentForkSemaphore
from pytest_raceprobe.system.attributes import class_module, class_name, own_attributes, stored
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.host import Host

# On a Process or Popen that we start ourselves: its name and role, as for Participant.address.
IDENTITY = "_raceprobe_identity"
_TICKET = "_raceprobe_ticket"
_FORK_EXEC_ENV_AT = 5


def install(host: Host) -> None:
    host.wrap("multiprocessing.process", "BaseProcess.start", _around_process_start)
    host.wrap("multiprocessing.process", "BaseProcess._bootstrap", _around_process)
    host.wrap("multiprocessing.synchronize", "SemLock.__getstate__", _around_semaphore_pickling)
    host.wrap("subprocess", "Popen._execute_child", _around_popen)
    for name in ("system", "posix_spawn", "posix_spawnp", "execve"):
        host.wrap("os", name, _around_other_spawn, optional=name.startswith("posix_"))
    host.wrap("os", "execv", _around_execv)
    host.wrap("_posixsubprocess", "fork_exec", _around_fork_exec)
    endings.install(host)


def is_followed(child: object) -> bool:
    """Whether a Process or Popen that this thread starts is a trial's, or our own."""
    return IDENTITY in own_attributes(child) or state.probe_of_this_thread() is not None


def is_started_by_the_test(process: object) -> bool:
    """Whether a Process that this thread starts is no rank of ours, nor a wider fixture's."""
    is_trials = state.probe is not None and get_ident() in state.probe.actors
    return is_trials and IDENTITY not in own_attributes(process)


def _around_process_start(start: Callable[[Any], None], process: Any) -> None:
    __tracebackhide__ = True
    probe = state.probe_of_this_thread()
    if probe is None:
        start(process)
        return
    identity = stored(process, IDENTITY)
    rank = workers.rank_of_process(process)
    name, role = identity or (probe.name_child(workers.target_name(process)[0], rank), CHILD)
    address = probe.address(name, role)
    probe.forking[get_ident()] = (name, role == RANK)
    probe.shared.counters[SPAWNED] = 1
    process.__dict__[_TICKET] = probe.ticket(address)
    try:
        start(process)
    finally:
        process.__dict__.pop(_TICKET, None)
        probe.forking.pop(get_ident(), None)
    if identity is None:
        probe.adopt(process, process.pid, name, is_python=True)


def _around_process(bootstrap: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
    process.__dict__.pop(_TICKET, None)
    probe = state.probe
    if probe is not None and stored(process, IDENTITY) is None:
        run = process.run

        def run_and_record() -> None:
            try:
                probe.work(run, (), {})
            except BaseException as error:
                postmortem.record_error(error, "process")
                raise

        process.run = run_and_record
    return bootstrap(process, *args, **kwargs)


def _around_semaphore_pickling(getstate: Callable[[Any], Any], lock: Any) -> Any:
    __tracebackhide__ = True
    probe = state.probe
    popen = sys.modules["multiprocessing.context"].get_spawning_popen()
    # The fork context unlinks its semaphores at once, so no other kind of child can open them.
    if probe is not None and popen is not None and lock._semlock.name is None:
        with probe.unobserved():
            probe.log.write(SentForkSemaphore(_outermost_owner(lock), popen.method))
    return getstate(lock)


def _outermost_owner(part: object) -> str:
    """Name the Barrier, Value or Queue that a semaphore belongs to."""
    import gc

    holders = gc.get_referrers(part)
    holders += [
        owner for holder in holders if type(holder) is dict for owner in gc.get_referrers(holder)
    ]
    for holder in holders:
        module = class_module(type(holder))
        if module.endswith(("multiprocessing.synchronize", ".queues", ".sharedctypes")):
            return _outermost_owner(holder)
    name = class_name(type(part))
    return {"Synchronized": "Value"}.get(name, name.removeprefix("Synchronized"))


def _around_popen(execute: Callable[..., None], popen: Any, *args: Any) -> None:
    __tracebackhide__ = True
    probe = state.probe_of_this_thread()
    if probe is None:
        execute(popen, *args)
        return
    command, words = command_words(args[0])
    is_python = runs_python(words)
    env = args[ENV_AT]
    identity = stored(popen, IDENTITY)
    name, role = identity or (
        probe.name_child(program_name(words)),
        CHILD if env is None else HIDDEN,
    )
    # A program given an exact environment may depend on that. Only Python can hide our part.
    if env is None or is_python or identity:
        env = environ.for_child(env, probe.address(name, role))
    probe.shared.counters[SPAWNED] = 1
    probe.forking[get_ident()] = (name, False)
    try:
        execute(popen, command, *args[1:ENV_AT], env, *args[ENV_AT + 1 :])
    finally:
        probe.forking.pop(get_ident(), None)
    probe.adopt(popen, popen.pid, name, is_python=is_python)


def _variables_for(command: Any, env: Any) -> dict[str, str] | None:
    """Return the environment in which a Python command joins the trial, if `env` won't do."""
    probe = state.probe_of_this_thread()
    if probe is None or not isinstance(command, str | bytes | list | tuple):
        return None
    words = command_words(command)[1]
    is_marked = environ.VARIABLE in map(fsdecode, shared_os.environ if env is None else env)
    # multiprocessing's children join as they unpickle their Process, and its servers never do.
    if is_marked or not runs_python(words) or "from multiprocessing." in " ".join(words):
        return None
    return environ.for_child(env, probe.address(f"{probe.process}/python", HIDDEN))


def _around_other_spawn(spawn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wrap os.system(command), and those that take a path, a command and an environment."""
    __tracebackhide__ = True
    if state.probe is not None:
        state.probe.shared.counters[SPAWNED] = 1
    if len(args) == 3 and (env := _variables_for(*args[1:])):
        args = (*args[:2], env)
    elif len(args) == 1 and type(args[0]) is str and (env := _variables_for(args[0], None)):
        quoted = {name: env[name].replace("'", "'\\''") for name in environ.NAMES}
        args = ("".join(f"{name}='{text}' " for name, text in quoted.items()) + args[0],)
    return spawn(*args, **kwargs)


def _around_execv(execv: Callable[..., Any], *args: Any) -> Any:
    __tracebackhide__ = True
    if len(args) == 2 and (env := _variables_for(args[1], None)):
        return os.execve(args[0], args[1], env)
    return execv(*args)


def _around_fork_exec(fork_exec: Callable[..., int], *args: Any) -> int:
    """loky calls this itself. Its environment is None, or a list of NAME=VALUE."""
    __tracebackhide__ = True
    given = args[_FORK_EXEC_ENV_AT]
    pairs = None if given is None else dict(fsdecode(one).partition("=")[::2] for one in given)
    if (env := _variables_for(args[0], pairs)) is None:
        return fork_exec(*args)
    entries = [os.fsencode(f"{name}={value}") for name, value in env.items()]
    return fork_exec(*args[:_FORK_EXEC_ENV_AT], entries, *args[_FORK_EXEC_ENV_AT + 1 :])
