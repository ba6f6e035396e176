"""The pytest plugin. All of it but this file is imported only once a run turns out to need it."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_raceprobe.options import PER_RUN, PER_TEST, add_options

if TYPE_CHECKING:
    from pytest_raceprobe.plugin.run import Run
    from pytest_raceprobe.ranks.api import Ranks

_MARKERS = {
    "raceprobe": "raceprobe(trials=300, duration=, stop_after=, jitter=, focus=, max_pause=, "
    "timeout=, max_rate=, timing=, isolate=, explain=, pauses=, gpus=, spread=): "
    "repeat this test with seeded pauses, and report how often it fails and why",
    "ranks": "ranks(world_size=2, start_method='forkserver', backend=, group_timeout=, gpus=, "
    "initializer=, reuse=): the processes for the ranks fixture, or to run the test's body",
    "repeat": "repeat(n): raceprobe(n, jitter='off')",
}
# A replay is of one finding and a shard of one job, so neither belongs in a file.
_NOT_IN_INI = ("replay", "shard")
_RUN = pytest.StashKey["Run"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("raceprobe", "finding races (raceprobe)").addoption)
    for option in (*PER_TEST, *PER_RUN):
        if option.name not in _NOT_IN_INI:
            parser.addini(option.key, f"default for {option.flag}", default=None)


def _markers(config: pytest.Config) -> list[str]:
    has_repeat = any(map(config.pluginmanager.has_plugin, ("repeat", "pytest_repeat")))
    return [name for name in _MARKERS if name != "repeat" or not has_repeat]


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for name in _markers(config):
        config.addinivalue_line("markers", _MARKERS[name])
    has_options = any(config.getoption(option.key) is not None for option in (*PER_TEST, *PER_RUN))
    if has_options or config.getoption("dist", "no") != "no" or _is_in_a_trial():
        _activate(config)


def _is_in_a_trial() -> bool:
    return getattr(sys.modules.get("pytest_raceprobe.agent.state"), "probe", None) is not None


def _activate(config: pytest.Config) -> "Run":
    if _RUN not in config.stash:
        from pytest_raceprobe.plugin import internals

        internals.stop_rewriting("pytest_raceprobe", config)
        from pytest_raceprobe.plugin.run import Run

        config.stash[_RUN] = Run(config, has_repeat_alias="repeat" in _markers(config))
        config.pluginmanager.register(config.stash[_RUN], "raceprobe-run")
    return config.stash[_RUN]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (marker := metafunc.definition.get_closest_marker("ranks")) is not None:
        from pytest_raceprobe.plugin.rank_parameters import parametrize

        parametrize(metafunc, marker)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """By now every other plugin has selected, marked and ordered the items, --lf included."""
    if isinstance(sys.exception(), pytest.UsageError | KeyboardInterrupt):
        return  # pytest calls this on its way out, too
    config = session.config
    names = _markers(config)
    if _RUN in config.stash or any(
        "ranks" in getattr(item, "fixturenames", ())
        or any(marker.name in names for marker in item.iter_markers())
        for item in session.items
    ):
        _activate(config).select(session)


@pytest.fixture
def ranks(request: pytest.FixtureRequest) -> Iterator["Ranks"]:
    """Starts processes as the test's `ranks` marker says: ranks.spawn(fn), ranks.python(source)."""
    __tracebackhide__ = True
    with _activate(request.config).open_ranks(request.node) as opened:
        yield opened
