"""The report model to and from JSON values. msgspec is imported by the first call."""

import math
from dataclasses import replace
from typing import Any

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report.model import FORMAT, Entry, Report
from pytest_raceprobe.report.stats import interval

NESTING_LIMIT = 32
ADVICE = "Give a file written by --race-json or `raceprobe merge`."


def entry_to_json(entry: Entry) -> dict[str, Any]:
    """Only exact builtin types and valid Unicode, as xdist's channel demands."""
    data = _to_json(entry)
    bounds = interval(entry.natural.failures, entry.natural.trials)
    data["natural"]["interval"] = list(bounds) if bounds else None
    leading = {key: data.pop(key) for key in ("nodeid", "outcome")}
    return {**leading, "trials": entry.trials, "failures": entry.failures, **data}


def report_to_json(report: Report) -> dict[str, Any]:
    header = _to_json(replace(report, tests=()))
    return {"format": FORMAT, **header, "tests": [entry_to_json(entry) for entry in report.tests]}


def entry_from_json(data: object) -> Entry:
    """Reads what `entry_to_json` gave in another process of this run."""
    import msgspec

    return msgspec.convert(data, Entry, str_keys=True)


def report_from_json(data: object, source: str = "the report") -> Report:
    """Reads parsed JSON. `source` names the file in messages. Unknown keys are ignored."""
    import msgspec

    from pytest_raceprobe.report.schema import ReportLimits

    if not isinstance(data, dict) or type(data.get("format")) is not int:
        raise UsageError(f'{source} is not a raceprobe report: it has no "format" number. {ADVICE}')
    if data["format"] > FORMAT:
        raise UsageError(
            f"{source} has format {data['format']}, which is newer than the format {FORMAT} that "
            "this version reads. Upgrade pytest-raceprobe."
        )
    try:
        valid = _valid_json(data)
        started = msgspec.convert(valid, ReportLimits, str_keys=True).started_in_utc()
        for finding in (one for test in valid["tests"] for one in test.get("findings", ())):
            finding.setdefault("id", finding.get("summary"))
        return msgspec.convert(valid | {"started": started}, Report, str_keys=True)
    except (msgspec.ValidationError, ValueError, OverflowError) as error:
        raise UsageError(f"{source} is not a valid raceprobe report: {error}.") from None


def _to_json(value: Entry | Report) -> dict[str, Any]:
    import msgspec

    data: dict[str, Any] = _valid_json(msgspec.to_builtins(value, str_keys=True, enc_hook=_builtin))
    return data


def _builtin(setting: object) -> object:
    """A marker's argument may be of any type, such as a path or NumPy's float."""
    return float(setting) if isinstance(setting, float) else str(setting)


def _valid_json(value: object, depth: int = 0) -> Any:
    """Spells out lone surrogates and drops infinities, which strict JSON readers refuse."""
    if depth > NESTING_LIMIT:
        raise ValueError(f"it nests deeper than the limit of {NESTING_LIMIT}")
    if isinstance(value, str):
        return value.encode("utf-8", "backslashreplace").decode()
    if isinstance(value, dict):
        return {_valid_json(key): _valid_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_valid_json(item, depth + 1) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
