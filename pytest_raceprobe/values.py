"""Reads what a user typed, in a marker, an option or an ini file, or says what's wrong with it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pytest_raceprobe.errors import UsageError

if TYPE_CHECKING:
    from pathlib import Path

_UNITS = {
    name: seconds
    for names, seconds in {
        "ms msec msecs millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1.0,
        "m min mins minute minutes": 60.0,
        "h hr hrs hour hours": 3600.0,
    }.items()
    for name in names.split()
}
_AMOUNT = re.compile(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*([a-z]+)")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class BadValue(Exception):
    """Says what was expected. `read` adds where the value stood."""


def read(where: str, value: Any, parse: Callable[[Any], Any]) -> Any:
    try:
        return parse(value)
    except BadValue as expected:
        raise UsageError(f"{where} must be {expected}, not {value!r}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    import difflib  # here, since every process under test imports this module

    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def bind_arguments(
    marker: str, args: Sequence[Any], kwargs: Mapping[str, Any], known: Sequence[str]
) -> dict[str, Any]:
    """A marker's arguments by name. Only the first of `known` may be positional."""
    for name in kwargs:
        if name not in known:
            hint = suggest(name, known) or f" It takes {', '.join(known)}."
            raise UsageError(f"the {marker} marker has no argument {name!r}.{hint}")
    if len(args) > 1 or (args and known[0] in kwargs):
        raise UsageError(
            f"the {marker} marker takes {known[0]} once, as its only positional argument. "
            f"Name the others: {marker}({args[0]!r}, {known[1]}=...)"
        )
    return dict(zip(known, args, strict=False)) | dict(kwargs)


def _number(value: Any) -> float:
    """NaN, which fails every comparison, for all that isn't a finite number."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def whole_number(least: int, most: float = math.inf) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*", value):
            value = value.replace(",", "")
        number = _number(value)
        if not (number >= least and number.is_integer()):
            raise BadValue(f"a whole number, {least} or more")
        if number > most:
            raise BadValue(f"at most {most:,}")
        try:
            return int(value)  # exact, where the float may not be
        except ValueError:
            return int(number)

    return parse


def _seconds(value: Any) -> float:
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    if not isinstance(value, str) or not math.isnan(_number(value)):
        return _number(value)
    text = value.lower().strip()
    if not text or _AMOUNT.sub("", text):
        return math.nan
    amounts = _AMOUNT.findall(text)
    return _number(sum(_number(amount) * _UNITS.get(unit, math.nan) for amount, unit in amounts))


def duration(value: Any) -> float:
    seconds = _seconds(value)
    if not seconds > 0:
        raise BadValue('a time above zero, such as 30, "90s", "1.5m" or "1h"')
    return seconds


def duration_or_zero(value: Any) -> float:
    seconds = _seconds(value)
    if not seconds >= 0:
        raise BadValue('a time, such as 0, "250ms", "90s" or "1.5m"')
    return seconds


def rate(value: Any) -> float:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    number = _number(value.strip()[:-1]) / 100 if is_percent else _number(value)
    if not 0 <= number < 1:
        raise BadValue('a rate from 0 up to but not including 1, such as 0.02 or "2%"')
    return number


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise BadValue("True or False")
    return _BOOLEANS[word]


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = "".join(value.split()).lower() if isinstance(value, str) else None
        if word not in choices:
            raise BadValue(f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}")
        return word

    return parse


def some_of(*choices: str) -> Callable[[Any], tuple[str, ...]]:
    def parse(value: Any) -> tuple[str, ...]:
        parts = value if isinstance(value, list | tuple | set) else [value]
        words = " ".join(map(str, parts)).replace(",", " ").lower().split()
        if not words or not set(words) <= set(choices):
            raise BadValue(f"one or more of {', '.join(choices)}, with commas between")
        return tuple(dict.fromkeys(words))

    return parse


def module_names(value: Any) -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple | set) else [value]
    parts = [getattr(part, "__name__", part) for part in parts]
    if not all(isinstance(part, str) for part in parts):
        raise BadValue('module names, such as "mylib.cache" or ["mylib", "logging"]')
    return tuple(name for part in parts for name in part.replace(",", " ").split())


def file_in(folder: Path) -> Callable[[Any], Path]:
    def parse(value: Any) -> Path:
        if not isinstance(value, str) or not value.strip() or value.endswith(os.sep):
            raise BadValue("the path of a file")
        return folder / os.path.expanduser(value)

    return parse


def path_in(folder: Path) -> Callable[[Any], Path]:
    def parse(value: Any) -> Path:
        if not isinstance(value, str) or not value.strip():
            raise BadValue("the path of a file or folder")
        return folder / os.path.expanduser(value)

    return parse


def git_ref(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadValue("a git ref, such as origin/main")
    return value.strip()


def shard(value: Any) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", str(value))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadValue("I/N with I from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


def failing_lateness(timing: object) -> float:
    """Return the milliseconds of lateness below which a timing finding fails its test."""
    if timing == "fail":
        return math.inf
    return 1000 * seconds if (seconds := _seconds(timing)) > 0 else 0.0
