"""The pytest plugin. All of it but this file is imported only once a run turns out to need it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_raceprobe.config.options import (
    FINDINGS_CACHE_KEY,
    PER_RUN,
    PER_TEST,
    PROBING_UNMARKED,
    add_grouped_options,
)

if TYPE_CHECKING:
    from pytest_raceprobe.plugin.run import Run
    from pytest_raceprobe.ranks.api import Ranks

_MARKERS = {
    "raceprobe": "raceprobe(trials=300, duration=, stop_after=, jitter=, focus=, max_pause=, "
    "timeout=, max_rate=, timing=, isolate=, explain=, pauses=, strategy=, warm=, real_time=, "
    "interpreters=, faults=, gpus=, spread=, match=): "
    "repeat this test with seeded pauses, and report how often it fails and why. "
    "raceprobe(False) runs it once",
    "ranks": "ranks(world_size=2, start_method='forkserver', backend=, group_timeout=, gpus=, "
    "initializer=, reuse=): the processes for the ranks fixture, or to run the test's body",
    "repeat": "repeat(n): raceprobe(n, jitter='off')",
}
# These are of one finding or one job, so none belongs in a file.
_NOT_IN_INI = ("replay", "shard", "from", "changed", "off")
_ONLY_TEST = "RACEPROBE_ONLY_TEST"  # as in agent.session.environ, which most runs never import
_SIDE_SESSION = "raceprobe-side-session"
PROBER, _RECORDING = "raceprobe-prober", "raceprobe-recording"
ASSIGNMENT_VARIABLE, FAILED_RUN_VARIABLE = "RACEPROBE_ASSIGNMENT", "RACEPROBE_FAILED_RUN"
_RUN = pytest.StashKey["Run"]()
# The environment and sys.path, before any of the project's code has changed them.
AT_START = pytest.StashKey[tuple[dict[str, str], list[str]]]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    if (folder := os.environ.pop(FAILED_RUN_VARIABLE, None)) is not None:
        from pytest_raceprobe.plugin.on_failure.prober import Prober

        pluginmanager.register(Prober(folder, _activate), PROBER)
    if (folder := os.environ.get(ASSIGNMENT_VARIABLE)) is not None:
        from pytest_raceprobe.plugin.worker import file_guard

        file_guard.of(folder).put_up()  # in our first hook, before any conftest or output is opened
    add_grouped_options(lambda heading: parser.getgroup(f"raceprobe, {heading}").addoption)
    for option in (*PER_TEST, *PER_RUN):
        if option.name not in _NOT_IN_INI:
            parser.addini(option.key, f"default for {option.flag}", default=None)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    early_config.stash[AT_START] = dict(os.environ), list(sys.path)
    # Added before any conftest's clean-up, so that it comes after them.
    early_config.add_cleanup(lambda: _probe_failures(early_config))


def _markers(config: pytest.Config) -> list[str]:
    has_repeat = any(map(config.pluginmanager.has_plugin, ("repeat", "pytest_repeat")))
    return [name for name in _MARKERS if name != "repeat" or not has_repeat]


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for name in _markers(config):
        config.addinivalue_line("markers", _MARKERS[name])
    given = {one.name for one in (*PER_TEST, *PER_RUN) if config.getoption(one.key) is not None}
    is_recorded = "off" not in given and _record_failures(config)
    is_plain = "off" in given or (is_recorded and given.isdisjoint(PROBING_UNMARKED))
    has_findings = config.getoption("lf", False) and config.cache.get(FINDINGS_CACHE_KEY, {})
    if (given and not is_plain) or (has_findings and "off" not in given):
        _prepare_to_probe(config)
    elif (
        given - {"off", "on_failure"} or config.getoption("dist", "no") != "no" or _is_in_a_trial()
    ):
        _activate(config)


def _record_failures(config: pytest.Config) -> bool:
    """Begin to, and return True, if they are to be probed afterwards."""
    where, time = "--race-on-failure", config.getoption("race_on_failure")
    if time is None:
        try:
            where, time = "race_on_failure", config.getini("race_on_failure") or None
        except (TypeError, pytest.UsageError):
            raise pytest.UsageError('race_on_failure must be text, such as "5m"') from None
    is_ours = ASSIGNMENT_VARIABLE in os.environ or config.pluginmanager.has_plugin(PROBER)
    if time is None or is_ours or _is_in_a_trial():
        return False
    from pytest_raceprobe import errors, values
    from pytest_raceprobe.plugin.on_failure.recording import Attempts, Recording

    try:
        seconds = values.read(where, time, values.duration)
    except errors.UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(Attempts(), "raceprobe-attempts")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recording(seconds), _RECORDING)
    if AT_START not in config.stash:  # a conftest has loaded this plugin
        config.add_cleanup(lambda: _probe_failures(config))
    return True


def _probe_failures(config: pytest.Config) -> None:
    recording = config.pluginmanager.get_plugin(_RECORDING)
    if recording is not None and recording.failures and not recording.was_stopped:
        with _importing_quickly(config):
            from pytest_raceprobe.plugin.on_failure.afterwards import probe_failures

        probe_failures(config, recording, config.stash.get(_RUN, None))


def _is_in_a_trial() -> bool:
    return (
        getattr(sys.modules.get("pytest_raceprobe.agent.session.state"), "probe", None) is not None
    )


@contextlib.contextmanager
def _importing_quickly(config: pytest.Config) -> Iterator[None]:
    from pytest_raceprobe.plugin import internals
    from pytest_raceprobe.system.collector import collector_paused

    with internals.importing("pytest_raceprobe", config), collector_paused():
        yield


def _activate(config: pytest.Config) -> "Run":
    if _RUN not in config.stash:
        with _importing_quickly(config):
            from pytest_raceprobe.plugin.earlier import elsewhere, watching
            from pytest_raceprobe.plugin.run import Run
            from pytest_raceprobe.plugin.worker import assignment
            from pytest_raceprobe.plugin.worker.side_session import SideSession

        assigned = assignment.peek()
        run = config.stash[_RUN] = Run(config, has_repeat_alias="repeat" in _markers(config))
        config.pluginmanager.register(run, "raceprobe-run")
        if assigned is None:
            elsewhere.install(config, _carry_out_assignment)
        else:
            config.pluginmanager.register(SideSession(config, assigned, run._close), _SIDE_SESSION)
            if assigned.watch is not None:
                config.pluginmanager.register(watching.Watcher(assigned))
    return config.stash[_RUN]


def _select(session: pytest.Session) -> None:
    from pytest_raceprobe.plugin.select import collection

    run = _activate(session.config)
    collection.of(session.config).select(session)
    run.select(session)


def _carry_out_assignment(session: pytest.Session, is_collected: bool) -> None:
    """In a fork of a session that has run no test yet, do as a new interpreter would."""
    from pytest_raceprobe.plugin.earlier import elsewhere

    config = session.config
    del config.stash[_RUN]
    with elsewhere.starting_over(config):
        run = _activate(config)
    try:
        if is_collected:
            _select(session)
            config.pluginmanager.get_plugin(_SIDE_SESSION).pytest_runtestloop(session)  # type: ignore[union-attr]
        else:
            config.hook.pytest_collection(session=session)
            config.hook.pytest_runtestloop(session=session)
    finally:
        run._close()


def _prepare_to_probe(config: pytest.Config) -> None:
    """As early as it's known that tests will be probed, since a conftest may start a pool."""
    with _importing_quickly(config):
        from pytest_raceprobe.plugin.compat.torchrun import copies
        from pytest_raceprobe.plugin.kept import registry

    copies.install(config)  # first, so that its clean-up comes last
    _activate(config)
    if copies.of(config) is None:
        registry.install(config, lambda: config.stash[_RUN].open_workspace())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (marker := metafunc.definition.get_closest_marker("ranks")) is not None:
        from pytest_raceprobe.plugin.ranks.parameters import parametrize

        parametrize(metafunc, marker)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """By now every other plugin has selected, marked and ordered the items, --lf included."""
    if isinstance(sys.exception(), pytest.UsageError | KeyboardInterrupt):
        return  # pytest calls this on its way out, too
    config = session.config
    if (only := os.environ.pop(_ONLY_TEST, None)) is not None:
        session.items[:] = [item for item in session.items if item.nodeid == only][:1]
    names = _markers(config)
    markers = {marker.name for item in session.items for marker in item.iter_markers()}
    markers.intersection_update(names)
    if markers - {"ranks"} and not config.getoption("race_off"):
        _prepare_to_probe(config)
    if (
        _RUN in config.stash
        or markers
        or any("ranks" in getattr(item, "fixturenames", ()) for item in session.items)
    ):
        _select(session)


@pytest.fixture(name="ranks")  # the function's own name would give way to the subpackage
def ranks_fixture(request: pytest.FixtureRequest) -> Iterator["Ranks"]:
    """Starts processes as the test's `ranks` marker says: ranks.spawn(fn), ranks.python(source)."""
    __tracebackhide__ = True
    with _activate(request.config).ranks.open(request.node) as opened:
        yield opened


@pytest.fixture(name="rank")
def rank_fixture(request: pytest.FixtureRequest) -> object:
    """The number of the rank in which the test's body runs. A fixture that uses it runs there."""
    __tracebackhide__ = True
    return _activate(request.config).ranks.rank(request)
