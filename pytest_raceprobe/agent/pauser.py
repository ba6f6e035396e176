"""Decides at each site whether to record it and whether to pause there."""

from __future__ import annotations

from _thread import get_ident
from os import getpid
from time import sleep, thread_time

from pytest_raceprobe.agent import source, torch_hooks
from pytest_raceprobe.agent.actors import checksum, matches
from pytest_raceprobe.agent.quiet import wait_for_quiet
from pytest_raceprobe.agent.shared_state import EPOCH, now
from pytest_raceprobe.agent.source import AGENT, FOCUS, HARNESS, LABEL, LIBRARY, OWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    from pytest_raceprobe.agent.actors import Actor
    from pytest_raceprobe.agent.probe import Probe

    # A line is a number, or a spelling for source.find_line.
    Where = tuple[str, str, int | str]
    # The most that a pause lasts, and if it's not 0, how long a quiet ends it.
    Length = tuple[float, float]

_IS_FUNCTION = 2  # CO_NEWLOCALS: not a module's or class's body
_RECORDED_VISITS = frozenset((1, 2, 3, 4, 8, 16, 32, 64, 256))
# Tracing slows code tenfold, and that alone can outlast a test's timeouts. So it's bounded.
_EVENTS_PER_CODE = 2_000
_EVENTS_PER_ACTOR = 60_000
_DWELL_SECONDS = 0.002
_GATE_POLL_SECONDS = 0.0005


