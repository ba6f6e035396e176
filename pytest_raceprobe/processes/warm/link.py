"""Messages and descriptors between pytest and a template."""

import _socket
import pickle
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

MOST_DESCRIPTORS = 253  # Linux's limit for one message
_HEADER = 8


class Load(NamedTuple):
    """Asks a template to import these."""

    names: list[str]
    path: list[str]
    argv: list[str]


class Loaded(NamedTuple):
    """The answer: what a child couldn't change any more."""

    variables: set[str]  # read by the imports
    descriptors: set[int]  # kept open by them


class Fork(NamedTuple):
    """Asks a template for a child, whose descriptors come along. The answer is its pid."""

    command: list[str]  # as multiprocessing would have run it
    descriptors: list[int]  # the numbers that they have in pytest
    variables: dict[str, str | None]  # where the environment differs from the template's
    folder: str
    parent: int
    process_group: int
    blocked_signals: set[int]
    cpus: set[int]


class Link:
    """One end of a socket pair. Not `socket`'s, which tests mock and gevent replaces."""

    def __init__(self, fd: int) -> None:
        self.socket = _socket.socket(fileno=fd)
        self.socket.settimeout(None)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        data = pickle.dumps(message)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array("i", descriptors))]
        header = len(data).to_bytes(_HEADER)
        self.socket.sendmsg([header], rights if descriptors else [], _socket.MSG_NOSIGNAL)
        self.socket.sendall(data, _socket.MSG_NOSIGNAL)

    def receive(self, seconds: float | None = None) -> tuple[Any, list[int]]:
        self.socket.settimeout(seconds)
        descriptors = array("i")
        room = _socket.CMSG_SPACE(MOST_DESCRIPTORS * descriptors.itemsize)
        header, rights, _, _ = self.socket.recvmsg(_HEADER, room)
        for _, _, packed in rights:
            descriptors.frombytes(packed)
        data, size = b"", int.from_bytes(header)
        while len(data) < size and (more := self.socket.recv(size - len(data))):
            data += more
        if not size or len(data) < size:
            raise ConnectionError("the other end has gone")
        return pickle.loads(data), list(descriptors)
