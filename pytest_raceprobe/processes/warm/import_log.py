"""Notes what a cold child imports. The child runs this text first, with PATH and no package.

A line is a module that it imported on its way to its target, or `late NAME` for a part of torch
that it imported afterwards, or `set NAME` for a variable that it had changed by then.
"""

import os
import sys
from posix import close, getpid, write
from posix import open as open_fd


class _ImportListener:
    """A finder that finds nothing."""

    def __init__(self, path: str) -> None:
        self._path, self._pid, self._environment = path, getpid(), dict(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None) is None:
            self._note([name])
        elif name.partition(".")[0] == "torch":
            before, self._environment = self._environment, dict(os.environ)
            changed = before.items() ^ self._environment.items()
            self._note([*(f"set {variable}" for variable, _ in changed), f"late {name}"])

    def _note(self, lines: list[str]) -> None:
        if getpid() != self._pid:
            return
        try:
            # Opened each time, since the child may close every descriptor.
            fd = open_fd(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                write(fd, "".join(f"{line}\n" for line in lines).encode(errors="replace"))
            finally:
                close(fd)
        except OSError:
            return


if "PATH" in globals():
    sys.meta_path.insert(0, _ImportListener(globals()["PATH"]))
