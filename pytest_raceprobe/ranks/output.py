"""A process's output, read as it comes so that it never blocks, and kept within a bound."""

import os

_KEPT_AT_EACH_END = 512 * 1024
_READ_SIZE = 1 << 16
_READS_PER_TURN = 64


class Output:
    """A pipe, and the start and end of what came through it."""

    def __init__(self) -> None:
        self.fd, self.write_fd = os.pipe()
        os.set_blocking(self.fd, False)
        self.is_open = True
        self._head, self._tail, self._cut = bytearray(), bytearray(), 0

    def fileno(self) -> int:
        return self.fd

    def hand_over(self) -> None:
        """The child has its end now."""
        if self.write_fd >= 0:
            os.close(self.write_fd)
            self.write_fd = -1

    def read(self) -> None:
        for _ in range(_READS_PER_TURN if self.is_open else 0):
            try:
                data = os.read(self.fd, _READ_SIZE)
            except BlockingIOError:
                return
            if not data:
                self.is_open = False
                return
            room = _KEPT_AT_EACH_END - len(self._head)
            self._head += data[:room]
            self._tail += data[room:]
            excess = max(0, len(self._tail) - _KEPT_AT_EACH_END)
            del self._tail[:excess]
            self._cut += excess

    def take(self) -> str:
        """All that has come since the last call."""
        self.read()
        mark = f"\n[... {self._cut:,} bytes cut ...]\n".encode() if self._cut else b""
        text = (self._head + mark + self._tail).decode(errors="replace")
        self._head, self._tail, self._cut = bytearray(), bytearray(), 0
        return text

    def close(self) -> None:
        self.hand_over()
        if self.fd >= 0:
            os.close(self.fd)
            self.fd, self.is_open = -1, False
