"""Describes the calls that read the time, and the libraries that take the clock over."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from time import CLOCK_MONOTONIC, CLOCK_REALTIME
from time import time as shared_time
from time import time_ns as shared_time_ns
from types import BuiltinFunctionType, FunctionType
from typing import Any

from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.agent.timing import timekeeping
from pytest_raceprobe.system.attributes import own_attributes
from pytest_raceprobe.system.unpatched import time

Original = Callable[..., Any]
Offset = Callable[..., float]
# They run as the monotonic one does, from another start. The rest count CPU time.
_OTHER_WALL_CLOCKS = [
    getattr(time, f"CLOCK_{name}", None) for name in ("BOOTTIME", "MONOTONIC_RAW", "TAI", "UPTIME")
]


def install(host: Host) -> None:
    host.own_clock(_mocked_clock)
    host.event_loops("asyncio", "trio", "anyio", "uvloop")
    travel = "it has a clock of its own, from time-machine"

    def stand_back() -> None:
        """time-machine changes the same functions in place, and takes them as it's imported."""
        host.keep_real_time(travel)
        timekeeping.restore_clocks()

    freeze = partial(host.keep_real_time, "it has a clock of its own, from freezegun")
    host.wrap("freezegun.api", "_freeze_time.start", partial(_after, freeze))
    for name in ("patch", "patch_if_needed"):
        host.wrap("_time_machine", name, partial(_after, stand_back), optional=True)
    host.probe.patches.before_import("_time_machine", stand_back)
    travels = vars(sys.modules.get("time_machine", sys))
    if travels.get("traveller_stack") or travels.get("coordinates_stack"):
        stand_back()
        return
    for name in ("monotonic", "perf_counter"):
        host.clock("time", name, _seconds)
        host.clock("time", f"{name}_ns", _nanoseconds)
    host.clock("time", "time", lambda _, offset: _date(offset), is_date=True)
    host.clock("time", "time_ns", _date_in_nanoseconds, is_date=True)
    host.clock("time", "clock_gettime", partial(_named_clock, _seconds))
    host.clock("time", "clock_gettime_ns", partial(_named_clock, _nanoseconds))
    host.clock("os", "times", _process_times)
    for name in ("localtime", "gmtime", "ctime"):
        host.clock("time", name, _calendar, is_date=True)
    host.clock("time", "asctime", _in_words, is_date=True)
    host.clock("time", "strftime", _formatted, is_date=True)
    for name in ("now", "utcnow"):
        host.clock("_datetime", f"datetime.{name}", _datetime, is_date=True)
    if sys.version_info >= (3, 14):  # before, it calls time.time
        host.clock("_datetime", "date.today", _today, is_date=True)


def _mocked_clock() -> str | None:
    """A wrapper that passes the call on, as one that looks for blocking calls does, is no clock."""
    for name in ("time", "monotonic", "sleep"):
        function = vars(sys.modules["time"]).get(name)
        while (inner := own_attributes(function).get("__wrapped__")) is not None:
            function = inner
        is_mock = name != "sleep" or type(function) is not FunctionType
        if type(function) is not BuiltinFunctionType and is_mock:
            return f"it has a clock of its own: time.{name} has been replaced"
    return None


def _after(prepare: Callable[[], None], start: Original, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    prepare()
    return start(*args, **kwargs)


def _seconds(read: Original, offset: Offset) -> Any:
    return (seconds := read()) + offset(seconds)


def _nanoseconds(read: Original, offset: Offset) -> Any:
    seconds = (nanoseconds := read()) / 1e9
    return round(1e9 * (seconds + ahead)) if (ahead := offset(seconds)) else nanoseconds


def _date(offset: Offset) -> float:
    wall: float = time.time()
    return wall + offset(wall)


def _date_in_nanoseconds(read: Original, offset: Offset) -> Any:
    wall = read()
    return wall + round(1e9 * offset(wall / 1e9))


def _named_clock(shifted: Original, read: Original, offset: Offset, clock: int, /) -> Any:
    if clock == CLOCK_MONOTONIC:
        return shifted(partial(read, clock), offset)
    if clock == CLOCK_REALTIME:  # as time.time, which a fault may have turned
        return shared_time_ns() if shifted is _nanoseconds else shared_time()
    is_of_the_wall = clock in _OTHER_WALL_CLOCKS
    return shifted(partial(read, clock), lambda _: offset()) if is_of_the_wall else read(clock)


def _process_times(read: Original, offset: Offset) -> Any:
    times = read()
    return type(times)((*times[:4], times.elapsed + offset()))


def _in_words(asctime: Original, offset: Offset, /, *when: Any) -> Any:
    return asctime(*when or [time.localtime(_date(offset))])


def _calendar(convert: Original, offset: Offset, seconds: float | None = None, /) -> Any:
    return convert(_date(offset) if seconds is None else seconds)


def _formatted(strftime: Original, offset: Offset, layout: str, /, *when: Any) -> Any:
    return strftime(layout, *when or [time.localtime(_date(offset))])


def _datetime(now: Original, offset: Offset, /, *args: Any, **kwargs: Any) -> Any:
    native, value = sys.modules["_datetime"], now(*args, **kwargs)
    aware = native.datetime.replace(value, tzinfo=native.UTC) if now.__name__ == "utcnow" else value
    ahead = native.timedelta(seconds=offset(native.datetime.timestamp(aware)))
    return value + ahead if ahead else value


def _today(today: Any, offset: Offset) -> Any:
    return today.__self__.fromtimestamp(_date(offset))
