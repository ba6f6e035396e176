"""The sites of one function, and the way between their spellings and its lines and offsets."""

from __future__ import annotations

from functools import cached_property
from itertools import islice
from marshal import dumps, loads
from opcode import opname
from types import CodeType

from pytest_raceprobe.agent.accesses import statements
from pytest_raceprobe.agent.accesses.statements import Statement
from pytest_raceprobe.agent.session.actors import checksum
from pytest_raceprobe.model import sites
from pytest_raceprobe.system import source

# A position is a line's number, one of these, or for a moment inside a line, INSIDE - its offset.
RETURN, LABEL, INSIDE = 0, -1, -2

_CALLS = frozenset(("CALL", "CALL_KW", "CALL_FUNCTION_EX"))
_STORES = frozenset(("STORE_ATTR", "STORE_SUBSCR"))
_IS_ASYNC = 0x80 | 0x200  # CO_COROUTINE and CO_ASYNC_GENERATOR
_MOST_FUNCTIONS = 20_000
_known: dict[tuple[str, str, int, int], Function] = {}


class Function:
    """What holds of a function, or of a `jitter` label, in every trial."""

    def __init__(self, code: CodeType | None, file: str, name: str, *, is_own: bool) -> None:
        self.code, self.file, self.name, self.is_own = code, file, name, is_own
        self.module = source.module_name(file) if code else ""
        self.key = checksum(f"{self.module}::{name}") << 24
        self._sites = {LABEL: name}

    @classmethod
    def of(cls, code: CodeType, file: str, *, is_own: bool) -> Function:
        key = (file, code.co_qualname, code.co_firstlineno, hash(code.co_linetable))
        function = _known.get(key)
        if function is None or function.is_own != is_own:
            if len(_known) >= _MOST_FUNCTIONS:  # a test may make new code in every trial
                _known.clear()
            function = _known[key] = cls(code, file, code.co_qualname, is_own=is_own)
        return function

    @cached_property
    def is_by_user(self) -> bool:
        """A vendored package is searched as closely as their own code, but they didn't write it."""
        return self.is_own and not source.is_vendored(self.file)

    @cached_property
    def lines(self) -> list[int]:
        return sorted({line for _, _, line in self.code.co_lines() if line}) if self.code else []

    @cached_property
    def statements(self) -> dict[int, Statement]:
        code = self.code
        if code is None or (code.co_name == "<module>" and not self.is_own):
            return {}
        last = max(end or 0 for _, end, _, _ in code.co_positions())
        return statements.of_function(
            self.file, code.co_name, code.co_firstlineno, last, whole=self.is_own
        )

    @cached_property
    def variables(self) -> dict[str, tuple[int, bool]]:
        """Each local's slot in a frame, and whether other functions share it as a cell."""
        if self.code is None:
            return {}
        cells = (*self.code.co_cellvars, *self.code.co_freevars)
        names = dict.fromkeys((*self.code.co_varnames, *cells))
        return {name: (slot, name in cells) for slot, name in enumerate(names)}

    @cached_property
    def moments(self) -> dict[int, tuple[int, int]]:
        """By offset: a line, and which of its moments that is. CPython may switch threads after
        each call. Another process may also come between a line's load and its store."""
        assert self.code is not None
        found: dict[int, tuple[int, int]] = {}
        counts: dict[int, int] = {}
        operations, call_line = self.code.co_code[::2], None
        for index, (line, *_) in enumerate(self.code.co_positions()):
            name = opname[operations[index]]
            if name == "CACHE":
                continue
            if call_line is not None:
                counts[call_line] = counts.get(call_line, 0) + 1
                found[2 * index] = (call_line, counts[call_line])
            elif name in _STORES and line is not None:
                found[2 * index] = (line, sites.STORE)
            call_line = line if name in _CALLS else None
        return found

    @cached_property
    def _line_at(self) -> list[int | None]:
        assert self.code is not None
        return [line for line, *_ in self.code.co_positions()]

    def line_of_both(self, offset: int, other: int) -> int | None:
        """Return the line of two instructions, if they share one."""
        line = self._line_at[offset // 2]
        return line if line == self._line_at[other // 2] else None

    def line_of(self, position: int) -> int:
        if position <= INSIDE:
            return self.moments[INSIDE - position][0]
        return position if position > 0 else max(self.lines, default=0)

    def site(self, position: int) -> str:
        site = self._sites.get(position)
        if site is None:
            if position <= INSIDE:
                line, number = self.moments[INSIDE - position]
                site = sites.moment(self.site(line), number)
            else:
                site = sites.join(self.module, self.name, self._spell(position))
            self._sites[position] = site
        return site

    def _spell(self, line: int) -> str:
        """By its text, so that it's found again after an edit, unless that differs by trial."""
        is_filled_in = source.is_filled_in(self.file, source.line_text(self.file, line))
        return f"<line {line}>" if is_filled_in else self._text(line)

    def _text(self, line: int) -> str:
        if line == RETURN:
            return sites.RETURN_TEXT
        text = source.line_text(self.file, line)
        if not text:
            return f"<line {line}>"
        earlier = (source.line_text(self.file, other) for other in self.lines if other < line)
        count = sum(other == text for other in earlier)
        return f"{text} #{count + 1}" if count else text

    def position(self, site: str) -> int | None:
        """None if the site isn't in this function."""
        module, name, text = sites.split(site)
        if name != self.name or not source.same_module(module, self.module):
            return None
        if self.code is None:
            return None if text else LABEL
        text, moment = sites.without_moment(text)
        for line in (RETURN, *self.lines):
            is_near = text.startswith(source.line_text(self.file, line))
            if text == f"<line {line}>" or (is_near and text == self._text(line)):
                found = (at for at, where in self.moments.items() if where == (line, moment))
                return next((INSIDE - offset for offset in found), None) if moment else line
        return None

    def awaits_at(self, position: int) -> bool:
        is_async = self.code is not None and self.code.co_flags & _IS_ASYNC
        statement = self.statements.get(position) if is_async else None
        return statement is not None and statement.awaits

    def sites_inside(self, line: int) -> tuple[str, ...]:
        statement = self.statements.get(line)
        if statement is None or not statement.has_calls or statement.is_with:
            return ()
        return tuple(
            self.site(INSIDE - offset)
            for offset, (at, number) in self.moments.items()
            if statement.first <= at <= statement.last and number != sites.STORE
        )


def count() -> int:
    return len(_known)


def export(skipped: int) -> bytes:
    """Pack all but the first functions that this process has met, for `study` in another."""
    met = [(one.code, one.file, one.is_own) for one in islice(list(_known.values()), skipped, None)]
    try:
        return dumps(met) if met else b""
    except ValueError:
        return b""  # code that was put together with constants of its own


def study(exported: bytes) -> None:
    """Work out now what each fork of this process would otherwise work out for itself."""
    for code, file, is_own in loads(exported):
        function = Function.of(code, file, is_own=is_own)
        for name in ("is_by_user", "lines", "statements", "variables", "moments"):
            getattr(function, name)
