"""The accesses that a call of a primitive makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_raceprobe.agent import primitives
from pytest_raceprobe.agent.attributes import class_name
from pytest_raceprobe.agent.resources import Resources, path_accesses
from pytest_raceprobe.agent.unpatched import os
from pytest_raceprobe.model.trace import Access, Mode


class Effects:
    """Those of one process, which counts its collectives to match them with the other ranks'."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._collectives: dict[str, int] = {}

    def of(
        self, acts: list[str], method: str, subject: Any, argument: Callable[[str], Any]
    ) -> tuple[list[Access], list[Access]]:
        """The accesses that a primitive makes as it starts, and as it returns."""
        if "look" in acts:
            return path_accesses(subject, "read", "looks for"), []
        if "save" in acts:
            return path_accesses(subject, "write"), []
        if "handle" in acts:
            return primitives.signals_of(os.getpid(), "sets a handler for"), []
        if "collective" in acts or "message" in acts:
            return self._communication(acts, subject, argument)
        is_far = "far" in acts
        label = f"the {class_name(type(subject))}"
        resource = (
            primitives.across_processes(subject) if is_far else self._resources.identity(subject)
        )
        modes: tuple[Mode, ...] = ("read", "write", "send")
        verbs = {"read": "looks at", "write": f"calls {method}() on", "send": ""}
        before = [
            Access(resource, mode, label, verbs[mode], "weak" in acts, is_far)
            for mode in modes
            if mode in acts
        ]
        if "pipe" in acts:
            before.append(before[0]._replace(resource=primitives.PIPE))
        return before, [Access(resource, "receive")] if "receive" in acts else []

    def _communication(
        self, acts: list[str], group: Any, argument: Callable[[str], Any]
    ) -> tuple[list[Access], list[Access]]:
        name = "default" if group is None else getattr(group, "group_name", "")
        label = f"group {'default' if name == '0' else name}"
        if "message" in acts or argument("async_op") is True:
            # Messages conflict over a tensor that is lent to one, or over who is first.
            use = Access(
                label, "read" if "message" in acts else "write", label, "uses", False, True
            )
            if "lends" in acts or "collective" in acts:
                self._resources.lend(argument("tensor"), use)
            before, after = [use], [Access(label, "receive")] if "receive" in acts else []
            if "send" in acts and type(peer := argument("dst")) is int:
                to = Access((label, "to", peer), "write", f"rank {peer}", "sends to", False, True)
                before += [to, Access(label, "send")]
        else:
            count = self._collectives[label] = self._collectives.get(label, 0) + 1
            before, after = [Access((label, count), "send")], [Access((label, count), "receive")]
        # Two threads of one rank must keep to one order too.
        return [
            Access((os.getpid(), label), "write", label, "calls a collective on", False, True),
            *before,
        ], after
