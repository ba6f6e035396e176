"""Decides which functions one trial follows, and where its rules lie in them."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from types import CodeType, FrameType
from typing import Any

from pytest_raceprobe.agent.accesses.functions import INSIDE, Function
from pytest_raceprobe.agent.session.catalog import Catalog
from pytest_raceprobe.agent.session.participant import call_as_test
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.system import source
from pytest_raceprobe.system.patches import ORIGINALS
from pytest_raceprobe.system.source import FOCUS, HARNESS, LIBRARY, OWN

_IS_FUNCTION = 2  # CO_NEWLOCALS: not a module's or class's body
# The language's own helpers. They only pass on what their callers ask, so an access in them counts
# as the caller's.
_PLUMBING = frozenset(
    {"abc", "ast", "codecs", "contextlib", "copyreg", "dataclasses", "dis", "encodings", "enum"}
    | {"inspect", "opcode", "re", "tokenize", "types", "typing", "warnings"}
    | {"_collections_abc", "_weakrefset"}
)


class Watched:
    """What this trial wants of one function."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.pauses: dict[int, list[int]] = {}  # by position: the rules that hold an actor there
        self.gates: dict[int, list[int]] = {}  # and those that wait for one to pass
        self.primitive: Callable[[Any], Any] | None = None
        self.records = self.scatters = self.is_waypoint = False
        self.is_named = False  # by a rule, which keeps it traced however hot it gets
        self.is_wanted = False
        self.is_helper = False  # of the standard library, and wanted only for its lines
        self.is_hot = False  # so calls that are under way are followed, but no new ones
        self.lines_with_inside_sites: set[int] = set()
        self.events = 0
        self.spins = False

    @property
    def has_lines(self) -> bool:
        return self.is_named or self.is_waypoint or self.primitive is None


