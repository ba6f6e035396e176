"""Says what the locks, events, queues and futures of threads mean for a trace."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_raceprobe.agent.accesses.calls import Call
from pytest_raceprobe.agent.accesses.resources import Use
from pytest_raceprobe.agent.adapters.signalling import EVENT, QUEUE, Does, effects
from pytest_raceprobe.agent.adapters.threads import older
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.trace import Access, Verb
from pytest_raceprobe.system.attributes import stored

_FUTURES, _POOLS = "concurrent.futures._base", "concurrent.futures.thread"
_CLASSES = {
    ("threading", "Event"): EVENT,
    ("threading", "Condition"): {
        "notify": Does.WRITE | Does.SEND,
        "wait": Does.WRITE | Does.RECEIVE,
    },
    ("threading", "Barrier"): {"wait": Does.SEND | Does.RECEIVE},
    ("threading", "Semaphore"): {"release": QUEUE["put"], "acquire": QUEUE["get"]},
    ("queue", "Queue"): {**QUEUE, "task_done": QUEUE["put"], "join": Does.RECEIVE},
    (_FUTURES, "Future"): {
        **dict.fromkeys(("set_result", "set_exception"), Does.WRITE | Does.SEND),
        **dict.fromkeys(("result", "exception"), Does.RECEIVE),
        **dict.fromkeys(("add_done_callback", "cancelled", "done", "running"), Does.READ),
        "cancel": Does.WRITE,
        "set_running_or_notify_cancel": Does.WRITE | Does.WEAKLY,
    },
}
_PRIMITIVES = [
    (module, f"{cls}.{method}", effects(does))
    for (module, cls), methods in _CLASSES.items()
    for method, does in methods.items()
]
_LOCK_VERBS = {
    "__enter__": Verb.ENTERS,
    "acquire": Verb.ACQUIRES,
    "release": Verb.RELEASES,
    "_acquire_restore": Verb.RETAKES,
}


def install(host: Host) -> None:
    for primitive in _PRIMITIVES:
        host.primitive(*primitive)
    host.primitive("threading", "Thread.start", _start)
    host.primitive("threading", "Thread.join", lambda call: call.joins(call.argument("self")))
    host.primitive(_POOLS, "_WorkItem.__init__", _start)
    host.primitive(_POOLS, "_WorkItem.run", lambda call: call.takes_up(call.argument("self")))
    for name in ("lock", "RLock", "_RLock", "SemLock", "BaseFileLock"):
        host.objects("", name, _lock)
    host.objects("", "Condition", lambda use: _lock(use, stored(use.thing, "_lock")))
    host.objects("queue", "SimpleQueue", _simple_queue)
    host.plumbing("threading", "queue", _POOLS)
    for path in ("Thread.run", "Timer.run", "Condition.wait"):
        host.waypoint("threading", path)
    # Since Python 3.14 the job is called by the second.
    for path in ("_WorkItem.run", "WorkerContext.run"):
        host.waypoint(_POOLS, path)
    older.install(host)


def _start(call: Call) -> None:
    call.starts(call.argument("self"))


def _lock(use: Use, inner: object = None) -> Iterator[Access]:
    if use.method in _LOCK_VERBS:
        lock = use.identity if inner is None else use.identity_of(inner)
        yield Access(lock, "lock", use.label, _LOCK_VERBS[use.method])


def _simple_queue(use: Use) -> Iterator[Access]:
    if use.method.startswith(("put", "get")):
        yield Access(use.identity, "write", use.label, Verb.USES, is_weak=True)
        yield Access(use.identity, "send" if use.method.startswith("put") else "receive")
