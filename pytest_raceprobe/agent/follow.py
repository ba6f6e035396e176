"""Follows the test into the threads and processes that it starts."""

from __future__ import annotations

import _thread
import os
import sys
from _thread import get_ident
from os import fsdecode

from pytest_raceprobe.agent import environ, naming, postmortem, state, unpatched
from pytest_raceprobe.agent.actors import function_name, target_name
from pytest_raceprobe.agent.attributes import class_module, class_name, own_attributes, stored
from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.agent.participant import call_as_test
from pytest_raceprobe.agent.shared_state import SPAWNED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.participant import Participant
    from pytest_raceprobe.agent.patches import Patches

# On a Process or Popen that we start ourselves: its name and role, as for Participant.address.
IDENTITY = "_raceprobe_identity"
_TICKET = "_raceprobe_ticket"
ENV_AT = 6  # among the arguments of Popen._execute_child
_FORK_EXEC_ENV_AT = 5


class Ticket:
    """Rides in a pickled Process, and calls `join` as the child unpickles it."""

    def __init__(self, join: Callable[[str], None], address: str) -> None:
        self.join, self.address = join, address

    def __reduce__(self) -> tuple[Any, ...]:
        return self.join, (self.address,)


def install(patches: Patches) -> None:
    def threads(threading: Any) -> None:
        patches.wrap(threading.Thread, "start", _around_thread_start)
        patches.wrap(threading.Thread, "_bootstrap_inner", _around_thread)

    def processes(process: Any) -> None:
        patches.wrap(process.BaseProcess, "start", _around_process_start)
        patches.wrap(process.BaseProcess, "_bootstrap", _around_process)

    patches.when_imported("threading", threads)
    patches.when_imported("multiprocessing.process", processes)
    patches.when_imported(
        "multiprocessing.synchronize",
        lambda module: patches.wrap(module.SemLock, "__getstate__", _around_semaphore_pickling),
    )
    patches.when_imported(
        "subprocess", lambda module: patches.wrap(module.Popen, "_execute_child", _around_popen)
    )
    patches.wrap(_thread, "start_new_thread", _around_raw_thread)
    for name in ("system", "posix_spawn", "posix_spawnp"):
        patches.wrap(os, name, _around_other_spawn)
    patches.wrap(os, "execv", _around_execv)
    patches.wrap(os, "execve", _around_other_spawn)
    patches.when_imported(
        "_posixsubprocess", lambda module: patches.wrap(module, "fork_exec", _around_fork_exec)
    )


def _probe_of_this_thread() -> Participant | None:
    probe = state.probe
    if probe is not None and get_ident() in probe.actors and probe.is_current():
        return probe
    return None


def is_followed(child: object) -> bool:
    """Whether a Process or Popen that this thread starts is a trial's, or our own."""
    return IDENTITY in own_attributes(child) or _probe_of_this_thread() is not None


def _around_thread_start(start: Callable[[Any], None], thread: Any) -> None:
    __tracebackhide__ = True
    probe = _probe_of_this_thread()
    if probe is not None:
        target, is_pool = target_name(thread)
        name = f"{probe.process}/{target}"
        actor = (probe.namer.shared if is_pool else probe.namer.numbered)(name)
        probe.starting[id(thread)] = probe.as_rank(actor, naming.rank_of_thread(thread))
    start(thread)


def _around_thread(bootstrap: Callable[[Any], None], thread: Any) -> None:
    probe = state.probe
    if probe is None:
        bootstrap(thread)
    else:
        actor = probe.starting.pop(id(thread), None)
        probe.run_thread(actor, lambda: bootstrap(thread), id(thread))


def _around_raw_thread(start: Callable[..., int], *args: Any) -> int:
    probe = _probe_of_this_thread()
    if probe is None or len(args) < 2 or not callable(args[0]):
        return start(*args)
    function = args[0]
    actor = probe.namer.numbered(f"{probe.process}/{function_name(function)}")

    def run(*args: Any, **kwargs: Any) -> None:
        def traced() -> None:
            probe.enter_thread()
            call_as_test(function, args, kwargs)

        try:
            probe.run_thread(actor, traced)
        except SystemExit:
            raise
        except BaseException as error:
            _report_unraisable(error, function)

    return start(run, *args[1:])


def _report_unraisable(error: BaseException, function: object) -> None:
    """As CPython does for a raw thread, where it would name our wrapper."""
    details: Any = next(
        kind for kind in tuple.__subclasses__() if kind.__name__ == "UnraisableHookArgs"
    )
    words = "Exception ignored in thread started by"
    origin = (f"{words} {function!r}", None) if sys.version_info >= (3, 13) else (words, function)
    sys.unraisablehook(details((type(error), error, error.__traceback__, *origin)))


def _around_process_start(start: Callable[[Any], None], process: Any) -> None:
    __tracebackhide__ = True
    probe = _probe_of_this_thread()
    if probe is None:
        start(process)
        return
    identity = stored(process, IDENTITY)
    rank = naming.rank_of_process(process)
    name, role = identity or (probe.name_child(target_name(process)[0], rank), "child")
    address = probe.address(name, role)
    probe.forking[get_ident()] = (name, role == "rank")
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
            probe.log.write(("context", _outermost_owner(lock), popen.method))
    return getstate(lock)


def _outermost_owner(part: object) -> str:
    """The Barrier, Value or Queue that a semaphore belongs to."""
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


def command_words(command: Any) -> tuple[Any, list[str]]:
    """Popen's command in a form that can be read again, and its words. It may be an iterator."""
    try:
        return command, fsdecode(command).split()
    except TypeError:
        command = list(command)
    return command, [
        fsdecode(word) if isinstance(word, str | bytes | os.PathLike) else "" for word in command
    ]


def _around_popen(execute: Callable[..., None], popen: Any, *args: Any) -> None:
    __tracebackhide__ = True
    probe = _probe_of_this_thread()
    if probe is None:
        execute(popen, *args)
        return
    command, words = command_words(args[0])
    is_python = environ.runs_python(words)
    env = args[ENV_AT]
    identity = stored(popen, IDENTITY)
    name, role = identity or (
        probe.name_child(environ.program_name(words)),
        "child" if env is None else "hidden",
    )
    # A program given an exact environment may depend on that. Only Python can hide our part.
    if env is None or is_python or identity:
        env = environ.for_child(env, probe.address(name, role))
    probe.shared.counters[SPAWNED] = 1
    probe.forking[get_ident()] = (name, False)
    try:
        if is_python:
            env |= hash_seed.for_child(probe, words, env)
        execute(popen, command, *args[1:ENV_AT], env, *args[ENV_AT + 1 :])
    finally:
        probe.forking.pop(get_ident(), None)
    probe.adopt(popen, popen.pid, name, is_python=is_python)


def _variables_for(command: Any, env: Any) -> dict[str, str] | None:
    """Return the environment in which a Python command joins the trial, if `env` won't do."""
    probe = _probe_of_this_thread()
    if probe is None or not isinstance(command, str | bytes | list | tuple):
        return None
    words = command_words(command)[1]
    is_marked = environ.VARIABLE in map(fsdecode, os.environ if env is None else env)
    # multiprocessing's children join as they unpickle their Process, and its servers never do.
    if is_marked or not environ.runs_python(words) or "from multiprocessing." in " ".join(words):
        return None
    return environ.for_child(env, probe.address(f"{probe.process}/python", "hidden"))


def _around_other_spawn(spawn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For os.system(command), and those that take a path, a command and an environment."""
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
        return unpatched.os.execve(args[0], args[1], env)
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
