"""What the options, a marker and the ini file add up to, for the run and for one test."""

import contextlib
import importlib.util
import math
import os
import re
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pytest_raceprobe import values
from pytest_raceprobe.config.options import PER_RUN, PER_TEST, PROBING_ALL
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.pause import Pause, pause_list
from pytest_raceprobe.model.target import Matching, Sought
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.values import failing_lateness

DEFAULT_TRIALS = 300
PINNED_TRIALS = 20
_MOST_TRIALS = 10**9  # that a report can hold


def _strategy_names(value: Any) -> tuple[str, ...]:
    from pytest_raceprobe.search.strategies import STRATEGIES

    return values.some_of(*(strategy.name for strategy in STRATEGIES))(value)


def _fault_names(value: Any) -> tuple[str, ...]:
    from pytest_raceprobe.search.strategies import FAULTS

    return values.some_of(*(fault.name for fault in FAULTS))(value)


def _timing(value: Any) -> str:
    """Read a word, or a time, which is kept as text in milliseconds."""
    with contextlib.suppress(values.BadValue):
        return values.one_of("warn", "fail")(value)
    with contextlib.suppress(values.BadValue):
        return f"{1000 * values.duration(value):.10g}ms"
    raise values.BadValue("'warn', 'fail' or a time above zero, such as '250ms' or '2s'")


def _isolate(value: Any) -> bool | Literal["auto"]:
    with contextlib.suppress(values.BadValue):
        return "auto" if str(value).strip().lower() == "auto" else values.boolean(value)
    raise values.BadValue("'auto', True or False")


def _warm(value: Any) -> bool | Literal["all"]:
    with contextlib.suppress(values.BadValue):
        return "all" if str(value).strip().lower() == "all" else values.boolean(value)
    raise values.BadValue("True, False or 'all'")


def _pattern(value: Any) -> re.Pattern[str]:
    if not isinstance(value, str | re.Pattern):
        raise values.BadValue("a regular expression")
    try:
        return re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise values.BadValue(f"a regular expression ({error})") from None


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "trials": values.whole_number(1, _MOST_TRIALS),
    "duration": values.duration,
    "stop_after": values.whole_number(1),
    "jitter": values.one_of("auto", "random", "off"),
    "focus": values.module_names,
    "max_pause": values.duration_or_zero,
    "timeout": values.duration,
    "max_rate": values.rate,
    "timing": _timing,
    "isolate": _isolate,
    "explain": values.duration_or_zero,
    "pauses": pause_list,
    "strategy": _strategy_names,
    "warm": _warm,
    "real_time": values.boolean,
    "interpreters": values.whole_number(1, _MOST_TRIALS),
    "faults": _fault_names,
    "gpus": values.whole_number(0),
    "spread": values.boolean,
    "match": _pattern,
}
_RUN_PARSERS: dict[str, Callable[[Any], Any]] = {
    "replay": Token.decode,
    "seed": values.whole_number(0),
    "budget": values.duration,
    "changed": values.git_ref,
    "shard": values.shard,
    "require_gpu": values.boolean,
    "on_failure": values.duration,
    "off": values.boolean,
    "fail": values.one_of("any", "new"),
}
# What a replay keeps of the marker: the conditions that the test needs, not how it's judged.
_KEPT_IN_REPLAY = ("timeout", "isolate", "gpus", "spread", "real_time")

Layer = Mapping[str, Any]


