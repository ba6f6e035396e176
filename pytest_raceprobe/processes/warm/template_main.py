"""What a template runs: it imports when asked, and forks when asked."""

import _socket
import contextlib
import os
import sys

from pytest_raceprobe.processes import forking
from pytest_raceprobe.processes.link import Link
from pytest_raceprobe.processes.warm import child
from pytest_raceprobe.processes.warm.preload import preload
from pytest_raceprobe.processes.warm.requests import Fork, Forked, Load, Loaded

_IDLE_SECONDS = 5.0


def serve(fd: int, address: str) -> None:
    """Returns only in a child, which has then run its program."""
    if os.fork():
        os._exit(0)  # so that a test which looks at pytest's children finds none of ours
    server = _socket.socket(fileno=fd)
    server.settimeout(_IDLE_SECONDS)
    while os.path.exists(address):
        forking.reap_ended()  # the waiters
        try:
            link = Link(server._accept()[0])  # type: ignore[attr-defined]
            request, descriptors = link.receive()
            if isinstance(request, Load):
                link.send(os.getpid())
                link.send(_load(request, {fd, link.socket.fileno()}))
        except OSError:
            continue  # nobody has asked, or the one who did was killed
        if isinstance(request, Fork) and os.fork() == 0:
            server.close()
            _fork_and_wait(descriptors, link)
            return child.run(request, descriptors[:-1])
        link.close()
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _load(request: Load, ours: set[int]) -> Loaded:
    sys.path[:], sys.argv[:] = request.path, request.argv
    read = preload(request.names)
    held = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # one of them was the listing's own
            os.fstat(fd)
            held.add(fd)
    return Loaded(read, held - {0, 1, 2, *ours})


def _fork_and_wait(descriptors: list[int], link: Link) -> None:
    """Returns in the child. No process can be given a child, so this one reports for it."""
    *inherited, status_pipe = descriptors
    os.setpgid(0, 0)  # the child may outlive the template, whose group is ended with it
    if (pid := os.fork()) == 0:
        link.close()
        os.close(status_pipe)
        return
    try:
        for descriptor in inherited:
            os.close(descriptor)
        link.send(Forked(pid, os.getpid()))
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.write(status_pipe, str(status).encode())
    finally:
        os._exit(0)
