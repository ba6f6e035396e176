"""The replay token: a schedule as one word that a user can paste."""

import base64
import json
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from pytest_raceprobe import values
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.kill import Kill
from pytest_raceprobe.model.pause import PastLimit, Pause, check_glob, pause_list
from pytest_raceprobe.model.schedule import Recording, Schedule
from pytest_raceprobe.model.short_read import ShortRead
from pytest_raceprobe.model.wall_clock import WallClock

_PREFIX = "rp1."
_LARGEST_TOKEN = 200_000
# Far above real use, since a token may come from anybody's report.
_LONGEST_MS, _LONGEST_SWITCH_INTERVAL, _LONGEST_TIMEOUT = 3_600_000, 1.0, 24 * 3600.0
_CONDITION_TYPES = {
    "hash_seed": dict,
    "random_seed": int,
    "port_taken": int,
    "short_read": dict,
    "wall_clock": dict,
}
_OWN_FIELDS = ("test", "timeout", "isolate", "is_timing", "after")


@dataclass(frozen=True)
class Token:
    """All that a replay needs beyond the test itself."""

    test: str
    schedule: Schedule = field(default_factory=Schedule)
    timeout: float | None = None  # a replay of a hang has no passing trial to learn one from
    isolate: bool = False
    is_timing: bool = False  # it replays a timing finding, which then fails the test
    after: Sequence[str] = ()  # the ids of the tests that must run first, in the same process

    @property
    def pauses(self) -> tuple[Pause, ...]:
        return self.schedule.pauses

    def encode(self) -> str:
        own = {name: getattr(self, name) for name in _OWN_FIELDS}
        pauses = tuple(replace(one, ms=one.ms and min(one.ms, _LONGEST_MS)) for one in self.pauses)
        schedule = replace(self.schedule.portable(), pauses=pauses)
        data = {name: value for name, value in own.items() if value} | schedule.plain()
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
            data = {**json.loads(inflater.decompress(packed, _LARGEST_TOKEN))}
            if not inflater.eof or inflater.unused_data:
                raise ValueError("no checksum at its end")
            own = {name: data.pop(name) for name in _OWN_FIELDS if name in data}
            token = cls(schedule=Schedule.from_plain(data), **own)
            token._check()
        except PastLimit as error:
            raise UsageError(f"this replay token is refused: {error}") from None
        except (
            *(ValueError, TypeError, KeyError, OverflowError, RecursionError),
            *(zlib.error, UsageError, values.BadValue),
        ):
            raise UsageError(
                "this replay token is cut short or damaged: copy the whole of it again"
            ) from None
        return replace(token, after=tuple(token.after))

    def _check(self) -> None:
        schedule = self.schedule
        pause_list(schedule.pauses)
        times = (schedule.switch_interval, schedule.patience, self.timeout)
        amounts = [schedule.budget or 0]
        if (scatter := schedule.scatter) is not None:
            amounts += [scatter.chance, scatter.shortest_ms, scatter.longest_ms, scatter.seed]
        if not (
            isinstance(self.test, str)
            and all(time is None or (_is_amount(time) and time > 0) for time in times)
            and all(map(_is_amount, amounts))
            and (scatter is None or (isinstance(scatter.actor, str) and type(scatter.seed) is int))
            and schedule.records in get_args(Recording)
            and isinstance(schedule.conditions, dict)
            and all(_is_condition(*pair) for pair in schedule.conditions.items())
            and isinstance(schedule.one_cpu, bool)
            and isinstance(self.isolate, bool)
            and isinstance(self.is_timing, bool)
            and isinstance(self.after, list | tuple)
            and all(isinstance(test, str) for test in self.after)
            and schedule == schedule.portable()
        ):
            raise ValueError("a field of the wrong type")
        lengths = [pause.ms or 0 for pause in schedule.pauses]
        lengths += [1000 * (schedule.budget or 0), 1000 * (schedule.patience or 0)]
        if scatter is not None:
            lengths += [scatter.shortest_ms, scatter.longest_ms]
            check_glob("its actor", scatter.actor)
        if max(lengths) > _LONGEST_MS:
            raise PastLimit(f"it pauses for {max(lengths) / 1000:,.0f} s, and the limit is an hour")
        if (schedule.switch_interval or 0) > _LONGEST_SWITCH_INTERVAL:
            raise PastLimit(f"its thread switch interval is over {_LONGEST_SWITCH_INTERVAL:g} s")
        if (self.timeout or 0) > _LONGEST_TIMEOUT:
            raise PastLimit(f"its time limit is over {_LONGEST_TIMEOUT / 3600:g} hours")


def _is_condition(kind: str, value: object) -> bool:
    if kind == "killed":
        return isinstance(value, list) and bool(Kill.from_plain(value))
    if kind == "short_read":
        ShortRead.from_plain(value)
    if kind == "wall_clock":
        WallClock.from_plain(value)
    numbers = list(value.values()) if isinstance(value, dict) else [value]
    return type(value) is _CONDITION_TYPES[kind] and all(
        type(number) is int and 0 <= number < 2**32 for number in numbers
    )


def _is_amount(value: float) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
