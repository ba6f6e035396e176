"""Gathers what is to be said of a test's trials besides their results."""

from collections.abc import Sequence

from pytest_raceprobe.execution import live
from pytest_raceprobe.execution.in_process import Remains

_MISSING_TARGETS = "not found in this version of their library, so races through them may be missed"
_MOST_NAMES = 6


class Remarks:
    """Each is made once, with the names of all that it applies to."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    def add(self, remark: str, names: Sequence[str] = ()) -> None:
        self._names.setdefault(remark, {}).update(dict.fromkeys(names))

    def add_trial(self, remains: Remains, *, is_provoked: bool) -> None:
        evidence = remains.evidence
        names = {pid: name for pid, (name, _) in evidence.children.items()}
        names |= {pid: process.name for pid, process in evidence.processes.items()}
        for pids, remark in (
            (remains.ended, "processes left running by a trial, and ended after it"),
            (remains.spared, "processes left running by a trial but still in use, so kept"),
        ):
            if pids:
                self.add(remark, [names.get(pid, "a grandchild") for pid in pids])
        unreached = [
            name
            for pid, (name, is_python) in evidence.children.items()
            if is_python and pid not in evidence.processes
        ]
        if unreached and is_provoked:
            self.add("not reached, as they ended too soon or ran with -I, -E or -S", unreached)
        for note in evidence.notes:
            self.add(note)
        if evidence.missing_targets:
            self.add(_MISSING_TARGETS, evidence.missing_targets)
        for adapter, error in live.failed_adapters.items():
            self.add(f"the adapter for {adapter} was switched off, since it raised {error}")

    def lines(self) -> list[str]:
        return [_with_names(remark, list(names)) for remark, names in self._names.items()]


def _with_names(remark: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f"{remark}: {', '.join(names[:_MOST_NAMES])}{more}" if names else remark
