"""Says what opening, renaming, listing and looking for a path mean for a trace."""

from __future__ import annotations

from collections.abc import Callable
from fcntl import LOCK_UN
from typing import Any

from pytest_raceprobe.agent.accesses.calls import Call
from pytest_raceprobe.agent.accesses.resources import Use
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.trace import Access, Mode, Verb
from pytest_raceprobe.system.attributes import class_module
from pytest_raceprobe.system.unpatched import os

_WRITING = os.O_WRONLY | os.O_RDWR
_LOOKS = ("exists", "isfile", "isdir", "getsize", "getmtime", "lexists", "islink")
_OPEN_FILES = ("TextIOWrapper", "BufferedWriter", "BufferedRandom", "FileIO")
# CPython's audit events: for each, which of its arguments are paths, and what it does to them.
_AUDITED = {
    "os.rename": {0: Verb.RENAMES, 1: Verb.REPLACES},
    "os.symlink": {1: Verb.CREATES},
    "os.link": {1: Verb.CREATES},
    "os.mkdir": {0: Verb.CREATES},
    "os.remove": {0: Verb.REMOVES},
    "os.rmdir": {0: Verb.REMOVES},
    "shutil.rmtree": {0: Verb.REMOVES},
    "os.listdir": {0: Verb.LISTS},
    "os.scandir": {0: Verb.LISTS},
}


def install(host: Host) -> None:
    # These move between modules from one Python to the next.
    for module in ("genericpath", "posixpath"):
        for name in _LOOKS:
            host.primitive(module, name, _look, optional=True)
    for module in ("pathlib", "pathlib._local"):
        for name in ("stat", "exists", "is_file", "is_dir"):
            host.primitive(module, f"Path.{name}", _look, optional=True)
    for name in _OPEN_FILES:
        host.objects("io", name, _use_of_open_file)
    for event, verbs in _AUDITED.items():
        host.audit(event, _on_paths(verbs))
    host.audit("open", _opened)
    host.audit("fcntl.flock", _locked)
    host.audit("fcntl.lockf", _locked)
    host.plumbing("genericpath", "posixpath", "pathlib", "stat", "fnmatch")


def _opened(path: Any, _: Any, flags: int) -> list[Access]:
    if flags & _WRITING:
        return writing(path)
    return _of(path, "write", Verb.CREATES) if flags & os.O_CREAT else _of(path, "read")


def writing(path: Any) -> list[Access]:
    return _of(path, "write", Verb.WRITES_FILE)


def _of(given: Any, mode: Mode, verb: Verb = Verb.PLAIN) -> list[Access]:
    """A path also depends on its folder, and a change to it shows in that folder's listing."""
    if type(given) is not str and not class_module(type(given)).startswith("pathlib"):
        return []
    try:
        path = os.fspath(given)
        path = (path if path.startswith("/") else f"{os.getcwd()}/{path}").rstrip("/")
    except (OSError, TypeError, AttributeError):
        return []  # the working folder has gone, or the path is half made
    if path.startswith(("/proc/", "/sys/", "/dev/null")):
        return []
    folder, name = path.rpartition("/")[0], _name(path)
    if verb is Verb.LISTS:
        return [Access(("listing", path), "write", name, verb, False, True)]
    folder_name = _name(folder)
    found = [
        Access(("path", path), mode, name, verb, False, True),
        Access(("path", folder), "read", folder_name, Verb.USES, True, True),
    ]
    if mode == "write":
        found.append(Access(("listing", folder), "read", folder_name, Verb.CHANGES, False, True))
    return found


def _name(path: str) -> str:
    """Name a file from the test's `tmp_path` if it lies in that, and else by its last part."""
    *folders, name = path.split("/")
    # pytest names that folder after the test, with a number.
    own = [at for at, one in enumerate(folders) if one.startswith("test") and one[-1].isdigit()]
    return "/".join([*folders[own[-1] + 1 :], name]) if own else name


def _look(call: Call) -> list[Access]:
    return _of(call.args[0], "read", Verb.LOOKS_FOR)


def _on_paths(verbs: dict[int, Verb]) -> Callable[..., list[Access]]:
    return lambda *args: [one for at, verb in verbs.items() for one in _of(args[at], "write", verb)]


def _locked(fd: int, operation: int, *_: Any) -> list[Access]:
    verb = Verb.UNLOCKS if operation & LOCK_UN else Verb.LOCKS
    try:
        return _of(os.readlink(f"/proc/self/fd/{fd}"), "write", verb)
    except OSError:
        return []


def _use_of_open_file(use: Use) -> list[Access]:
    is_write = use.method.startswith(("write", "flush", "close", "truncate"))
    try:
        return writing(use.thing.name) if is_write else []
    except (AttributeError, ValueError):
        return []  # it wraps no file, or is detached
