"""The table of settings, shared by pytest's command line, its ini file and `raceprobe run`."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

FINDINGS_CACHE_KEY = "raceprobe/findings"  # in pytest's cache, for --lf
PROBING_ALL = ("trials", "duration", "budget", "from", "changed")  # of the selected tests
PROBING_UNMARKED = (*PROBING_ALL, "replay", "baseline")


class Option(NamedTuple):
    """One setting: its flag, its ini key and its line of help."""

    name: str
    metavar: str | None  # None for a switch
    help: str
    negated: bool = False
    words: tuple[str, ...] = ()  # that a switch may be given after `=`

    @property
    def flag(self) -> str:
        return f"--race-{'no-' if self.negated else ''}{self.name.replace('_', '-')}"

    @property
    def key(self) -> str:
        """Its attribute after parsing, and its ini key."""
        return f"race_{self.name}"


PER_TEST = (
    Option("trials", "N", "probe every selected test with N trials (default 300)"),
    Option("duration", "TIME", "probe every selected test for TIME: 30, 90s, 10m, 1h"),
    Option("stop_after", "N", "stop a test's trials at N failures (-x implies 1)"),
    Option("match", "REGEX", "go after the failure whose 'ExceptionType: message' has this"),
    Option("jitter", "MODE", "auto: search (default); random: seeded sleeps; off: only repeat"),
    Option("focus", "MODULES", "pause only in the test's file and these modules or packages"),
    Option("max_pause", "TIME", "for how long actors may be held in one trial (default 1s)"),
    Option("timeout", "TIME", "limit per trial (default: pytest-timeout's, else learned)"),
    Option("max_rate", "RATE", "fail only if the natural rate is surely above RATE: 0.02, 2%%"),
    Option(
        "timing", "MODE", "on a lost timeout: warn (default), fail, or fail under a lateness: 250ms"
    ),
    Option(
        "isolate",
        None,
        "run every trial in a copy of pytest's process. With =auto, the default, only provoked "
        "ones; with =false, none",
        words=("auto", "true", "false"),
    ),
    Option("explain", "TIME", "time per test to search for causes (default 60s; 0 skips it)"),
    Option("strategy", "NAMES", "search with these strategies alone, such as reverse,starve"),
    Option("warm", None, "start the test's own spawn children cold in every trial", negated=True),
    Option("warm_all", None, "start them warm in natural trials too, for a quick rate"),
    Option("real_time", None, "don't skip idle time in provoked trials"),
    Option("interpreters", "N", "share the trials among N new interpreters, for N hash seeds"),
    Option("faults", "NAMES", "also provoke with these: ports, kill, clock, reads"),
    Option("gpus", "N", "lease N GPUs for each probed test"),
    Option("spread", None, "keep each test's trials on one xdist worker", negated=True),
)
PER_RUN = (
    Option("on_failure", "TIME", "run as usual, then probe the tests that failed, for TIME in all"),
    Option("off", None, "run every test once and unprobed, whatever its marker"),
    Option("fail", "MODE", "any (default), or new: what --race-history knows fails no test"),
    Option("replay", "TOKEN", "run a finding's pauses again, in every trial"),
    Option("seed", "N", "seed of the pauses (default: a new one, which is printed)"),
    Option("budget", "TIME", "probe every selected test, sharing TIME among them"),
    Option("from", "PATH", "probe only what failed or was rerun in this JUnit XML file or folder"),
    Option(
        "changed", "REF", "probe only the tests edited since this git ref, or that run edited code"
    ),
    Option("history", "PATH", "a folder of earlier reports: replay their findings, mark new ones"),
    Option("json", "PATH", "write a JSON report"),
    Option("html", "PATH", "write a self-contained HTML report"),
    Option("markdown", "PATH", "append a Markdown report, fit for a GitHub step summary"),
    Option("debug", "PATH", "append a line of JSON for each run: what it tried, what came of it"),
    Option("baseline", "PATH", "compare with this JSON report, and run its replays first"),
    Option("shard", "I/N", "run the I-th of N shares of each test's trials (needs --race-seed)"),
    Option("require_gpu", None, "fail, and don't skip, a test that has too few GPUs"),
)


# The headings of --help, with their options. Any other option goes under the last.
_GROUPS = {
    "start here": ("trials", "on_failure", "from", "replay"),
    "which tests, and for how long": (
        "changed",
        "match",
        "budget",
        "duration",
        "stop_after",
        "off",
    ),
    "what fails a test": ("timeout", "timing", "max_rate", "fail"),
    "reports and earlier runs": ("html", "markdown", "json", "baseline", "history", "debug"),
    "workers, shards and GPUs": ("shard", "spread", "gpus", "require_gpu"),
    "how it searches": ("faults", "seed", "explain"),
}


def add_grouped_options(group: Callable[[str], Callable[..., Any]]) -> None:
    """`group` is given a heading, and returns argparse's add_argument or pytest's addoption."""
    left = {option.name: option for option in (*PER_TEST, *PER_RUN)}
    for heading, names in _GROUPS.items():
        add = group(heading)
        _add([left.pop(name) for name in names], add)
    _add(left.values(), add)


def _add(options: Iterable[Option], add: Callable[..., Any]) -> None:
    """Values are read later, as text."""
    for option in options:
        how: dict[str, Any] = {"metavar": option.metavar}
        if option.metavar is None:
            how = {"action": "store_const", "const": not option.negated}
        elif option.name in ("focus", "from"):
            how["action"] = "append"
        add(option.flag, dest=option.key, default=None, help=option.help, **how)
        # Each is a flag of its own, since a switch that took a value would take the next path too.
        for word in option.words:
            flags = [f"{option.flag}={spelling}" for spelling in (word, word.title())]
            add(*flags, dest=option.key, action="store_const", const=word, help=argparse.SUPPRESS)
