"""Says what a statement does to a NumPy array, or to anything that is used like one."""

from pytest_raceprobe.agent.accesses.resources import Use
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.trace import Access


def install(host: Host) -> None:
    host.objects("", "ndarray", lambda use: [access(use)], whole=True)


def access(use: Use) -> Access:
    is_in_place = use.method.endswith("_") and not use.method.endswith("__")
    plain = use.as_container()
    return plain._replace(mode="write") if is_in_place else plain
