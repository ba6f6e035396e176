"""The one type for a pause, from the search to the agent to the token."""

from dataclasses import dataclass, fields
from typing import Any

from pytest_raceprobe import values
from pytest_raceprobe.errors import UsageError

MOST_PAUSES = 64


@dataclass(frozen=True, kw_only=True, repr=False)
class Pause:
    """Hold `actor` for `ms` milliseconds whenever it arrives `at` a site.

    `actor` is a name such as "rank1/serve#2", or a glob. `at` is a `jitter` label,
    "module::function::source text" for the moment before that line, or
    "module::function::<return>". `visit` picks one arrival, counted from 1. `until` names a site
    in the same way, and ends the pause once another actor has passed it. `on="cuda"` stalls the
    current stream and lets the thread go on.
    """

    actor: str
    at: str
    ms: float
    visit: int | None = None
    until: str | None = None
    on: str = "host"

    def __post_init__(self) -> None:
        __tracebackhide__ = True
        for name in ("actor", "at") if self.until is None else ("actor", "at", "until"):
            text = getattr(self, name)
            if not isinstance(text, str) or not text.strip():
                raise UsageError(f"Pause({name}=...) must be some text, not {text!r}")
        if type(self.ms) not in (int, float) or not 0 <= self.ms < 1e9:
            raise UsageError(f"Pause(ms=...) must be a number of milliseconds, not {self.ms!r}")
        if self.visit is not None:
            visit = values.read("Pause(visit=...)", self.visit, values.whole_number(1))
            object.__setattr__(self, "visit", visit)
        on = values.read("Pause(on=...)", self.on, values.one_of("host", "cuda"))
        object.__setattr__(self, "on", on)

    def given(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        pairs = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in pairs if value != field.default}

    def __repr__(self) -> str:
        return f"Pause({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


def pause_list(value: Any) -> tuple[Pause, ...]:
    pauses = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(pauses) > MOST_PAUSES or not all(isinstance(pause, Pause) for pause in pauses):
        raise values.BadValue(f"a list of up to {MOST_PAUSES} Pause(actor=..., at=..., ms=...)")
    return pauses