@dataclass(frozen=True)
class Settings:
    """How one test is probed."""

    trials: int | None = DEFAULT_TRIALS
    duration: float | None = None
    stop_after: int | None = None
    jitter: str = "auto"  # or "pinned", when there are pauses to replay
    focus: tuple[str, ...] = ()
    max_pause: float = 1.0
    timeout: float | None = None
    max_rate: float | None = None
    timing: str = "warn"
    isolate: bool | Literal["auto"] = "auto"
    explain: float = 60.0
    pauses: tuple[Pause, ...] = ()
    strategy: tuple[str, ...] = ()
    warm: bool | Literal["all"] = True
    real_time: bool = False
    interpreters: int = 1
    faults: tuple[str, ...] = ()
    gpus: int = 0
    spread: bool = True
    target: Sought | None = None
    replay: Token | None = None
    limits_pauses: bool = False  # max_pause was given, so it holds for pinned pauses too
    explains: bool = False  # failures are to be explained
    debug: Path | None = None
    fail: str = "any"

    def for_report(self) -> dict[str, Any]:
        names = ("jitter", "max_pause", "timeout", "max_rate", "timing")
        return {name: getattr(self, name) for name in names} | {
            "isolate": self.isolate is True,  # only that bears on the natural rate
            **({"warm": "all"} if self.warm == "all" else {}),
            **({"fail": "new"} if self.fail == "new" else {}),
            "focus": list(self.focus),
            "pauses": [pause.given() for pause in self.pauses],
        }


@dataclass(frozen=True)
class RunSettings:
    """The settings of the whole run, and the layers from which each test's are made."""

    seed: int
    options: Layer
    ini: Layer
    replay: Token | None = None
    budget: float | None = None
    junit: tuple[Path, ...] = ()  # --race-from
    changed: str | None = None
    history: Path | None = None
    json: Path | None = None
    html: Path | None = None
    markdown: Path | None = None
    baseline: Path | None = None
    debug: Path | None = None
    shard: tuple[int, int] | None = None
    require_gpu: bool = False
    on_failure: float | None = None
    off: bool = False
    fail: str = "any"
    probes_everything: bool = False

    @property
    def chooses_tests(self) -> bool:
        return bool(self.junit or self.changed)

    def for_test(
        self, marker: Layer, *, replay: Token | None = None, exit_first: bool = False
    ) -> Settings:
        given = {**self.ini, **marker}
        if replay is not None:
            given = {name: given[name] for name in _KEPT_IN_REPLAY if name in given}
            given["pauses"] = replay.pauses
            given |= {"isolate": True} if replay.isolate else {}
            given.setdefault("timeout", replay.timeout)
            given |= {"timing": "fail"} if replay.is_timing else {}
        given |= self.options
        if replay is not None or given.get("pauses"):
            given["jitter"] = "pinned"
            if "trials" not in marker and "trials" not in self.options:
                given.pop("trials", None)
            if given.pop("max_rate", None) is not None and "max_rate" in marker and not replay:
                raise UsageError(
                    "max_rate judges natural trials, and with pauses= none is natural: drop one"
                )
        if "trials" not in given:
            is_pinned = given.get("jitter") == "pinned"
            is_timed = "duration" in given or (self.budget is not None and not is_pinned)
            given["trials"] = None if is_timed else PINNED_TRIALS if is_pinned else DEFAULT_TRIALS
        if "max_rate" in given:
            given.setdefault("jitter", "off")
            given["stop_after"] = None
        # A known failure must not end the search for a new one.
        elif exit_first and "stop_after" not in self.options and self.fail == "any":
            given["stop_after"] = 1
        # A replay is explained only when that's asked for, as `raceprobe explain` does.
        searches = given.get("jitter", "auto") in ("auto", "random")
        is_asked = replay is not None and "explain" in self.options
        limits_pauses = "max_pause" in given
        # Lateness that is to fail the test has to be tried.
        if (
            Settings.max_pause
            < (seconds := failing_lateness(given.get("timing")) / 1000)
            < math.inf
        ):
            given.setdefault("max_pause", seconds)
        pattern = given.pop("match", None)
        return Settings(
            **given,
            target=pattern and Matching(pattern),
            replay=replay,
            limits_pauses=limits_pauses,
            explains=(searches or is_asked) and given.get("explain") != 0,
            debug=self.debug,
            fail=self.fail,
        )