def call_as_test(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Whatever runs below this frame is the test's, though our own code called it."""
    __tracebackhide__ = True
    return function(*args, **kwargs)


class Rule:
    def __init__(self, index: int, fields: tuple[Any, ...]) -> None:
        self.index = index
        self.actor: str = fields[0]
        self.where: Where = fields[1]
        self.visit: int | None = fields[2]
        self.seconds: float = fields[3] / 1000
        self.until: Where | None = fields[4]
        self.on: str = fields[5]
        self.quiet: float = fields[6] / 1000


class Code:
    """What this trial wants of one function, or of one label."""

    def __init__(self, file: str, module: str, function: str, kind: int) -> None:
        self.file, self.module, self.function, self.kind = file, module, function, kind
        self.key = checksum(f"{module}::{function}") << 24
        self.lines: list[int] = []
        self.rules: dict[int, list[Rule]] = {}
        self.gates: dict[int, list[int]] = {}
        self.named = False  # by a rule, which keeps it traced however hot it gets
        self.dense = False
        self.wanted = False
        self.events = 0
        self.hits: dict[int, int] = {}
        self.announced_by = 0


class Pauser:
    def __init__(self, probe: Probe) -> None:
        orders = probe.orders
        self._probe = probe
        self._shared = probe.shared
        self._own_files: list[str] = orders["own"]
        self._focus: list[str] = orders["focus"]
        self._survey: bool = orders["survey"]
        self._watch: bool = orders["watch"]
        self._dense: tuple[float, float, float, float] | None = orders["dense"]
        self._rules = [Rule(index, fields) for index, fields in enumerate(orders["rules"])]
        self._broad = self._survey or self._dense is not None
        self._functions = {rule.where[1] for rule in self._rules}
        self._functions |= {rule.until[1] for rule in self._rules if rule.until}
        self._kinds: dict[str, tuple[str, int]] = {}
        # By id, since hashing a code object is slow; _kept stops the ids being reused.
        self.codes: dict[int, Code | None] = {}
        self._kept: list[CodeType] = []
        self._labels: dict[str, Code] = {}
        self._matches: dict[tuple[str, str], bool] = {}
        self._passing: dict[int, tuple[int, list[int]]] = {}
        self._dwelling: dict[int, tuple[Code, int, float, float]] = {}

    def cares_for(self, actor: Actor) -> bool:
        if self._broad and actor.events < _EVENTS_PER_ACTOR:
            return True
        return any(
            rule.until or (rule.where[2] != LABEL and self._is_for(rule, actor))
            for rule in self._rules
        )

    def _is_for(self, rule: Rule, actor: Actor) -> bool:
        pair = (rule.actor, actor.name)
        if pair not in self._matches:
            self._matches[pair] = matches(*pair)
        return self._matches[pair]

    def _file_and_kind(self, filename: str) -> tuple[str, int]:
        if filename not in self._kinds:
            file = source.real_file(filename)
            self._kinds[filename] = file, source.classify(file, self._own_files, self._focus)
        return self._kinds[filename]

    def inspect(self, code: CodeType) -> Code | None:
        """None for code that this trial has no use for."""
        info = None
        if self._broad or code.co_qualname in self._functions:
            file, kind = self._file_and_kind(code.co_filename)
            is_hook = code.co_name.startswith("pytest_")
            if kind == OWN or (kind < HARNESS and not file.startswith("<")):
                info = Code(file, source.module_name(file), code.co_qualname, kind)
                info.lines = source.code_lines(code)
                self._brief(info)
            if info is not None and (is_hook or not info.wanted):
                info = None
        self._kept.append(code)
        self.codes[id(code)] = info
        return info

    def _brief(self, info: Code) -> None:
        for rule in self._rules if info.function in self._functions else ():
            if (line := self._locate(info, rule.where)) is not None:
                info.rules.setdefault(line, []).append(rule)
            if rule.until and (line := self._locate(info, rule.until)) is not None:
                info.gates.setdefault(line, []).append(rule.index)
        info.named = bool(info.rules or info.gates)
        info.dense = self._dense is not None and info.kind in (OWN, FOCUS)
        surveyed = self._survey and (info.kind != LIBRARY or not self._focus or self._watch)
        info.wanted = info.named or info.dense or surveyed

    @staticmethod
    def _locate(info: Code, where: Where) -> int | None:
        module, function, line = where
        if function != info.function or not source.same_module(module, info.module):
            return None
        return line if isinstance(line, int) else source.find_line(info.file, info.lines, line)

    def depth(self, frame: FrameType | None) -> int:
        """Calls between the test's own code and `frame`; -1 if the test didn't lead here."""
        depth = 0
        while frame is not None:
            code = frame.f_code
            kind = self._file_and_kind(code.co_filename)[1]
            if kind == OWN and (
                code.co_flags & _IS_FUNCTION or frame.f_globals.get("__name__") == "__main__"
            ):
                return depth
            if kind == HARNESS:
                return -1
            if code is call_as_test.__code__:
                return depth
            depth += kind != AGENT
            frame = frame.f_back
        return depth

    @staticmethod
    def cool(info: Code) -> None:
        """Count an event, and give up on code that's run too often to trace."""
        info.events += 1
        if info.events > _EVENTS_PER_CODE and not info.named and info.kind != OWN:
            info.wanted = False

    def is_spent(self, info: Code, line: int) -> bool:
        """Whether a line has nothing more to give, for a tracer that can drop single lines."""
        if info.gates or line in info.rules:
            return False
        if not self._broad:
            return True
        hits = info.hits[line] = info.hits.get(line, 0) + 1
        return hits > _EVENTS_PER_CODE

    def at_label(self, label: str) -> None:
        if label not in self._labels:
            info = Code("", "", label, OWN)
            self._brief(info)
            self._labels[label] = info
        actor = self._probe.actors.get(get_ident()) or self._probe.native_actor(None)
        self.arrive(actor, self._labels[label], LABEL, None)

    def arrive(self, actor: Actor, info: Code, line: int, frame: FrameType | None) -> bool:
        """Returns whether this thread is still worth tracing."""
        if self._shared.counters[EPOCH] != self._probe.epoch:
            return False
        if self._watch:
            self._note_dwell(actor)
        site = info.key + line
        visit = actor.visits[site] = actor.visits.get(site, 0) + 1
        actor.events += 1
        self.cool(info)
        if info.gates:
            self._open_gates(actor, info, line, frame)
        if self._survey and actor.surveyed and visit in _RECORDED_VISITS:
            depth = self.depth(frame)
            self._write(info, ("visit", actor.name, info.key, line, visit, now(), depth))
        for rule in info.rules.get(line, ()):
            if rule.visit in (None, visit) and self._is_for(rule, actor):
                self._pause(actor, info, line, visit, (rule.seconds, rule.quiet), rule)
        if info.dense and (length := self._draw(actor, site, visit, line)):
            self._pause(actor, info, line, visit, length, None)
        if self._watch:
            self._dwelling[get_ident()] = (info, line, now(), thread_time())
            return True
        return actor.events != _EVENTS_PER_ACTOR or self.cares_for(actor)

    def _draw(self, actor: Actor, site: int, visit: int, line: int) -> Length | None:
        """A function of the seed and the site alone, so no other thread's progress changes it."""
        assert self._dense is not None
        chance, shortest, longest, patience = self._dense
        bits = hash((self._probe.orders["seed"], actor.key, site, visit)) * 0x9E3779B97F4A7C15
        if line == LABEL:
            chance = max(chance, 0.5)
        # Later visits get less, or a loop's first rounds would take the whole budget.
        if (bits >> 40 & 0xFFFFFF) / 0x1000000 >= chance * min(1.0, 4 / visit):
            return None
        seconds = shortest * (longest / shortest) ** ((bits >> 24 & 0xFFFF) / 0x10000) / 1000
        return (seconds + patience / 1000, seconds) if patience else (seconds, 0.0)

    def _write(self, info: Code, record: tuple[Any, ...]) -> None:
        log = self._probe.log
        if info.announced_by != self._probe.pid:
            log.write(
                ("code", info.key, info.file, info.module, info.function, info.kind, info.lines)
            )
            info.announced_by = self._probe.pid
        log.write(record)

    def _note_dwell(self, actor: Actor) -> None:
        previous = self._dwelling.pop(get_ident(), None)
        if previous is not None:
            info, line, began, cpu = previous
            ended = now()
            if ended - began >= _DWELL_SECONDS or actor.events % 500 == 0:
                record = ("dwell", actor.name, info.key, line, began, ended, cpu, thread_time())
                self._write(info, record)

    def _open_gates(self, actor: Actor, info: Code, line: int, frame: FrameType | None) -> None:
        """A line is passed once its frame goes on to the next; a return or label at once."""
        thread = get_ident()
        passed: list[int] = []
        if self._passing.get(thread, (0,))[0] == id(frame):
            passed += self._passing.pop(thread)[1]
        if line in info.gates and line > 0:
            self._passing[thread] = (id(frame), info.gates[line])
        else:
            passed += info.gates.get(line, ())
        gates = self._shared.gates
        for index in passed:
            gates[index] = actor.key if gates[index] in (0, actor.key) else 1

    def _pause(
        self, actor: Actor, info: Code, line: int, visit: int, length: Length, rule: Rule | None
    ) -> None:
        seconds, quiet = length
        on = rule.on if rule else "host"
        if on == "cuda" and not torch_hooks.cuda_in_use():
            return
        spender = hash((getpid(), get_ident()))
        seconds = self._shared.reserve(spender, seconds, self._probe.orders["budget"])
        if seconds < 1e-6 and (rule is None or visit != (rule.visit or 1)):
            return
        began = now()
        index = rule.index if rule else None
        self._write(info, ("pause", actor.name, info.key, line, visit, began, seconds, index, on))
        if on == "cuda":
            torch_hooks.stall_stream(seconds)
            return
        if rule is not None and rule.until is not None:
            gates = self._shared.gates
            while gates[rule.index] in (0, actor.key) and now() < began + seconds:
                sleep(_GATE_POLL_SECONDS)
        elif quiet:
            wait_for_quiet(self._shared, quiet, began + seconds)
        else:
            sleep(seconds)
            return
        waited = min(seconds, now() - began)
        self._shared.refund(spender, seconds - waited)
        self._probe.log.write(("woke", actor.name, began, waited))
