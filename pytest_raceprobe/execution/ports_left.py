"""Frees the ports that a failed trial has left bound in pytest's own process."""

import _socket
import contextlib
import errno
from collections.abc import Collection

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.execution.copies.descriptors import disconnect
from pytest_raceprobe.system.unpatched import os

_IN_USE = os.strerror(errno.EADDRINUSE).lower()


def met_a_bound_port(outcome: Outcome) -> bool:
    if outcome.finding is None:
        return False
    texts = [one.message for one in outcome.evidence.incidents]
    texts += [outcome.finding.message, outcome.finding.traceback]
    return any(_IN_USE in text.lower() for text in texts)


def free(inodes: Collection[str]) -> bool:
    """Close those of these sockets that are on the network. Return whether there was any."""
    has_freed = False
    for name in os.listdir("/proc/self/fd") if inodes else ():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}")[8:-1] in inodes:
                has_freed |= _free(int(name))
    return has_freed


def _free(fd: int) -> bool:
    with contextlib.closing(_socket.socket(fileno=os.dup(fd))) as socket:
        if socket.family not in (_socket.AF_INET, _socket.AF_INET6):
            return False
        with contextlib.suppress(OSError):  # a thread that waits in it would keep it open
            socket.shutdown(_socket.SHUT_RDWR)
    disconnect(fd)
    return True
