"""A loopback port that no other trial, worker or run is given while we hold it."""

import contextlib
import secrets
import socket
from collections.abc import Iterator

from pytest_raceprobe.errors import UsageError

LOOPBACK = "127.0.0.1"
# Below the range that the kernel hands out to outgoing connections, and clear of torch's 29500.
_FIRST_PORT, _PORTS = 20_000, 9_000
_CLAIM_OFFSET = 10_000


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """The port itself must stay unbound for the test. So the claim on it is a UDP socket on a
    port derived from it, which the kernel frees if we die."""
    for _ in range(1000):
        port = _FIRST_PORT + secrets.randbelow(_PORTS)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as claim:
            try:
                claim.bind((LOOPBACK, port - _CLAIM_OFFSET))
                with socket.socket() as check:
                    check.bind((LOOPBACK, port))
            except OSError:
                continue
            yield port
            return
    raise UsageError(f"no port from {_FIRST_PORT} up can be bound on {LOOPBACK}")
