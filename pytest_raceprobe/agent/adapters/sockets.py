"""Says what binding a port, connecting to one and sending mean for a trace."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

from pytest_raceprobe.agent.accesses.calls import Call
from pytest_raceprobe.agent.accesses.resources import Use
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.trace import Access, Mode, Verb


def install(host: Host) -> None:
    picking: set[int] = set()  # the ids of sockets that were bound to any free port

    def bind(socket: object, address: Any) -> list[Access]:
        if type(address) is tuple and address[1:2] == (0,):
            picking.add(id(socket))
        return _port(address, "write", Verb.BINDS)

    def close(call: Call) -> list[Access]:
        socket = call.argument("self")
        was_picking = id(socket) in picking
        picking.discard(id(socket))
        return _let_go(socket) if was_picking else []

    host.audit("socket.bind", bind)
    host.primitive("socket", "socket._real_close", close)
    host.audit("socket.connect", lambda _, address: _port(address, "read", Verb.CONNECTS))
    host.objects("socket", "socket", _send)
    host.plumbing("selectors")


def _send(use: Use) -> list[Access]:
    """A message wakes its peer, and to send it again after a timeout is more than to give up."""
    is_sent = use.method.startswith("send")
    return [Access(use.identity, "send", use.label, is_external=True)] if is_sent else []


def _let_go(socket: Any) -> list[Access]:
    """One that neither listened nor connected served only to learn a free port's number."""
    native = sys.modules["_socket"]
    with suppress(OSError):
        native.socket.getpeername(socket)
        return []
    with suppress(OSError):
        option = partial(native.socket.getsockopt, socket, native.SOL_SOCKET)
        if option(native.SO_TYPE) == native.SOCK_STREAM and not option(native.SO_ACCEPTCONN):
            return _port(native.socket.getsockname(socket), "read", Verb.LETS_GO)
    return []


def _port(address: Any, mode: Mode, verb: Verb) -> list[Access]:
    if type(address) is not tuple or len(address) < 2 or type(address[1]) is not int:
        return []
    label = f"port {address[1]}"
    return [Access(label, mode, label, verb, is_external=True)] if address[1] else []
