"""Says what binding a port and connecting to one mean for a trace."""

from typing import Any

from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.trace import Access, Mode, Verb


def install(host: Host) -> None:
    host.audit("socket.bind", lambda _, address: _port(address, "write", Verb.BINDS))
    host.audit("socket.connect", lambda _, address: _port(address, "read", Verb.CONNECTS))
    host.plumbing("selectors")


def _port(address: Any, mode: Mode, verb: Verb) -> list[Access]:
    if type(address) is not tuple or len(address) < 2 or type(address[1]) is not int:
        return []
    label = f"port {address[1]}"
    return [Access(label, mode, label, verb, is_external=True)] if address[1] else []