def is_off(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a marker is `raceprobe(False)`."""
    return (args[0] if args else kwargs.get("trials")) is False


def read_marker(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Layer:
    given = values.bind_arguments("raceprobe", args, kwargs, list(_PARSERS))
    if given.get("trials") is False:
        given = {**given, "trials": None}  # what that means is for `is_off` to say
    return {
        name: values.read(f"raceprobe({name}=...)", value, _PARSERS[name])
        for name, value in given.items()
        if value is not None
    }


def read_run(
    option: Callable[[str], Any], folder: Path, ini: Callable[[str], Any], ini_folder: Path
) -> RunSettings:
    """`option` and `ini` look up a key such as race_trials, and give None where it's not set.
    Paths start from their folders, and are made absolute since a test may change directory."""
    options, from_ini = {}, {}
    run: dict[str, Any] = {}
    for entry in PER_TEST:
        read = values.boolean if entry.name == "warm_all" else _PARSERS[entry.name]
        if (value := option(entry.key)) is not None:
            options[entry.name] = values.read(entry.flag, value, read)
        if (value := ini(entry.key)) not in (None, ""):
            from_ini[entry.name] = values.read(entry.key, value, read)
    _merge_warm_all(options, "--race-warm-all and --race-no-warm")
    _merge_warm_all(from_ini, "race_warm_all = true and race_warm = false")
    for entry in PER_RUN:
        parse = _RUN_PARSERS.get(entry.name)
        path_in = values.path_in if entry.name in ("from", "history") else values.file_in
        if entry.name == "from":
            given = option(entry.key)
            paths = given if isinstance(given, list) else [] if given is None else [given]
            run["junit"] = tuple(values.read(entry.flag, one, path_in(folder)) for one in paths)
        elif (value := option(entry.key)) is not None:
            run[entry.name] = values.read(entry.flag, value, parse or path_in(folder))
        elif (value := ini(entry.key)) not in (None, ""):
            run[entry.name] = values.read(entry.key, value, parse or path_in(ini_folder))
    if "shard" in run and "seed" not in run:
        raise UsageError("--race-shard needs --race-seed=N, with the same N in every shard")
    if run.get("fail") == "new" and "history" not in run:
        raise UsageError(
            "--race-fail=new needs --race-history=FOLDER, whose reports say what is known"
        )
    for name in ("replay", "baseline", "from") if run.get("off") else ():
        if option(f"race_{name}") is not None:
            raise UsageError(f"--race-off would leave --race-{name} undone: drop one")
    run.setdefault("seed", secrets.randbelow(1_000_000))
    is_asked = any(option(f"race_{name}") is not None for name in PROBING_ALL)
    run["probes_everything"] = is_asked and "replay" not in run
    return RunSettings(options=options, ini=from_ini, **run)


def _merge_warm_all(layer: dict[str, Any], both: str) -> None:
    if layer.pop("warm_all", False):
        if layer.get("warm") is False:
            raise UsageError(f"{both} contradict each other: drop one")
        layer["warm"] = "all"


def locate_focus(names: Sequence[str]) -> list[str]:
    """The files and folders of the `focus` modules."""
    places: list[str] = []
    for name in names:
        try:
            spec = importlib.util.find_spec(name)
        except Exception:  # it imports the parent packages, which may raise anything
            spec = None
        if spec is None:
            raise UsageError(
                f"focus names {name!r}, which can't be imported. "
                f"Give a module's dotted name.{values.suggest(name, list(sys.modules))}"
            )
        file = getattr(sys.modules.get(name), "__file__", None) or spec.origin or ""
        if spec.submodule_search_locations:
            places += [os.path.abspath(path) + os.sep for path in spec.submodule_search_locations]
        elif file.endswith(".py"):
            places.append(os.path.abspath(file))
        else:
            raise UsageError(f"focus names {name!r}, which has no Python source to pause in")
    return places
