"""Messages and descriptors between pytest and a process that serves it."""

import _socket
import pickle
from array import array
from collections.abc import Sequence
from typing import Any

MOST_DESCRIPTORS = 253  # Linux's limit for one message
_HEADER = 8
_NO_SIGNAL = getattr(_socket, "MSG_NOSIGNAL", 0)


class Link:
    """One end of a Unix connection. Not `socket`'s, which tests mock and gevent replaces."""

    def __init__(self, fd: int) -> None:
        self.socket = _socket.socket(fileno=fd)
        self.socket.settimeout(None)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        data = pickle.dumps(message)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array("i", descriptors))]
        header = len(data).to_bytes(_HEADER)
        self.socket.sendmsg([header], rights if descriptors else [], _NO_SIGNAL)
        self.socket.sendall(data, _NO_SIGNAL)

    def receive(self, seconds: float | None = None) -> tuple[Any, list[int]]:
        """Raises TimeoutError if no message begins within `seconds`."""
        self.socket.settimeout(seconds)
        descriptors = array("i")
        room = _socket.CMSG_SPACE(MOST_DESCRIPTORS * descriptors.itemsize)
        header, rights, _, _ = self.socket.recvmsg(_HEADER, room)
        self.socket.settimeout(None)
        for _, _, packed in rights:
            descriptors.frombytes(packed)
        data, size = b"", int.from_bytes(header)
        while len(data) < size and (more := self.socket.recv(size - len(data))):
            data += more
        if not size or len(data) < size:
            raise ConnectionError("the other end has gone")
        return pickle.loads(data), list(descriptors)

    def close(self) -> None:
        self.socket.close()
