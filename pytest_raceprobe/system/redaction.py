"""Keeps the test's data out of the names that a report shows.

A key, a file's name or a thread's may be made from a secret, which plain pytest would never print.
So a name is shown only as far as the code spells it, apart from small numbers:

    state.json.tmp    if the code has "state.json" and ".tmp"
    rank3.pt          if it has f"rank{rank}.pt"
    ….json            for f"{api_key}.json"

The code is the project's own modules, and the files that trials have traced.
"""

import functools
import re
import sys
from collections.abc import Iterable, Iterator

from pytest_raceprobe.system import source
from pytest_raceprobe.system.attributes import stored

HIDDEN = "…"
_PART = re.compile(r"[^./\s()]+")
_SMALL_NUMBER, _MOST_NUMBERS = re.compile(r"(?<!\d)\d{1,2}(?!\d)"), 2
_LITERAL = r"""(?P<quote>["'])(?P<text>(?:\\.|(?!(?P=quote))[^\\\n])*)(?P=quote)"""
# A text that the code itself calls a secret doesn't count as spelled.
_NAMED_SECRET = re.compile(
    rf"""(?P<name>(?:key|secret|token|passw|credential)\w*["']?]?\s*[=:,]\s*b?){_LITERAL}""", re.I
)

_traced_files: set[str] = set()


def add_traced_file(file: str) -> None:
    if not file.startswith(source.PROGRAM):  # a test may have put that together from its data
        _traced_files.add(file)


def is_spelled(text: str, *, in_any_module: bool = False) -> bool:
    """Whether the code has this text, but for small numbers. `in_any_module` adds all libraries."""
    # It's enough to find either the whole text, or all that lies between its numbers.
    missing, pieces = [{text}], _SMALL_NUMBER.split(text)
    if len(pieces) <= _MOST_NUMBERS + 1:
        missing.append({piece.strip("-_") for piece in pieces} - {""})
    for code in _code(in_any_module=in_any_module) if all(missing) else ():
        missing = [{piece for piece in way if not _has(code, piece)} for way in missing]
        if not all(missing):
            break
    return not all(missing)


def name(text: str, *, in_any_module: bool = False) -> str:
    """Hide the parts of a path, or of a dotted name, that the code doesn't spell."""
    return _PART.sub(
        lambda part: part[0] if is_spelled(part[0], in_any_module=in_any_module) else HIDDEN, text
    )


@functools.lru_cache(maxsize=64)  # each trial starts the same programs
def literals(code: str) -> str:
    """In a program that a test has put together, hide the texts that the code doesn't spell."""

    def shown(literal: re.Match[str]) -> str:
        is_shown = not literal["text"] or is_spelled(literal["text"])
        return literal[0] if is_shown else f"{literal['quote']}{HIDDEN}{literal['quote']}"

    return re.sub(_LITERAL, shown, code)


def _has(code: Iterable[str], piece: str) -> bool:
    lines = [_NAMED_SECRET.sub(r"\g<name>", line) for line in code if piece in line]
    whole_word = rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])"
    return any(re.search(whole_word, line) for line in lines)


def _code(*, in_any_module: bool) -> Iterator[list[str]]:
    own, loaded = _module_files(len(sys.modules))
    for file in dict.fromkeys([*own, *_traced_files, *(loaded if in_any_module else ())]):
        yield source.source_lines(file)


@functools.lru_cache(maxsize=1)
def _module_files(count: int) -> tuple[list[str], list[str]]:
    """List the project's own, and all. Their `count` says when the list is out of date."""
    files = (stored(module, "__file__") for module in list(sys.modules.values()))
    loaded = [file for file in files if type(file) is str and file.endswith(".py")]
    return [file for file in loaded if source.classify(file, (), ()) == source.OWN], loaded
