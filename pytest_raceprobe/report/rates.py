"""Which of a test's rates mean the same from one run to the next."""

from typing import Literal

from pytest_raceprobe.report.model import Counts, Entry

# An "auto" search adapts to what it finds, so its provoked rate is never a basis.
Basis = Literal["natural", "random", "pinned"]

_NATURAL_SETTINGS = ("world_size", "start_method", "backend", "reuse", "isolate", "timeout")
_DECIDING_SETTINGS: dict[Basis, tuple[str, ...]] = {
    "natural": _NATURAL_SETTINGS,
    "random": (*_NATURAL_SETTINGS, "focus", "max_pause", "timing"),
    "pinned": (*_NATURAL_SETTINGS, "pauses", "timing"),
}


def steady_rates(entry: Entry) -> dict[Basis, Counts]:
    """The entry's counts that estimate a fixed rate, by basis."""
    rates: dict[Basis, Counts] = {}
    if entry.natural.trials:
        rates["natural"] = entry.natural
    jitter = entry.settings.get("jitter")
    if entry.provoked.trials and jitter in ("random", "pinned") and not entry.unreached:
        rates[jitter] = entry.provoked
    return rates


def changed_setting(before: Entry, after: Entry, basis: Basis) -> str | None:
    """The first setting that keeps two rates from being compared, in words."""
    if basis == "natural" and bool(before.warm_natural) != bool(after.warm_natural):
        old, new = ("warm" if entry.warm_natural else "cold" for entry in (before, after))
        return f"children were started {old}, now {new}"
    for key in _DECIDING_SETTINGS[basis]:
        if key in before.settings and key in after.settings:
            old, new = before.settings[key], after.settings[key]
            if _normal(old) != _normal(new):
                return "the pauses differ" if key == "pauses" else f"{key} was {old}, now {new}"
    return None


def _normal(setting: object) -> object:
    """A live run's tuples come back from JSON as lists; a list's order decides nothing here."""
    if isinstance(setting, list | tuple):
        return sorted(map(repr, setting)) or None
    return setting
