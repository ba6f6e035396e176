"""What the standard library's and torch's ways to share and to wait mean for a trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from pytest_raceprobe.agent import attributes
from pytest_raceprobe.agent.resources import path_accesses
from pytest_raceprobe.agent.torch_hooks import C10D
from pytest_raceprobe.agent.unpatched import os
from pytest_raceprobe.model.trace import Access


class Primitive(NamedTuple):
    """A function that is known by what it does, and isn't traced line by line."""

    acts: str  # words among those below
    subject: str = "self"  # the argument that it acts on


# "read" and "write" are accesses to the subject, which seldom race if "weak". "send" and "receive"
# order what comes before and after. "start" and "join" do so for good, and "job" begins a strand.
# "alive" looks whether a join has worked. "far" marks an object that processes share,
# and "pipe" a look at the pipe behind it.
_EVENT = {"set": "write send", "clear": "write", "is_set": "read", "wait": "read weak receive"}
_CONDITION = {"notify": "write send", "wait": "write receive"}
_QUEUE = {
    "put": "write weak send",
    "get": "write weak receive",
    "task_done": "write weak send",
    "join": "receive",
    **dict.fromkeys(("empty", "full", "qsize"), "read"),
}
_WORKER = {"start": "start", "join": "join", "is_alive": "alive", "exitcode": "alive"}
_CLASSES = {
    "threading": {
        "Event": _EVENT,
        "Condition": _CONDITION,
        "Barrier": {"wait": "send receive"},
        "Semaphore": {"release": "write weak send", "acquire": "write weak receive"},
        "Thread": _WORKER,
    },
    "queue": {"Queue": _QUEUE},
    "concurrent.futures._base": {
        "Future": {
            **dict.fromkeys(("set_result", "set_exception"), "write send"),
            **dict.fromkeys(("result", "exception"), "receive"),
            **dict.fromkeys(("cancelled", "done", "running"), "read"),
            "cancel": "write",
            "set_running_or_notify_cancel": "write weak",
        }
    },
    "concurrent.futures.thread": {"_WorkItem": {"__init__": "start", "run": "job"}},
    "multiprocessing.process": {"BaseProcess": _WORKER},
    "subprocess": {"Popen": {"__init__": "start", "wait": "join", "poll": "alive"}},
    "multiprocessing.synchronize": {
        "Event": {name: f"{acts} far" for name, acts in _EVENT.items()},
    },
    "multiprocessing.queues": {
        "Queue": {name: f"{acts} far" for name, acts in _QUEUE.items()} | {"empty": "read far pipe"}
    },
    "multiprocessing.connection": {
        "_ConnectionBase": dict.fromkeys(("send", "send_bytes", "recv"), "write weak far")
    },
}
_COLLECTIVES = (
    "all_gather all_gather_into_tensor all_gather_single all_reduce all_to_all all_to_all_single "
    "barrier broadcast gather reduce reduce_scatter reduce_scatter_tensor scatter "
    "init_process_group new_group"
)
_LOOKS = ("exists", "isfile", "isdir", "getsize", "getmtime", "lexists", "islink")
PRIMITIVES: dict[tuple[str, str], Primitive] = {
    **{
        (module, f"{cls}.{method}"): Primitive(acts)
        for module, classes in _CLASSES.items()
        for cls, methods in classes.items()
        for method, acts in methods.items()
    },
    **{(C10D, name): Primitive("collective", "group") for name in _COLLECTIVES.split()},
    (C10D, "send"): Primitive("message send", "group"),
    (C10D, "recv"): Primitive("message receive", "group"),
    (C10D, "isend"): Primitive("message send lends", "group"),
    (C10D, "irecv"): Primitive("message lends", "group"),
    **{
        (module, name): Primitive("look", "")
        for module in ("genericpath", "posixpath")
        for name in _LOOKS
    },
    **{
        (module, f"Path.{name}"): Primitive("look")
        for module in ("pathlib", "pathlib._local")
        for name in ("stat", "exists", "is_file", "is_dir")
    },
    ("torch.serialization", "save"): Primitive("save", "f"),  # opens its file in C++
    ("signal", "signal"): Primitive("handle", ""),
}
# These only pass on what their callers ask, so an access in them counts as the caller's.
PLUMBING = frozenset(
    [
        "abc",
        "ast",
        "codecs",
        "contextlib",
        "copyreg",
        "dataclasses",
        "dis",
        "encodings",
        "enum",
        "fnmatch",
        "genericpath",
        "inspect",
        "opcode",
        "pathlib",
        "posixpath",
        "queue",
        "re",
        "selectors",
        "signal",
        "stat",
        "threading",
        "tokenize",
        "types",
        "typing",
        "warnings",
        "_collections_abc",
        "_weakrefset",
        "concurrent.futures.thread",
        "torch.distributed.c10d_logger",
        "torch.distributed.rpc.internal",
    ]
)

PIPE = "pipe"
_WRITING = os.O_WRONLY | os.O_RDWR


def across_processes(thing: Any) -> Hashable:
    """What a multiprocessing queue or event is known by in every process. Pipes are all one."""
    parts = attributes.own_attributes(thing)
    semaphore = attributes.own_attributes(parts.get("_rlock") or parts.get("_flag")).get("_semlock")
    return ("semaphore", semaphore.name or semaphore.handle) if semaphore else PIPE


def signals_of(pid: int, verb: str) -> list[Access]:
    return [Access(("signals", pid), "write", "a signal", verb, False, True)]


def _opened(path: Any, mode: Any, flags: int) -> list[Access]:
    return path_accesses(path, "write" if flags & _WRITING else "read")


def _locked(fd: int, *_: Any) -> list[Access]:
    try:
        return path_accesses(os.readlink(f"/proc/self/fd/{fd}"), "write", "locks")
    except OSError:
        return []


def _port(verb: str) -> Callable[[Any, Any], list[Access]]:
    def accesses(socket: Any, address: Any) -> list[Access]:
        if type(address) is not tuple or len(address) < 2 or not address[1]:
            return []
        label = f"port {address[1]}"
        return [Access(label, "write" if verb == "binds" else "read", label, verb, False, True)]

    return accesses


# CPython's audit events, which give the arguments of these calls in any library.
AUDITED: dict[str, Callable[..., list[Access]]] = {
    "open": _opened,
    "os.rename": lambda old, new, *_: [
        *path_accesses(old, "write", "renames"),
        *path_accesses(new, "write", "replaces"),
    ],
    "os.symlink": lambda _, new, *rest: path_accesses(new, "write", "creates"),
    "os.link": lambda _, new, *rest: path_accesses(new, "write", "creates"),
    "os.mkdir": lambda path, *_: path_accesses(path, "write", "creates"),
    "os.remove": lambda path, *_: path_accesses(path, "write", "removes"),
    "os.rmdir": lambda path, *_: path_accesses(path, "write", "removes"),
    "shutil.rmtree": lambda path, *_: path_accesses(path, "write", "removes"),
    "os.listdir": lambda path: path_accesses(path, "read", "lists"),
    "os.scandir": lambda path: path_accesses(path, "read", "lists"),
    "fcntl.flock": _locked,
    "fcntl.lockf": _locked,
    "os.kill": lambda pid, number: signals_of(pid, "sends") if number else [],
    "socket.bind": _port("binds"),
    "socket.connect": _port("connects to"),
}
