"""A pinned pause, and the replay token that carries some."""

import base64
import json
import math
import re
import zlib
from dataclasses import asdict, dataclass, fields
from typing import Any

from pytest_raceprobe import values
from pytest_raceprobe.agent.shared_state import MAX_GATES
from pytest_raceprobe.errors import UsageError

_PREFIX = "rp1."
_LARGEST_TOKEN = 200_000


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
    if len(pauses) > MAX_GATES or not all(isinstance(pause, Pause) for pause in pauses):
        raise values.BadValue(f"a list of up to {MAX_GATES} Pause(actor=..., at=..., ms=...)")
    return pauses


@dataclass(frozen=True)
class Token:
    """All that a replay needs beyond the test itself."""

    test: str
    pauses: tuple[Pause, ...] = ()
    switch_interval: float | None = None
    one_cpu: bool = False
    timeout: float | None = None  # a replay of a hang has no passing trial to learn one from
    isolate: bool = False

    def encode(self) -> str:
        data = {name: value for name, value in asdict(self).items() if value}
        data["pauses"] = [pause.given() for pause in self.pauses]
        packed = zlib.compress(json.dumps(data, separators=(",", ":")).encode(), 9)
        return _PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str) -> "Token":
        text = "".join(text.split())  # a terminal or a CI log may have wrapped it
        if not text.startswith(_PREFIX):
            is_newer = re.match(r"rp[1-9]\d*\.", text) is not None
            raise UsageError(
                "this replay token is from a newer pytest-raceprobe: upgrade it"
                if is_newer
                else f"{text[:40]!r} isn't a replay token: one starts with {_PREFIX!r}"
            )
        try:
            body = text.removeprefix(_PREFIX)
            packed = base64.b64decode(body + "=" * (-len(body) % 4), b"-_", validate=True)
            inflater = zlib.decompressobj()
            data = json.loads(inflater.decompress(packed, _LARGEST_TOKEN))
            if not inflater.eof or inflater.unused_data:
                raise ValueError("no checksum at its end")
            token = cls(**{**data, "pauses": pause_list([Pause(**one) for one in data["pauses"]])})
            token._check()
        except (
            *(ValueError, TypeError, KeyError, RecursionError),
            *(zlib.error, UsageError, values.BadValue),
        ):
            raise UsageError(
                "this replay token is cut short or damaged: copy the whole of it again"
            ) from None
        return token

    def _check(self) -> None:
        times = [time for time in (self.switch_interval, self.timeout) if time is not None]
        if not (
            isinstance(self.test, str)
            and all(type(time) in (int, float) and 0 < time < math.inf for time in times)
            and isinstance(self.one_cpu, bool)
            and isinstance(self.isolate, bool)
        ):
            raise ValueError("a field of the wrong type")
