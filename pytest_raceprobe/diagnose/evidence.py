"""What the processes of one trial recorded, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_raceprobe.model import records, sites
from pytest_raceprobe.model.trace import (
    STRAND_BITS,
    Access,
    Event,
    Fault,
    NativeEvent,
    Place,
    Point,
    Timer,
    Trace,
    Verb,
    Wait,
    life_of,
)
from pytest_raceprobe.system import redaction, source
from pytest_raceprobe.system.clock import trace_time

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
    starters: dict[int, Frames] = field(default_factory=dict)  # by the pid of the child
    programs: dict[int, str] = field(default_factory=dict)  # the file names of `python -c` texts
    trace: Trace = field(default_factory=Trace)
    incidents: list[Incident] = field(default_factory=list)
    flight_records: dict[int, tuple[int, list[bytes]]] = field(default_factory=dict)  # by pid
    shapes: dict[int, list[tuple[int, str, str]]] = field(default_factory=dict)  # rank, op, tensor
    answered: dict[int, int] = field(default_factory=dict)  # pids with a group: last dump request
    contexts: list[tuple[str, str]] = field(default_factory=list)  # object, and start method
    native_waits: list[records.NativeWaitSeen] = field(default_factory=list)
    unprobed: list[str] = field(default_factory=list)
    skipped: float = 0.0  # seconds, by the trial clock
    kept_real_time: dict[str, bool] = field(default_factory=dict)  # why, and if that is lasting
    notes: list[str] = field(default_factory=list)
    missing_targets: list[str] = field(default_factory=list)
    failed_adapters: dict[str, str] = field(default_factory=dict)  # with their errors
    hash_seeds: dict[str, int] = field(default_factory=dict)  # of new interpreters, by name
    random_seed: int | None = None
    has_tasks: bool = False  # more than one, in some process

    def add_log(self, log: Iterable[object]) -> None:
        """Take in one process's records."""
        pid, trace = 0, self.trace
        known = len(trace.events)
        waits: dict[float, Wait] = {}
        timers: dict[float, Timer] = {}
        for record in log:
            match record:
                case records.Stepped():
                    trace.events.append(_event(record))
                case records.NativeStepped():
                    trace.native.append(NativeEvent._make(record))
                case records.SiteSeen():
                    trace.points[record.site] = _point(record)
                case records.WaitBegan():
                    intends = tuple(map(Access.from_plain, record.intends))
                    unended = (trace_time() - record.began, "over", intends)
                    waits[record.began] = Wait._make((*record[:-1], *unended))
                case records.WaitEnded(began, seconds, ending):
                    if began in waits:  # not if the process forked in the middle
                        waits[began] = waits[began]._replace(seconds=seconds, ending=ending)
                case records.TimerSet():
                    timers[record.began] = Timer(*record)
                case records.TimerEnded(began, ended, has_expired):
                    if began in timers:
                        timers[began] = timers[began]._replace(ended=ended, has_expired=has_expired)
                case records.ProcessBegan(name, pid, ident, time, cpu, is_supervised):
                    self.processes[pid] = Process(name, pid, time, cpu, is_supervised)
                    self.ended.pop(pid, None)
                    self._add(records.ThreadBegan(name, ident, time), pid)
                case _:
                    self._add(record, pid)
        if pid and self.processes[pid].name != "main":
            _mark_end(trace, known, pid)
        trace.timers = sorted([*trace.timers, *timers.values()], key=lambda timer: timer.began)
        trace.waits += waits.values()
        trace.waits.sort(key=lambda wait: wait.began)
        trace.events.sort(key=lambda event: event.time)

    def forget_before(self, time: float) -> None:
        """A crash stays, since its time isn't known."""
        self.incidents = [
            one for one in self.incidents if one.time >= time or one.origin == "crash"
        ]
        self.lives = {
            actor: [max(time, moment) for moment in life]
            for actor, life in self.lives.items()
            if len(life) == 1 or life[1] >= time
        }

    def _add(self, record: object, pid: int) -> None:
        match record:
            case records.ThreadBegan(actor, ident, time):
                self.threads[pid, ident] = actor
                self.lives[actor] = self.lives.get(actor, [time])[:1]
            case records.ActorEnded(actor, time):
                self.lives[actor] = [self.lives.get(actor, [time])[0], time]
                if pid in self.processes and self.processes[pid].name == actor:
                    self.ended[pid] = time
            case records.Exiting(actor, time, shuts_down):
                for site in sites.ENDINGS if shuts_down else (sites.EXIT,):
                    self.trace.endings.append(Event(time, actor, pid << STRAND_BITS, 0, site, 1))
            case records.NativeWaitSeen():
                self.native_waits.append(record)
            case records.HasNativeThread():
                self.trace.has_native_threads = True
            case records.Raised(actor, origin, name, message, frames, text, time):
                self.incidents.append(
                    Incident(origin, actor, name, message, frames, text, time, pid)
                )
            case records.Exited(actor, call, frames, time):
                self.incidents.append(Incident("exit", actor, call, "", frames, "", time, pid))
            case records.KilledItself(actor, name, frames, time):
                self.incidents.append(Incident("crash", actor, name, "", frames, "", time, pid))
            case records.Signalled(victim, time):
                self.signalled.setdefault(victim, time)
            case records.ChildStarted(name, child, is_python, frames):
                self.children[child] = (name, is_python)
                self.starters[child] = frames
            case records.ProgramSeen(file, text):
                self.programs[pid] = file
                source.remember_program(file, redaction.literals(text))
            case records.HasGroup(request):
                self.answered[pid] = max(request, self.answered.get(pid, 0))
            case records.ShapePassed(rank, call, dtype, sizes, is_last):
                tensor = f"{dtype.removeprefix('torch.')}{sizes}"
                self.shapes.setdefault(pid, []).append((rank, call, tensor))
                if is_last:
                    del self.shapes[pid]  # no telling what it issued after these
            case records.CollectivesDumped(rank, dumps, request):
                self.ended.pop(pid, None)  # a kept rank lives on
                self.flight_records[pid] = (rank, dumps)
                self.answered[pid] = request
            case records.SentForkSemaphore(owner, method):
                self.contexts.append((owner, method))
            case records.UsedGpu(process):
                self.trace.on_cuda.add(process)
            case records.Unprobed(name):
                kind, _, own_name = name.partition(" ")
                shown = (
                    redaction.name(own_name, in_any_module=True) if kind == "thread" else own_name
                )
                self.unprobed.append(f"{kind} {shown}".rstrip())
            case records.FaultStruck():
                self.trace.faults = sorted([*self.trace.faults, Fault._make(record)])
            case records.HashSeedGiven(process, seed):
                self.hash_seeds[process] = seed
            case records.Spun(function):
                self.trace.spinning.add(function)
            case records.KeptRealTime(reason, is_lasting):
                self.kept_real_time[reason] = is_lasting
            case records.LeftOut():
                self.trace.is_shallow = True
            case records.TasksRan():
                self.has_tasks = True
            case records.TargetMissing(target):
                self.missing_targets.append(target)
            case records.AdapterFailed(adapter, error):
                self.failed_adapters.setdefault(adapter, error)
            case records.Note(text):
                self.notes.append(text)
            case _:
                raise ValueError(f"a process wrote a record of no known kind: {record!r}")


def _mark_end(trace: Trace, first: int, pid: int) -> None:
    """A process is running until its main thread is past the last of the user's statements."""
    for index in reversed(range(first, len(trace.events))):
        event = trace.events[index]
        is_statement = event.site and event.phase == "start" and trace.point(event.site).is_own
        if event.strand == pid << STRAND_BITS and is_statement:
            ending = life_of(pid, "write", Verb.ENDS)
            trace.events[index] = event._replace(accesses=(*event.accesses, ending))
            return


def _point(seen: records.SiteSeen) -> Point:
    redaction.add_traced_file(seen.file)
    text = source.line_text(seen.file, seen.line)
    if sites.split(seen.site)[2] == sites.RETURN_TEXT and not text.startswith("return"):
        text = f"as {seen.function.rpartition('.')[2]} returns"
    return Point(seen.file, seen.line, seen.function, text, seen.is_own, seen.inside, seen.awaits)


def _event(step: records.Stepped) -> Event:
    *head, accesses, locks, via, phase = step
    held = tuple([(lock, Place._make(place)) for lock, place in locks])
    used = tuple(map(Access.from_plain, accesses))
    return Event._make((*head, used, held, via and Place._make(via), phase))
