"""The one type for a pause, from the search to the agent to the token."""

from dataclasses import dataclass, fields
from typing import Any

from pytest_raceprobe import values
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.sites import ENDINGS, IDLE, split_native

MOST_PAUSES = 64
# Far above real use. Matching takes time, and a token may come from anybody's report.
_MOST_STARS, _LONGEST_GLOB, _LAST_VISIT = 16, 1000, 10**9


class PastLimit(UsageError):
    """A value that is well formed, but past a stated limit."""


def check_glob(what: str, glob: str) -> None:
    if len(glob) > _LONGEST_GLOB or glob.replace("[*]", "").count("*") > _MOST_STARS:
        raise PastLimit(f"{what} may have {_LONGEST_GLOB:,} characters, and {_MOST_STARS} stars")


@dataclass(frozen=True, kw_only=True, repr=False)
class Pause:
    """Hold `actor` whenever it arrives `at` a site: `until` another has passed one, or for `ms`.

    `actor` is a name such as "rank1/serve#2", or a glob. `at` is a `jitter` label,
    "module::function::source text" for the moment before that line, or
    "module::function::<return>". `visit` picks one arrival, counted from 1.

    `until` names a site in the same way; `by` and `until_visit` say who must pass it, and when.
    Without `ms`, the wait also ends once nobody else can go on, and whoever passes `until` then
    gives way. `until="<idle>"` only gives way. `on="cuda"` stalls the current stream for `ms` and
    lets the thread go on. `on="collective"` makes its next asynchronous gloo collective finish `ms`
    late, unless that is waited for.

    A native thread is held `at` a moment, such as "<native woken>", each time that it comes. After
    a line's site, that holds from when its process comes to the line, and `visit` is the line's.
    `until="<exit>"` waits for the process in `by` to be gone, and "<shutdown>" for its interpreter
    to stop.
    """

    actor: str
    at: str
    ms: float | None = None
    visit: int | None = None
    until: str | None = None
    by: str | None = None
    until_visit: int | None = None
    on: str = "host"

    def __post_init__(self) -> None:
        __tracebackhide__ = True
        for name in ("actor", "at", "until", "by"):
            text = getattr(self, name)
            is_absent = text is None and name in ("until", "by")
            if not is_absent and not (isinstance(text, str) and text.strip()):
                raise UsageError(f"Pause({name}=...) must be some text, not {text!r}")
        for name, glob in (("actor", self.actor), ("by", self.by or "")):
            check_glob(f"Pause({name}=...)", glob)
        for name in ("visit", "until_visit"):
            if (given := getattr(self, name)) is not None:
                visit = values.read(
                    f"Pause({name}=...)", given, values.whole_number(1, _LAST_VISIT)
                )
                object.__setattr__(self, name, visit)
        on = values.read("Pause(on=...)", self.on, values.one_of("host", "cuda", "collective"))
        object.__setattr__(self, "on", on)
        if self.ms is None:
            if self.until is None or on != "host":
                needed = "ms=... or until=..." if on == "host" else f"ms=... with on={on!r}"
                raise UsageError(f"a Pause needs {needed}")
        elif type(self.ms) not in (int, float) or not 0 <= self.ms < 1e9:
            raise UsageError(f"Pause(ms=...) must be a number of milliseconds, not {self.ms!r}")
        if not self.is_order and (self.by or self.until_visit):
            raise UsageError("Pause(by=..., until_visit=...) need a site in until=...")
        if self.until in ENDINGS and not self.by:
            raise UsageError(f"Pause(until={self.until!r}) needs the process that ends, in by=...")
        if self.is_native and on != "host":
            raise UsageError(f"Pause(on={on!r}) needs a line of Python in at=...")
        if split_native(self.until or "")[0]:
            raise UsageError(
                "Pause(until=...) can't wait for a native thread: name a line or an exit"
            )

    @property
    def is_native(self) -> bool:
        """Whether it holds a thread that native code has started."""
        return bool(split_native(self.at)[0])

    @property
    def is_order(self) -> bool:
        """Whether it waits for another actor to pass a site."""
        return self.until not in (None, IDLE)

    @property
    def kind(self) -> str:
        """That of its waits in a trace."""
        if self.on != "host":
            return self.on
        return "order" if self.is_order else "give way" if self.until else "sleep"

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
