"""Says what the queues, pipes, shared memory and signals of processes mean for a trace."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from pytest_raceprobe.agent.accesses.calls import Call
from pytest_raceprobe.agent.accesses.resources import Use
from pytest_raceprobe.agent.adapters.signalling import EVENT, QUEUE, Does, effects
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.trace import Access, Mode, Verb, life_of
from pytest_raceprobe.system.attributes import own_attributes
from pytest_raceprobe.system.unpatched import os

_PIPE = "pipe"  # no name of one holds in every process, so they all count as one
_PLUMBING = ("context", "forkserver", "managers", "reduction", "spawn", "util")
_SHARED_MEMORY = ("_CData", "SynchronizedBase", "mmap", "SharedMemory", "BaseProxy")


def _shared_name(thing: Any) -> Hashable:
    """Return what a queue or an event is known by in every process."""
    parts = own_attributes(thing)
    semaphore = own_attributes(parts.get("_rlock") or parts.get("_flag")).get("_semlock")
    return ("semaphore", semaphore.name or semaphore.handle) if semaphore else _PIPE


_CLASSES = {
    ("multiprocessing.synchronize", "Event"): EVENT,
    ("multiprocessing.queues", "Queue"): QUEUE,
    ("multiprocessing.connection", "_ConnectionBase"): dict.fromkeys(
        ("send", "send_bytes", "recv"), Does.WRITE | Does.WEAKLY
    ),
}
_PRIMITIVES = [
    (module, f"{cls}.{method}", effects(does, _shared_name))
    for (module, cls), methods in _CLASSES.items()
    for method, does in methods.items()
]
_look_at_queue = effects(Does.READ, _shared_name)


def install(host: Host) -> None:
    for primitive in _PRIMITIVES:
        host.primitive(*primitive)
    host.primitive("multiprocessing.queues", "Queue.empty", _look_at_pipe)
    for module, cls, start, join, look in (
        ("multiprocessing.process", "BaseProcess", "start", "join", ("is_alive", "exitcode")),
        ("subprocess", "Popen", "__init__", "wait", ("poll",)),
    ):
        host.primitive(module, f"{cls}.{start}", lambda call: call.starts(call.args[0], _pid))
        host.primitive(module, f"{cls}.{join}", _wait_for_child)
        for name in look:
            host.primitive(module, f"{cls}.{name}", _look_at_child)
    for name in _SHARED_MEMORY:
        host.objects("", name, _shared_memory, whole=True)
    host.primitive("signal", "signal", lambda _: _signals_of(os.getpid(), Verb.SETS_HANDLER))
    host.audit("os.kill", _kill)
    host.plumbing("signal", *(f"multiprocessing.{name}" for name in _PLUMBING))
    host.searched_last("multiprocessing")
    host.waypoint("multiprocessing.process", "BaseProcess.run")


def _pid(worker: Any) -> int | None:
    pid = own_attributes(own_attributes(worker).get("_popen") or worker).get("pid")
    return pid if type(pid) is int else None


def _look_at_child(call: Call) -> Iterator[Access]:
    if (pid := _pid(call.args[0])) is not None:
        yield life_of(pid, "read", Verb.LOOKS_AT)


def _wait_for_child(call: Call) -> Iterator[Access]:
    """A wait can't come before the child's end, but it can before another thread's signal."""
    call.joins(call.args[0], _pid)
    if (pid := _pid(call.args[0])) is not None:
        yield Access(("reaping", pid), "read", "the child process", Verb.WAITS_FOR, False, True)


def _kill(pid: int, number: int) -> list[Access]:
    if not number:
        return [life_of(pid, "read", Verb.LOOKS_AT)]
    kill = life_of(pid, "write", Verb.KILLS)
    return [*_signals_of(pid, Verb.SIGNALS), kill, kill._replace(resource=("reaping", pid))]


def _look_at_pipe(call: Call) -> Iterator[Access]:
    """A queue is empty until its feeder thread has written to the pipe behind it."""
    for look in _look_at_queue(call):
        yield from (look, look._replace(resource=_PIPE))


def _signals_of(pid: int, verb: Verb) -> list[Access]:
    return [Access(("signals", pid), "write", "a signal", verb, is_external=True)]


def _shared_memory(use: Use) -> Iterator[Access]:
    """Only a manager's objects have a name that all processes know. The others count as one."""
    if use.attribute or not (use.is_only_named or use.method in ("__enter__", "get_lock")):
        name = own_attributes(use.thing).get("_id")
        resource = ("shared", name if type(name) is str else "", use.attribute or "[…]")
        mode: Mode = "write" if use.is_change or use.method == "set" else "read"
        label = f"{use.label}.{use.attribute}" if use.attribute else use.label
        yield Access(resource, mode, label, is_external=True)
