"""What a template runs: it imports when asked, and forks when asked."""

import contextlib
import os
import sys
import time

from pytest_raceprobe.processes.warm import child
from pytest_raceprobe.processes.warm.link import Fork, Link, Load, Loaded
from pytest_raceprobe.processes.warm.preload import preload

_ADOPTION_SECONDS = 0.0005


def serve(fd: int) -> None:
    """Returns only in a child, which has then run its program."""
    link = Link(fd)
    while True:
        try:
            request, descriptors = link.receive()
        except ConnectionError:
            os._exit(0)
        if isinstance(request, Load):
            link.send(_load(request, fd))
        elif pid := _fork_orphan(request):
            for descriptor in descriptors:
                os.close(descriptor)
            link.send(pid)
        else:
            link.socket.close()
            return child.run(request, descriptors)


def _load(request: Load, link: int) -> Loaded:
    sys.path[:], sys.argv[:] = request.path, request.argv
    read = preload(request.names)
    held = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # one of them was the listing's own
            os.fstat(fd)
            held.add(fd)
    return Loaded(read, held - {0, 1, 2, link})


def _fork_orphan(request: Fork) -> int:
    """As os.fork, through a process that exits at once, so that pytest adopts the child."""
    reader, writer = os.pipe()
    if (middle := os.fork()) == 0:
        os.close(reader)
        middle = os.getpid()
        if (pid := os.fork()) == 0:
            os.close(writer)
            while os.getppid() == middle:
                time.sleep(_ADOPTION_SECONDS)
            if os.getppid() != request.parent:
                os._exit(1)  # pytest has given up waiting
            return 0
        os.setpgid(pid, request.process_group)
        os.write(writer, str(pid).encode())
        os._exit(0)
    os.close(writer)
    os.waitpid(middle, 0)
    with open(reader, "rb") as pipe:
        return int(pipe.read())
