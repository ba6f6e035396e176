"""What the processes of one trial recorded, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_raceprobe.agent import source
from pytest_raceprobe.agent.shared_state import now
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.trace import Access, Event, Fault, Place, Point, Trace, Wait

# File, line and function, outermost first.
Frames = Sequence[tuple[str, int, str]]


class Process(NamedTuple):
    """A process that joined the trial."""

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
    """All the logs of one trial, merged."""

    processes: dict[int, Process] = field(default_factory=dict)
    threads: dict[tuple[int, int], str] = field(default_factory=dict)  # by pid and ident
    lives: dict[str, list[float]] = field(default_factory=dict)  # start, and end if it ended
    ended: dict[int, float] = field(default_factory=dict)  # by pid, since names come round again
    signalled: dict[int, float] = field(default_factory=dict)  # by pid: when an actor killed it
    children: dict[int, tuple[str, bool]] = field(default_factory=dict)  # name, and is it Python
    trace: Trace = field(default_factory=Trace)
    incidents: list[Incident] = field(default_factory=list)
    flight_records: dict[int, tuple[int, list[bytes]]] = field(default_factory=dict)  # by pid
    shapes: dict[int, list[tuple[int, str, str]]] = field(default_factory=dict)  # rank, op, tensor
    answered: dict[int, int] = field(default_factory=dict)  # pids with a group: last dump request
    contexts: list[tuple[str, str]] = field(default_factory=list)  # object, and start method
    unprobed: list[str] = field(default_factory=list)
    was_hurried: bool = False  # a timeout was cut short, since every actor was blocked
    notes: list[str] = field(default_factory=list)
    hash_seeds: dict[str, int] = field(default_factory=dict)  # of new interpreters, by name
    random_seed: int | None = None
    has_tasks: bool = False  # more than one, in some process

    def add_log(self, records: Iterable[Sequence[Any]]) -> None:
        """One process's records, as the agent wrote them."""
        pid, trace = 0, self.trace
        waits: dict[float, Wait] = {}
        for kind, *data in records:
            if kind == "event":
                trace.events.append(_event(*data))
            elif kind == "point":
                site, file, line, function, is_own, inside, awaits = data
                is_return = sites.split(site)[2] == sites.RETURN_TEXT
                text = source.line_text(file, line)
                if is_return and not text.startswith("return"):
                    text = f"as {function.rpartition('.')[2]} returns"
                trace.points[site] = Point(file, line, function, text, is_own, inside, awaits)
            elif kind == "wait":
                began, intends = data[0], tuple(map(Access._make, data.pop()))
                waits[began] = Wait._make((*data, now() - began, "over", intends))
            elif kind == "woke":
                began, seconds, ending = data
                if began in waits:  # not if the process forked in the middle
                    waits[began] = waits[began]._replace(seconds=seconds, ending=ending)
            elif kind == "begin":
                name, pid, ident, time, cpu, supervised = data
                self.processes[pid] = Process(name, pid, time, cpu, supervised)
                self.ended.pop(pid, None)
                self._add_event("thread", pid, [name, ident, time])
            else:
                self._add_event(kind, pid, data)
        trace.waits += waits.values()
        trace.waits.sort(key=lambda wait: wait.began)
        trace.events.sort(key=lambda event: event.time)

    def _add_event(self, kind: str, pid: int, data: list[Any]) -> None:
        match kind, data:
            case "thread", [actor, ident, time]:
                self.threads[pid, ident] = actor
                self.lives[actor] = self.lives.get(actor, [time])[:1]
            case "end", [actor, time]:
                self.lives[actor] = [self.lives.get(actor, [time])[0], time]
                if pid in self.processes and self.processes[pid].name == actor:
                    self.ended[pid] = time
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
                self.trace.on_cuda.add(process)
            case "unprobed", [name]:
                self.unprobed.append(name)
            case "fault", _:
                self.trace.faults = sorted([*self.trace.faults, Fault._make(data)])
            case "hash seed", [process, seed]:
                self.hash_seeds[process] = seed
            case "hurried", []:
                self.was_hurried = True
            case "tasks", []:
                self.has_tasks = True
            case "note", [text]:
                self.notes.append(text)


def _event(*fields: Any) -> Event:
    *head, accesses, locks, via, phase = fields
    held = tuple([(lock, Place._make(place)) for lock, place in locks])
    accesses = tuple(map(Access._make, accesses))
    return Event._make((*head, accesses, held, via and Place._make(via), phase))