class Watchlist:
    """The functions that one process has met in one trial."""

    def __init__(
        self, schedule: Schedule, own: Sequence[str], focus: Sequence[str], catalog: Catalog
    ) -> None:
        self._catalog = catalog
        self._schedule, self._own_files, self._focus = schedule, own, focus
        self._pauses = schedule.pauses
        named = [site for pause in self._pauses for site in (pause.at, pause.until) if site]
        self._named = {sites.split(site)[1] for site in named}
        self.is_broad = schedule.records != "nothing" or schedule.scatter is not None
        self.traces = bool(schedule.tracing)
        # By rule: under which key an actor counts its visits to the pause's site, and the gate's.
        self.pause_keys: dict[int, int] = {}
        self.gate_keys: dict[int, int] = {}
        self._kinds: dict[str, tuple[str, int]] = {}
        # By id, since hashing a code object is slow; _kept stops the ids being reused.
        self.watched: dict[int, Watched | None] = {}
        self._kept: list[CodeType] = []
        self.has_left_out = False
        self._left_out_files: dict[str, bool | None] = {}  # None where its caller decides

    def _file_and_kind(self, filename: str) -> tuple[str, int]:
        if filename not in self._kinds:
            file = source.real_file(filename)
            self._kinds[filename] = file, source.classify(file, self._own_files, self._focus)
        return self._kinds[filename]

    def is_foreign(self, origin: object) -> bool:
        """Whether a module with this origin is none of the user's."""
        return type(origin) is str and self._file_and_kind(origin)[1] in (LIBRARY, HARNESS)

    def inspect(self, code: CodeType) -> Watched | None:
        """None for code that this trial has no use for."""
        watched = None
        if self.is_broad or code.co_qualname in self._named:
            file, kind = self._file_and_kind(source.filename_of(code))
            is_source = kind == OWN or (kind < HARNESS and not file.startswith("<"))
            if is_source and not code.co_name.startswith("pytest_"):
                watched = self._watch(code, file, kind)
        self._kept.append(code)
        self.watched[id(code)] = watched
        return watched

    def _watch(self, code: CodeType, file: str, kind: int) -> Watched | None:
        records, name = self._schedule.records, code.co_qualname
        module = source.module_name(file)
        primitive = self._catalog.primitives.get((module, name)) if records != "nothing" else None
        names = {module, module.partition(".")[0]}
        is_plumbing = bool(primitive or names & _PLUMBING or names & self._catalog.plumbing)
        is_plumbing |= source.is_plugin(module)
        if is_plumbing and file not in self._own_files and source.is_vendored(file):
            kind = LIBRARY
        is_waypoint = records != "nothing" and (module, name) in self._catalog.waypoints
        in_libraries = records == "all" and not (self._focus or is_plumbing)
        if in_libraries and kind == LIBRARY and self._is_left_out(module):
            in_libraries, self.has_left_out = False, True
        is_far = kind == OWN and self._schedule.is_narrow and file not in self._own_files
        is_recorded = in_libraries if kind == LIBRARY else records != "nothing"
        is_recorded &= records == "all" or not is_far
        is_scattered = self._schedule.scatter is not None and kind in (OWN, FOCUS)
        is_wanted = bool(
            is_recorded
            or is_scattered
            or primitive
            or is_waypoint
            or name in self._schedule.spinning
        )
        if not (is_wanted or name in self._named):
            return None
        watched = self.add_rules(Function.of(code, file, is_own=kind == OWN))
        watched.primitive, watched.scatters = primitive, is_scattered
        watched.records = is_recorded or is_waypoint or (watched.is_named and records != "nothing")
        watched.is_waypoint = is_waypoint
        is_special = bool(watched.is_named or is_waypoint or primitive)
        watched.is_helper = not is_special and source.is_standard(file)
        watched.is_wanted = watched.is_named or is_wanted
        return watched if watched.is_wanted else None

    def _is_left_out(self, module: str) -> bool:
        return self._schedule.is_shallow and self._catalog.is_searched_last(module)

    def is_called_by_left_out(self, watched: Watched, frame: FrameType) -> bool:
        """Whether it's of the standard library, and only helps a package that is left out."""
        if not (self.has_left_out and watched.is_helper):
            return False
        caller, known = frame.f_back, self._left_out_files
        while caller is not None:
            if (name := caller.f_code.co_filename) not in known:
                file, kind = self._file_and_kind(name)
                is_left_out = kind == LIBRARY and self._is_left_out(source.module_name(file))
                known[name] = is_left_out or (None if source.is_standard(file) else False)
            if (answer := known[name]) is not None:
                return answer
            caller = caller.f_back
        return False

    def add_rules(self, function: Function) -> Watched:
        watched = Watched(function)
        for rule, pause in enumerate(self._pauses if function.name in self._named else ()):
            if (position := function.position(pause.at)) is not None:
                watched.pauses.setdefault(position, []).append(rule)
                self.pause_keys[rule] = function.key + position
            if pause.is_order and (position := function.position(pause.until or "")) is not None:
                watched.gates.setdefault(position, []).append(rule)
                self.gate_keys[rule] = function.key + position
        watched.is_named = bool(watched.pauses or watched.gates)
        inside = (at for at in (*watched.pauses, *watched.gates) if at <= INSIDE)
        watched.lines_with_inside_sites = set(map(function.line_of, inside))
        return watched

    def is_the_tests(self, frame: FrameType | None, traced: Container[int]) -> bool:
        """Whether the test led here, and not the harness, an import or the agent itself."""
        may_be_ours = False
        while frame is not None:
            code = frame.f_code
            kind = self._file_and_kind(source.filename_of(code))[1]
            is_running = (
                code.co_flags & _IS_FUNCTION or frame.f_globals.get("__name__") == "__main__"
            )
            if (kind == OWN and is_running) or code is call_as_test.__code__:
                return True
            if not code.co_filename.startswith(source.OUR_FILES):
                may_be_ours = code in ORIGINALS
                if kind == HARNESS:
                    return False
            elif not may_be_ours:
                return False
            frame = frame.f_back
            if id(frame) in traced:
                return True
        return True
