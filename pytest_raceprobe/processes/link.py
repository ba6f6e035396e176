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
        self._pieces: list[tuple[bytes, list[tuple[int, int, bytes]], int, Any]] = []

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        data = pickle.dumps(message)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array("i", descriptors))]
        header = len(data).to_bytes(_HEADER)
        self.socket.sendmsg([header], rights if descriptors else [], _NO_SIGNAL)
        self.socket.sendall(data, _NO_SIGNAL)

    def has_message(self, seconds: float) -> bool:
        """Whether one begins within `seconds`, or the other end goes. It's left to be received."""
        self.socket.settimeout(seconds)
        try:
            if not self._pieces:
                self.socket.recv(1, _socket.MSG_PEEK)
        except TimeoutError:
            return False
        finally:
            self.socket.settimeout(None)
        return True

    def receive(self, seconds: float | None = None) -> tuple[Any, list[int]]:
        """Raises TimeoutError if no message begins within `seconds`.

        If a signal's handler raises meanwhile, the next call goes on with the same message.
        """
        descriptors = array("i")
        room = _socket.CMSG_SPACE(MOST_DESCRIPTORS * descriptors.itemsize)
        while missing := self._missing_bytes():
            self.socket.settimeout(None if self._pieces else seconds)
            # In one call, since a handler could run between the reading and the keeping.
            self._pieces.extend(map(self.socket.recvmsg, [missing], [room]))
            if not self._pieces[-1][0]:
                self._pieces = []
                raise ConnectionError("the other end has gone")
        self.socket.settimeout(None)
        for _, _, packed in (right for _, rights, _, _ in self._pieces for right in rights):
            descriptors.frombytes(packed)
        message = pickle.loads(b"".join(piece[0] for piece in self._pieces)[_HEADER:])
        self._pieces = []
        return message, list(descriptors)

    def _missing_bytes(self) -> int:
        header = b"".join(piece[0][:_HEADER] for piece in self._pieces[:_HEADER])[:_HEADER]
        size = int.from_bytes(header) if len(header) == _HEADER else 0
        return _HEADER + size - sum(len(piece[0]) for piece in self._pieces)

    def close(self) -> None:
        self.socket.close()
