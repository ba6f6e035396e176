"""Names an event loop whose tasks can't be held, such as uvloop."""

from __future__ import annotations

import sys

from pytest_raceprobe.agent.adapters.asyncio.internals import is_asyncios
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.records import Unprobed


def install(host: Host) -> None:
    known = {"asyncio", "trio"}

    def note_loop() -> None:
        hook = sys.get_asyncgen_hooks().firstiter  # whatever runs coroutines sets this
        owner = getattr(hook, "__self__", None)
        module = getattr(hook if owner is None else type(owner), "__module__", None) or "asyncio"
        name = module.partition(".")[0]
        if name not in known and not is_asyncios(owner):
            known.add(name)
            host.probe.log.write(Unprobed(f"the tasks of {name}"))

    host.on("foreign await", note_loop)
