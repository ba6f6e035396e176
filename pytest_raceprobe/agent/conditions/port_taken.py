"""Takes a port that the test has picked and let go, as any other process might."""

from __future__ import annotations

import sys
from _thread import get_ident
from errno import EADDRINUSE

from pytest_raceprobe.agent.conditions.condition import Condition

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _on_loopback(host: str) -> str | None:
    """Where to take a port that was bound on `host`. We bind no other address."""
    host = _WILDCARDS.get(host, host)
    return host if host == "::1" or host.startswith("127.") else None


class PortTaken(Condition):
    """Its value says which of the ports that a process lets go. Just one, so that a retry works."""

    kind = "port_taken"
    # A taken port's socket is sent into this pair and never received. So it stays bound, and the
    # test sees no descriptor come or go.
    _pocket: tuple[Any, ...] = ()

    def begin(self, *, is_fork: bool) -> None:
        self.finish()  # a fork's copy would keep the port after the trial
        self._picked: dict[int, tuple[int, int, str, int]] = {}  # by the id of the socket
        self._let_go = 0
        if self.value is not None:
            import _socket

            self._pocket = _socket.socketpair()

    def attach(self) -> None:
        def patch(module: Any) -> None:
            self.probe.patches.wrap(module.socket, "bind", self._around_bind)
            for closing in ("_real_close", "__del__"):
                self.probe.patches.wrap(module.socket, closing, self._around_close)

        if self.value is not None:
            self.probe.patches.when_imported("socket", patch)

    def finish(self) -> None:
        pocket, self._pocket = self._pocket, ()
        for end in pocket:
            try:
                end.close()
            except OSError:
                continue  # the program has closed every descriptor

    def _is_the_tests(self) -> bool:
        return self.probe.is_current() and get_ident() in self.probe.actors

    def _around_bind(self, bind: Callable[[Any, Any], None], socket: Any, address: Any) -> None:
        __tracebackhide__ = True
        module = sys.modules["_socket"]
        if socket.family not in (module.AF_INET, module.AF_INET6) or not self._is_the_tests():
            bind(socket, address)
            return
        try:
            bind(socket, address)
        except OSError as error:
            if error.errno == EADDRINUSE:
                self.record("refused", f"port {address[1]}")
            raise
        host, port = socket.getsockname()[:2]
        if address[1] == 0 and (loopback := _on_loopback(host)):
            self._picked[id(socket)] = (socket.family, socket.type, loopback, port)

    def _around_close(self, close: Callable[..., None], socket: Any, *args: Any) -> None:
        __tracebackhide__ = True
        picked = self._picked.pop(id(socket), None)
        close(socket, *args)
        if picked is not None and self._let_go < self.value and self._is_the_tests():
            self._take(*picked)

    def _take(self, family: int, kind: int, host: str, port: int) -> None:
        """It doesn't listen, so to a client the port is still closed."""
        module, ours = sys.modules["_socket"], None
        try:
            ours = module.socket(family, kind)
            ours.bind((host, port))
            self._let_go += 1
            if self._let_go == self.value and self._pocket:
                descriptor = ours.fileno().to_bytes(4, sys.byteorder)
                rights = (module.SOL_SOCKET, module.SCM_RIGHTS, descriptor)
                self._pocket[0].sendmsg([b"port"], [rights])
                self.record("port_taken", f"port {port}")
        except OSError:
            return  # the test still has it: it has passed the socket on
        finally:
            if ours is not None:
                ours.close()
