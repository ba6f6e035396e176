"""What the processes of one trial recorded, as plain data."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_raceprobe.agent import source
from pytest_raceprobe.plan import Place, Site, spell

# File, line and function, outermost first.
Frames = Sequence[tuple[str, int, str]]


class Function(NamedTuple):
    file: str
    kind: int
    lines: Sequence[int]

    def text(self, place: Place) -> str:
        return source.line_text(self.file, place.line)

    def spell(self, place: Place) -> str:
        return spell(place, source.spell_line(self.file, self.lines, place.line))


class Visit(NamedTuple):
    site: Site
    time: float
    depth: int


class Paused(NamedTuple):
    site: Site
    time: float
    seconds: float
    rule: int | None
    on: str


class Dwell(NamedTuple):
    """A thread stayed on one line. The CPU times are its totals, before and after."""

    actor: str
    place: Place
    began: float
    ended: float
    cpu_before: float
    cpu_after: float


class Process(NamedTuple):
    name: str
    pid: int
    began: float
    cpu_at_start: float
    supervised: bool


@dataclass(frozen=True)
class Incident:
    """An exception, an early exit or a fatal signal, in any actor."""

    origin: str  # "test", "process", "thread", "exit", "crash", or a script's "status"
    actor: str
    name: str  # the exception's type, the exit call or the signal
    message: str = ""
    frames: Frames = ()
    text: str = ""
    time: float = 0.0
    pid: int = 0


@dataclass
class Evidence:
    processes: dict[int, Process] = field(default_factory=dict)
    threads: dict[tuple[int, int], str] = field(default_factory=dict)  # by pid and ident
    lives: dict[str, list[float]] = field(default_factory=dict)  # start, and end if it ended
    ended: dict[int, float] = field(default_factory=dict)  # by pid, since names come round again
    signalled: dict[int, float] = field(default_factory=dict)  # by pid: when an actor killed it
    children: dict[int, tuple[str, bool]] = field(default_factory=dict)  # name, and is it Python
    functions: dict[tuple[str, str], Function] = field(default_factory=dict)
    visits: list[Visit] = field(default_factory=list)
    pauses: list[Paused] = field(default_factory=list)
    dwells: list[Dwell] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    flight_records: dict[int, tuple[int, list[bytes]]] = field(default_factory=dict)  # by pid
    shapes: dict[int, list[tuple[int, str, str]]] = field(default_factory=dict)  # rank, op, tensor
    answered: dict[int, int] = field(default_factory=dict)  # pids with a group: last dump request
    contexts: list[tuple[str, str]] = field(default_factory=list)  # object, and start method
    on_cuda: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def paused_seconds(self) -> float:
        return sum(pause.seconds for pause in self.pauses)

    def add_log(self, records: Iterable[Sequence[Any]]) -> None:
        """One process's records, as the agent wrote them."""
        pid = 0
        codes: dict[int, tuple[str, str]] = {}
        for kind, *data in records:
            if kind in ("visit", "pause", "dwell"):
                actor, code, line, *rest = data
                self._add_at(kind, actor, Place(*codes[code], line), rest)
            elif kind == "code":
                key, file, module, function, file_kind, lines = data
                codes[key] = (module, function)
                self.functions[module, function] = Function(file, file_kind, lines)
            elif kind == "begin":
                name, pid, ident, time, cpu, supervised = data
                self.processes[pid] = Process(name, pid, time, cpu, supervised)
                self.ended.pop(pid, None)
                self._add_event("thread", pid, [name, ident, time])
            else:
                self._add_event(kind, pid, data)

    def _add_at(self, kind: str, actor: str, place: Place, rest: list[Any]) -> None:
        if kind == "dwell":
            self.dwells.append(Dwell(actor, place, *rest))
        elif kind == "visit":
            self.visits.append(Visit(Site(actor, place, rest[0]), *rest[1:]))
        else:
            self.pauses.append(Paused(Site(actor, place, rest[0]), *rest[1:]))

    def _add_event(self, kind: str, pid: int, data: list[Any]) -> None:
        match kind, data:
            case "thread", [actor, ident, time]:
                self.threads[pid, ident] = actor
                self.lives[actor] = self.lives.get(actor, [time])[:1]
            case "end", [actor, time]:
                self.lives[actor] = [self.lives.get(actor, [time])[0], time]
                if pid in self.processes and self.processes[pid].name == actor:
                    self.ended[pid] = time
            case "woke", [actor, began, waited]:
                for index in reversed(range(len(self.pauses))):
                    if self.pauses[index].time == began:
                        self.pauses[index] = self.pauses[index]._replace(seconds=waited)
                        break
            case "error", [actor, origin, name, message, frames, text, time]:
                self.incidents.append(
                    Incident(origin, actor, name, message, frames, text, time, pid)
                )
            case "exit", [actor, how, frames, time]:
                self.incidents.append(Incident("exit", actor, how, "", frames, "", time, pid))
            case "killed", [actor, name, frames, time]:
                self.incidents.append(Incident("crash", actor, name, "", frames, "", time, pid))
            case "signalled", [victim, time]:
                self.signalled.setdefault(victim, time)
            case "child", [name, child, is_python]:
                self.children[child] = (name, is_python)
            case "group", [request]:
                self.answered[pid] = max(request, self.answered.get(pid, 0))
            case "shape", [rank, op, dtype, sizes, is_last]:
                tensor = f"{dtype.removeprefix('torch.')}{sizes}"
                self.shapes.setdefault(pid, []).append((rank, op, tensor))
                if is_last:
                    del self.shapes[pid]  # no telling what it issued after these
            case "collectives", [rank, dumps, request]:
                self.ended.pop(pid, None)  # a kept rank lives on
                self.flight_records[pid] = (rank, dumps)
                self.answered[pid] = request
            case "context", [owner, method]:
                self.contexts.append((owner, method))
            case "cuda", [process]:
                self.on_cuda.add(process)
            case "note", [text]:
                self.notes.append(text)
