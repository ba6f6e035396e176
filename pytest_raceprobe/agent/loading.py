"""Finds the adapters by their names, and installs them in one process for one trial."""

from __future__ import annotations

import sys

from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.system import source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from pytest_raceprobe.agent.session.participant import Participant

    Listed = tuple[str, str, str]  # a name, the module that it waits for, and `module:function`

_loaded: dict[str, Callable[[Host], None]] = {}


def load(target: str) -> Callable[[Host], None]:
    if target not in _loaded:
        name, _, path = target.partition(":")
        found: Any = __import__(name, fromlist=["_"])
        if not (file := found.__file__).startswith(source.OUR_FILES):
            source.OUR_FILES += (file,)
        for part in path.split(".") if path else ["install"]:
            found = getattr(found, part)
        _loaded[target] = found
    return _loaded[target]


class Adapters:
    """The adapters of one process in one trial."""

    def __init__(self, probe: Participant, listed: Iterable[Listed], off: Iterable[str]) -> None:
        self._probe = probe
        self._pending = [one for one in listed if one[0] not in off]
        self._hosts: list[Host] = []

    def attach(self) -> None:
        for host in self._hosts[:]:
            host.attach()
        for listed in self._pending[:]:
            if listed[1]:
                self._probe.patches.when_imported(listed[1], self._installer(listed))
            else:
                self._installer(listed)(None)

    def _installer(self, listed: Listed) -> Callable[[Any], None]:
        def install(module: Any) -> None:
            self._pending.remove(listed)
            self._hosts.append(host := Host(listed[0], self._probe))
            host.guard(lambda: load(listed[2])(host))()

        return install


def import_unseen(load_all: Callable[[], Any]) -> Any:
    """Make some imports, and keep what they bring of the standard library out of `sys.modules`."""
    before = set(sys.modules)
    loaded = load_all()
    for name in set(sys.modules) - before:
        if not name.startswith("pytest_raceprobe"):
            del sys.modules[name]
    return loaded
