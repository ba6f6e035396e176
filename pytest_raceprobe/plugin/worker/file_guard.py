"""Keeps a second pytest process from changing the files that were there before it.

Plugins, conftest files and imports open their outputs and prepare their folders as pytest starts.
In a process that runs beside the user's session, they would do it again, to the live files. No list
of options can name all those files, so this wraps the functions by which Python changes any file:

- A file that exists is written as a private copy, and isn't removed, moved or shortened.
- A path that doesn't exist is made for real, and listed, to be removed once the process has ended.

Tests and fixtures run with the guard down.
"""

import builtins
import contextlib
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from pytest_raceprobe.plugin.worker import mailbox
from pytest_raceprobe.system.attributes import own_attributes
from pytest_raceprobe.system.patches import Patches
from pytest_raceprobe.system.unpatched import os as real_os
from pytest_raceprobe.system.unpatched import thread

_MADE = "made-paths"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_guards: dict[str, "FileGuard"] = {}


def of(folder: str) -> "FileGuard":
    """Return the guard that keeps its copies in this folder."""
    return _guards.setdefault(folder, FileGuard(folder))


def remove_what_was_made(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        for path in filter(None, mailbox.read(f"{folder}/{_MADE}").split(b"\0")):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(os.fsdecode(path), ignore_errors=True)
            else:
                with contextlib.suppress(OSError):
                    os.unlink(path)


class _Wrapper:
    """Stands for one of Python's functions. An object may keep it after the guard is down."""

    def __init__(self, around: Callable[..., Any], is_guarded: Callable[[], bool]) -> None:
        self._around, self._is_guarded = around, is_guarded
        self.__name__ = around.__name__

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_guarded():
            return self._around(original, *args, **kwargs)
        return original(*args, **kwargs)


class FileGuard:
    """Guards against one thread of one process: the one that has put it up."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._own = [folder]  # these paths, and all below them, may be changed
        self._copies: dict[str, str] = {}
        self._patches = Patches()
        self._guarded: tuple[int, int] | None = None
        self._older_modules: set[str] = set()

    def put_up(self) -> None:
        if self._guarded is not None:
            return
        self._guarded, self._older_modules = _this_thread(), set(sys.modules)
        self._wrap(builtins, ("open",), self._open)
        self._wrap(io, ("open",), self._open)
        self._wrap(os, ("open",), self._open_descriptor)
        self._wrap(os, ("remove", "unlink", "rmdir", "truncate", "chmod"), self._change)
        self._wrap(os, ("mkdir", "mkfifo"), self._make)
        self._wrap(os, ("symlink", "link"), self._link)
        self._wrap(os, ("rename", "replace"), self._move)

    def take_down(self) -> None:
        if self._guarded is None:
            return
        self._guarded = None
        self._patches.undo()
        # After `from os import remove`, a module must have the real one, for pyfakefs to know it.
        for name in sys.modules.keys() - self._older_modules:
            names = own_attributes(sys.modules.get(name))
            for key, value in list(names.items()):
                if type(value) is MethodType and type(value.__func__) is _Wrapper:
                    names[key] = value.__self__

    @contextlib.contextmanager
    def up(self) -> Iterator[None]:
        self.put_up()
        try:
            yield
        finally:
            self.take_down()

    def _wrap(self, module: object, names: tuple[str, ...], around: Callable[..., Any]) -> None:
        wrapper = _Wrapper(around, lambda: self._guarded == _this_thread())
        for name in names:
            # A class that keeps a function binds it, but not a built-in or a method.
            self._patches.set(module, name, MethodType(wrapper, getattr(module, name)))

    def _foreign(
        self, given: Any, dir_fd: int | None = None, *, follow: bool = False
    ) -> str | None:
        """Return the full path, unless it's one that this process may change."""
        if isinstance(given, int):
            return None  # a descriptor, which was guarded as it was opened
        path = os.fsdecode(given)
        if dir_fd is not None:
            path = real_os.path.join(f"/proc/self/fd/{dir_fd}", path)
        parent, name = real_os.path.split(path.rstrip("/") or "/")
        path = real_os.path.join(real_os.path.realpath(parent), name)
        path = real_os.path.realpath(path) if follow else path
        is_own = "__pycache__" in path or any(f"{path}/".startswith(f"{one}/") for one in self._own)
        return None if is_own else path

    def _claim(self, path: str) -> bool:
        """Take a path for this process's own, if there's nothing there yet."""
        if real_os.path.lexists(path):
            return False
        self._own.append(path)
        mailbox.add(f"{self._folder}/{_MADE}", os.fsencode(path) + b"\0")
        return True

    def _place(self, given: Any, dir_fd: int | None, *, writes: bool, keeps: bool) -> Any:
        """Return what to open. With `keeps`, the file's content is needed."""
        path = self._foreign(given, dir_fd, follow=True) if writes or self._copies else None
        if path is None or not writes:
            return self._copies.get(path or "", given)
        if self._claim(path) or not real_os.path.isfile(path):
            return given
        copy = self._copies.get(path)
        if copy is None:
            copy = self._copies[path] = f"{self._folder}/copy-{len(self._copies)}"
            if keeps:
                mailbox.post(copy, mailbox.read(path))
        return copy

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is None:  # or that decides what is opened, through os.open
            writes, keeps = not set(mode).isdisjoint("wax+"), set(mode).isdisjoint("wx")
            file = self._place(file, None, writes=writes, keeps=keeps)
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(
        self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        writes, keeps = bool(flags & _WRITING), not flags & (os.O_TRUNC | os.O_EXCL)
        place = self._place(path, kwargs.get("dir_fd"), writes=writes, keeps=keeps)
        is_copy = writes and place is not path
        return original(place, flags | os.O_CREAT if is_copy else flags, *args, **kwargs)

    def _change(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        foreign = self._foreign(path, kwargs.get("dir_fd"))
        if foreign is None or not real_os.path.lexists(foreign):
            original(path, *args, **kwargs)

    def _make(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        foreign = self._foreign(path, kwargs.get("dir_fd"))
        if foreign is None or self._claim(foreign):
            original(path, *args, **kwargs)

    def _link(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        foreign = self._foreign(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))
        if foreign is None or self._claim(foreign):
            original(src, dst, *args, **kwargs)

    def _move(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._foreign(src, kwargs.get("src_dir_fd"))
        if source is not None and real_os.path.isdir(source):
            return
        target = self._place(dst, kwargs.get("dst_dir_fd"), writes=True, keeps=False)
        if source is None and target is dst:
            original(src, dst, **kwargs)
        else:  # a copy, since the source must stay or the target is on another disk
            content = mailbox.read(self._copies.get(source or "", source or src))
            with io.FileIO(target, "w") as file:
                file.write(content)
            if source is None:
                real_os.unlink(src)


def _this_thread() -> tuple[int, int]:
    return real_os.getpid(), thread.get_ident()
