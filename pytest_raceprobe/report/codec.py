"""The report model to and from JSON values, driven by the model's own type annotations."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report.model import (
    FORMAT,
    Counts,
    Entry,
    Finding,
    Recheck,
    Replay,
    Report,
    Shard,
)
from pytest_raceprobe.report.stats import interval
from pytest_raceprobe.report.words import shorten

MOST_TRIALS = 10**9
_LARGEST_TIME_BUCKET = 400

_Reader = Callable[[Any], Any]
# The model has defaults for these, but a report without them would be misread as a clean one.
_ALSO_REQUIRED: dict[type, tuple[str, ...]] = {
    Report: ("tests",),
    Entry: ("outcome", "natural", "provoked"),
    Counts: ("trials", "failures"),
}
_NEVER_NEGATIVE = {"trials", "failures", "count", "natural", "missing", "requested", "planned"}


def entry_to_json(entry: Entry) -> dict[str, Any]:
    """Only exact builtin types and valid Unicode, as xdist's channel demands."""
    data: dict[str, Any] = _plain(entry)
    bounds = interval(entry.natural.failures, entry.natural.trials)
    data["natural"]["interval"] = list(bounds) if bounds else None
    leading = {key: data.pop(key) for key in ("nodeid", "outcome")}
    return {**leading, "trials": entry.trials, "failures": entry.failures, **data}


def report_to_json(report: Report) -> dict[str, Any]:
    header = _plain(dataclasses.replace(report, tests=()))
    return {"format": FORMAT, **header, "tests": [entry_to_json(entry) for entry in report.tests]}


def entry_from_json(data: object, source: str = "a worker's result") -> Entry:
    entry: Entry = _read(Entry, data, source)
    return entry


def report_from_json(data: object, source: str = "the report") -> Report:
    """Reads parsed JSON. `source` names the file in messages. Unknown keys are ignored."""
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, bool) or not isinstance(version, int | float) or not version >= 1:
        raise UsageError(
            f'{source} is not a raceprobe report: it has no "format" number. '
            "Give a file written by --race-json or `raceprobe merge`."
        )
    if version > FORMAT:
        raise UsageError(
            f"{source} has format {version}, which is newer than the format {FORMAT} that this "
            "version reads. Upgrade pytest-raceprobe."
        )
    report: Report = _read(Report, data, source)
    return report


def _plain(value: object) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _valid_unicode(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return [_plain(item) for item in sorted(value, key=str)]
    if isinstance(value, Mapping):
        return {_valid_unicode(str(key)): _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return _valid_unicode(str(value))


def _valid_unicode(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


class _BadValue(Exception):
    """Gathers the path to a value as it travels up through the readers."""

    def __init__(self, problem: str, path: str = "") -> None:
        self.problem = problem
        self.path = path


def _expected(what: str, value: object) -> _BadValue:
    if isinstance(value, dict | list):
        found = "an object" if isinstance(value, dict) else "a list"
    else:
        found = shorten(json.dumps(value), 40)
    return _BadValue(f"should be {what}, not {found}")


def _read(model: type, data: object, source: str) -> Any:
    try:
        return _reader(model)(data)
    except _BadValue as bad:
        where = bad.path.removeprefix(".") or "it"
        raise UsageError(
            f"{source} is not a valid raceprobe report: {where} {bad.problem}."
        ) from None


def _at(step: str | int, read: _Reader, value: object) -> Any:
    try:
        return read(value)
    except _BadValue as bad:
        bad.path = (f"[{step}]" if isinstance(step, int) else f".{step}") + bad.path
        raise


@cache
def _reader(hint: Any) -> _Reader:
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType) and len(args) > 2:
        return _plain
    if origin in (Union, UnionType):
        (present,) = (_reader(arg) for arg in args if arg is not NoneType)
        return lambda value: None if value is None else present(value)
    if origin is Literal:
        return lambda value: _read_choice(args, value)
    if origin is tuple:
        item = _reader(args[0])
        return lambda value: _read_tuple(item, value)
    if origin is Mapping:
        return _read_times if args[0] is int else _read_free_object
    scalars: dict[type, _Reader] = {
        str: _read_text,
        int: _read_int,
        float: _read_float,
        bool: _read_bool,
    }
    return scalars.get(hint) or _model_reader(hint)


def _model_reader(model: Any) -> _Reader:
    readers = {name: _reader(hint) for name, hint in get_type_hints(model).items()}
    for name in _NEVER_NEGATIVE & readers.keys():
        readers[name] = _bounded(readers[name])
    if model is Report:
        readers["started"] = _read_moment
    required = [
        field.name
        for field in dataclasses.fields(model)
        if field.default is field.default_factory is dataclasses.MISSING
    ]
    required += _ALSO_REQUIRED.get(model, ())

    def read(value: object) -> Any:
        if not isinstance(value, dict):
            raise _expected("an object", value)
        if model is Finding and "id" not in value:
            value = {**value, "id": str(value.get("summary"))}
        for name in required:
            if name not in value:
                raise _BadValue("is missing", f".{name}")
        known = {name: _at(name, readers[name], value[name]) for name in readers if name in value}
        return _consistent(model(**known))

    return read


def _bounded(read: _Reader) -> _Reader:
    def read_count(value: object) -> Any:
        result = read(value)
        if isinstance(result, int) and not 0 <= result <= MOST_TRIALS:
            raise _expected(f"a count from 0 to {MOST_TRIALS}", value)
        return result

    return read_count


def _consistent(value: object) -> object:
    if isinstance(value, Counts | Replay | Recheck) and value.failures > value.trials:
        raise _BadValue(f"has more failures ({value.failures}) than trials ({value.trials})")
    if isinstance(value, Shard) and not 1 <= value.index <= value.count:
        raise _BadValue(f"should be from 1 to {value.count}, not {value.index}", ".index")
    if isinstance(value, Entry) and value.settings.get("max_rate") is not None:
        _at("settings.max_rate", _read_float, value.settings["max_rate"])
    return value


def _read_tuple(item: _Reader, value: object) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise _expected("a list", value)
    return tuple(_at(index, item, element) for index, element in enumerate(value))


def _read_choice(choices: tuple[str, ...], value: object) -> object:
    if value not in choices:
        raise _expected("one of " + ", ".join(choices), value)
    return value


def _read_free_object(value: object) -> Any:
    if not isinstance(value, dict):
        raise _expected("an object", value)
    return _plain(value)


def _read_times(value: object) -> dict[int, int]:
    times = {}
    for key, trials in _read_free_object(value).items():
        digits = key.removeprefix("-")
        if not (digits.isdecimal() and len(digits) < 4 and int(digits) <= _LARGEST_TIME_BUCKET):
            raise _expected("keyed by small whole numbers", key)
        times[int(key)] = _at(key, _bounded(_read_int), trials)
    return times


def _read_moment(value: object) -> str:
    """Normalised to UTC, so that runs sort by this text."""
    try:
        moment = datetime.fromisoformat(_read_text(value))
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        raise _expected("a time like 2026-01-31T02:00:00Z", value) from None
    return moment.replace(tzinfo=None).isoformat(timespec="seconds") + "Z"


def _read_text(value: object) -> str:
    if not isinstance(value, str):
        raise _expected("text", value)
    return _valid_unicode(value)


def _read_int(value: object) -> int:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise _expected("a whole number", value)


def _read_float(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise _expected("a number", value)
    return value


def _read_bool(value: object) -> bool:
    if not isinstance(value, bool):
        raise _expected("true or false", value)
    return value
