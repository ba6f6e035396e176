"""The Unix socket over which the copies talk, apart from any group of the test's."""

import hashlib
import os
import socket
import struct
import time
from multiprocessing.connection import Connection
from typing import Any

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin.ranks.launch_place import LaunchPlace
from pytest_raceprobe.system.clock import now

Line = Connection
# How much longer one copy may take to collect the tests than another.
MEETING_SECONDS = 120.0
_RETRY_SECONDS = 0.05


def _name(place: LaunchPlace) -> str:
    """In the abstract namespace, so there's no file to leave behind and no limit on TMPDIR."""
    return f"\0raceprobe-{os.getuid()}-{hashlib.sha256(os.fsencode(place.launch)).hexdigest()[:32]}"


def _is_our_user(peer: socket.socket) -> bool:
    """Anyone may use such a name, and the messages are pickles."""
    layout = struct.Struct("3i")
    _, user, _ = layout.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return bool(user == os.getuid())


def _as_line(peer: socket.socket) -> Line:
    peer.setblocking(True)
    return Connection(peer.detach())


def listen(place: LaunchPlace) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    try:
        server.bind(_name(place))
    except OSError as error:
        server.close()
        raise UsageError(f"rank 0 can't open a socket for the other ranks: {error}") from None
    server.listen(2 * place.size)
    return server


def accept(server: socket.socket, seconds: float) -> tuple[Line, Any] | None:
    """The next caller, and the first thing it says."""
    server.settimeout(seconds)
    try:
        peer, _ = server.accept()
    except TimeoutError:
        return None
    with peer:
        if not _is_our_user(peer):
            return None
        line = _as_line(peer)
    try:
        return line, line.recv()
    except (EOFError, OSError):
        line.close()
        return None


def connect(place: LaunchPlace, greeting: object) -> Line | None:
    deadline = now() + MEETING_SECONDS
    while now() < deadline:
        with socket.socket(socket.AF_UNIX) as peer:
            if peer.connect_ex(_name(place)) == 0 and _is_our_user(peer):
                line = _as_line(peer)
                line.send(greeting)
                return line
        time.sleep(_RETRY_SECONDS)
    return None
