"""Every use of pytest's and pytest-timeout's private API. Tested from pytest 8.0 to the newest."""

import ast
import contextlib
import copy
import faulthandler
import functools
import inspect
import marshal
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn, TypeVar

import pytest
from _pytest import junitxml, runner, skipping
from _pytest import logging as pytest_logging
from _pytest.assertion import rewrite
from _pytest.unittest import TestCaseFunction

from pytest_raceprobe.report.model import Xfail
from pytest_raceprobe.system import source

_NODE_SLOTS = ("_id", "_nodeid", "config", "name", "parent", "path", "session")
_PARSE_RETRIES = 5
_REPORTING_HOOKS = (
    *("runtest_logstart", "runtest_logreport", "runtest_logfinish"),
    *("exception_interact", "warning_recorded", "sessionfinish"),
)

T = TypeVar("T")


def despite_other_parsers(parse: Callable[[], T]) -> T:
    """On Python 3.11 `ast.parse` raises SystemError if another thread parses meanwhile, as one
    that prints a traceback does (python/cpython#106905)."""
    for _ in range(_PARSE_RETRIES):
        with contextlib.suppress(SystemError):
            return parse()
    return parse()


@functools.cache
def _clone_class(base: Any) -> Any:
    def setup(self: Any) -> None:
        __tracebackhide__ = True
        self.raceprobe_setup(functools.partial(own_setup, self))

    def own_setup(self: Any) -> None:
        __tracebackhide__ = True
        self.raceprobe_owes_teardown = True
        base.setup(self)

    def teardown(self: Any) -> None:
        # A clone that only sets up the wider fixtures skips its own set-up, which this undoes.
        __tracebackhide__ = True
        if self.raceprobe_owes_teardown:
            base.teardown(self)

    def describe_failure(self: Any, excinfo: Any, style: str | None = None) -> Any:
        # pytest's own styles parse every file in the traceback, which outlasts most trials.
        style = style if self.raceprobe_hooks.wants_traceback else "native"
        return despite_other_parsers(lambda: base._repr_failure_py(self, excinfo, style))

    def add_expected_failure(self: Any, test: Any, error: Any, reason: str = "") -> None:
        self.raceprobe_failed_as_expected = True
        self._addexcinfo(error)

    members: dict[str, Any] = {
        "__module__": base.__module__,
        # Subtests report straight to this, whatever runtestprotocol is told.
        "ihook": property(lambda self: self.raceprobe_hooks),
        "setup": setup,
        "teardown": teardown,
        "raceprobe_owes_teardown": False,
        "_repr_failure_py": describe_failure,
    }
    if issubclass(base, TestCaseFunction):
        # expectedFailure judges the whole, so in one trial it must change nothing.
        members["addExpectedFailure"] = add_expected_failure
        members["addUnexpectedSuccess"] = lambda self, test, reason=None: None
    return type(base)(base.__name__, (base,), members)


def _copy(item: Any, cls: Any) -> Any:
    twin: Any = object.__new__(cls)
    for slot in _NODE_SLOTS:
        if hasattr(item, slot):
            setattr(twin, slot, getattr(item, slot))
    twin.__dict__.update(item.__dict__)
    return twin


def clone(item: Any, hooks: object, around_setup: Callable[[Callable[[], None]], None]) -> Any:
    """A fresh item for one trial. Running one item again would keep its class's instance, its
    report sections, its properties and the marks that the last run added."""
    twin = _copy(item, _clone_class(item.__class__))
    twin.raceprobe_hooks, twin.raceprobe_setup = hooks, around_setup
    twin.stash = twin._store = pytest.Stash()
    twin.stash._storage.update(item.stash._storage)
    twin.keywords = type(item.keywords)(twin)
    twin.keywords._markers.update(item.keywords._markers)
    twin.own_markers, twin.user_properties = item.own_markers[:], item.user_properties[:]
    twin._report_sections = []
    if isinstance(item.parent, pytest.Class):
        twin.__dict__.pop("_instance", None)
        if inspect.ismethod(twin.__dict__.get("_obj")):
            twin._obj = None
    if hasattr(item, "dtest"):  # running a doctest empties its globals
        twin.dtest = copy.copy(item.dtest)
        twin.dtest.globs = dict(item.dtest.globs)
    if hasattr(twin, "_initrequest"):
        twin._initrequest()
    return twin


def hide_xfail_marks(twin: Any) -> None:
    marks = twin.iter_markers
    twin.iter_markers = lambda name=None: iter(()) if name == "xfail" else marks(name)


def alias(item: Any, suffix: str) -> pytest.Item:
    """The same test under another id, for xdist to schedule."""
    twin = _copy(item, type(item))
    if hasattr(twin, "_id"):
        twin._id = sys.modules["_pytest.nodeid"].coerce_node_id(item.nodeid + suffix)
    else:
        twin._nodeid = item.nodeid + suffix
    return twin  # type: ignore[no-any-return]


def run_phases(twin: pytest.Item, item: pytest.Item, *, call: bool = True) -> None:
    """With `item` next in line, which keeps the wider fixtures set up."""
    request = getattr(twin, "_request", None)
    try:
        if call:
            runner.runtestprotocol(twin, log=False, nextitem=item)
        else:
            runner.call_and_report(twin, "setup", log=False)
            runner.call_and_report(twin, "teardown", log=False, nextitem=item)
    finally:
        _drop_finalizers(request, twin)
        if subtests := sys.modules.get("_pytest.subtests"):
            failed = item.config.stash[subtests.failed_subtests_key]
            failed.pop(getattr(item, "id", item.nodeid), None)


def _drop_finalizers(request: Any, twin: pytest.Item) -> None:
    """A wide fixture keeps one for each function fixture that ever used it, and so every clone."""

    def is_spent(finalizer: Any) -> bool:
        owner: Any = getattr(finalizer, "keywords", {}).get("request")
        return getattr(owner, "_pyfuncitem", None) is twin and owner.scope == "function"

    for definition in getattr(request, "_fixture_defs", {}).values():
        if definition.scope != "function" and twin not in twin.session._setupstate.stack:
            definition._finalizers[:] = [one for one in definition._finalizers if not is_spent(one)]


def wide_fixtures(item: Any) -> dict[str, Any]:
    by_name = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    used = {
        name: by_name[name][-1] for name in getattr(item, "fixturenames", ()) if by_name.get(name)
    }
    return {name: found for name, found in used.items() if found.scope != "function"}


def has_own_wide_fixtures(item: pytest.Item) -> bool:
    """Whether any is other than pytest's or a plugin's."""
    codes = (getattr(one.func, "__code__", None) for one in wide_fixtures(item).values())
    return any(code is not None and not source.is_harness(code.co_filename) for code in codes)


def is_from_wide_setup(error: BaseException | None, item: Any) -> bool:
    """pytest tries a wide fixture or a collector once, and raises its error again ever after."""
    kept = [one.cached_result[2] for one in wide_fixtures(item).values() if one.cached_result]
    kept += [own for node, (_, own) in item.session._setupstate.stack.items() if node is not item]
    errors = [one[0] if isinstance(one, tuple) else one for one in kept if one is not None]
    return any(one is error for one in errors)


def fixtures_in_effect(item: Any, name: str) -> Iterator[Callable[..., Any]]:
    """The function that serves this name, and those that it overrides and asks for in turn."""
    by_name = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    for definition in reversed(by_name.get(name, ())):
        yield definition.func
        if name not in definition.argnames:
            return


def fixtures_up(item: Any) -> list[Any]:
    """List the definitions of a running test's fixtures, in the order in which they were set up."""
    return list(getattr(getattr(item, "_request", None), "_fixture_defs", {}).values())


def test_of(request: Any) -> pytest.Item:
    """For a wider fixture too, whose `node` is its module or session."""
    return request._pyfuncitem  # type: ignore[no-any-return]


def asked_by(request: Any) -> str | None:
    """Name the fixture that has asked for this one. None if it was the test."""
    return request._parent_request.fixturename  # type: ignore[no-any-return]


def set_fixture_value(definition: Any, request: Any, value: object) -> None:
    definition.cached_result = (value, definition.cache_key(request), None)


def caplog_arguments(caplog: Any) -> dict[str, Any]:
    formatter = caplog.handler.formatter
    return {"line": formatter._fmt, "date": formatter.datefmt, "level": caplog.handler.level}


def new_caplog(line: str, date: str | None, level: int) -> Iterator[pytest.LogCaptureFixture]:
    """Be the `caplog` fixture, in a process that has no pytest running."""
    handler, stash = pytest_logging.LogCaptureHandler(), pytest.Stash()
    handler.setFormatter(pytest_logging.DatetimeFormatter(line, date))
    handler.setLevel(level)
    stash[pytest_logging.caplog_handler_key] = handler
    stash[pytest_logging.caplog_records_key] = {"call": handler.records}
    item: Any = SimpleNamespace(stash=stash)
    caplog = pytest.LogCaptureFixture(item, _ispytest=True)
    with pytest_logging.catching_logs(handler):
        yield caplog
    caplog._finalize()


def capture_arguments(fixture: Any) -> dict[str, Any]:
    config = getattr(fixture, "_config", None)
    return {"kind": fixture.captureclass, "options": {"config": config} if config else {}}


def new_capture(kind: Any, options: dict[str, Any]) -> Iterator[pytest.CaptureFixture[Any]]:
    """Be `capsys`, `capfd` or their like, in a process that has no pytest running."""

    @contextlib.contextmanager
    def disabled() -> Iterator[None]:
        fixture._suspend()
        try:
            yield
        finally:
            fixture._resume()

    request: Any = None
    fixture: Any = pytest.CaptureFixture(kind, request, _ispytest=True, **options)
    fixture.disabled = disabled
    fixture._start()
    yield fixture
    fixture.close()


def new_recwarn() -> Iterator[pytest.WarningsRecorder]:
    with pytest.WarningsRecorder(_ispytest=True) as recorder:
        warnings.simplefilter("default")
        yield recorder


def is_tmp_path(definition: Any) -> bool:
    return definition.argname == "tmp_path" and definition.func.__module__ == "_pytest.tmpdir"  # type: ignore[no-any-return]


def set_up_wide_fixtures(twin: Any, more: Iterable[str]) -> None:
    if issubclass(type(twin), TestCaseFunction) and pytest.version_tuple < (8, 2):
        # Its class's fixtures are bound to an instance that only the item's own set-up makes.
        twin._testcase = twin.getparent(pytest.Class).obj(twin.name)
    for name in (*wide_fixtures(twin), *more):
        twin._request.getfixturevalue(name)
    if "tmp_path_factory" in (*wide_fixtures(twin), *more):
        twin._request.getfixturevalue("tmp_path_factory").getbasetemp()


def wide_values(item: Any) -> dict[str, Any]:
    """Return a tuple that begins with each wider fixture's value, and is new for each set-up."""
    return {name: definition.cached_result for name, definition in wide_fixtures(item).items()}


def temporary_folder(config: Any) -> str:
    """The one that holds each `tmp_path`, or an empty string if it hasn't been made."""
    return str(getattr(getattr(config, "_tmp_path_factory", None), "_basetemp", None) or "")


def tear_down_trial(item: pytest.Item) -> None:
    """End the fixtures of a clone whose run was cut short, and none of the wider ones."""
    item.session._setupstate.teardown_exact(item)


def argument_names(item: Any) -> tuple[str, ...]:
    return tuple(item._fixtureinfo.argnames)


def tear_down_to(item: pytest.Item, nextitem: pytest.Item | None) -> str | None:
    """End the wide fixtures that the next item doesn't share. Returns the error, if there's one."""
    if item.session.shouldfail or item.session.shouldstop:
        nextitem = None
    capture = item.config.pluginmanager.getplugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        call = pytest.CallInfo.from_call(
            lambda: item.session._setupstate.teardown_exact(nextitem),
            "teardown",
            reraise=(pytest.exit.Exception, KeyboardInterrupt),
        )
    if call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception):
        return None
    return str(item._repr_failure_py(call.excinfo, item.config.getoption("tbstyle", "auto")))


def tear_down_fixture(definition: Any, item: pytest.Item) -> None:
    """End one wide fixture, and those that depend on it. The next test to ask sets it up anew."""
    capture = item.config.pluginmanager.getplugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        for finalizers, _ in list(item.session._setupstate.stack.values()):
            for finalizer in finalizers[:]:
                if getattr(getattr(finalizer, "func", None), "__self__", None) is definition:
                    finalizers.remove(finalizer)
                    finalizer()


def has_fixtures_up(item: pytest.Item) -> bool:
    """Whether an earlier test has left a wide fixture up. Each node has one finalizer anyway."""
    return any(len(finalizers) > 1 for finalizers, _ in item.session._setupstate.stack.values())


def restart_capture(config: pytest.Config) -> None:
    """In a fork that runs beside its parent, and so can't share the files that hold output."""
    capture = config.pluginmanager.getplugin("capturemanager")
    if capture is not None:
        capture.stop_global_capturing()
        capture.start_global_capturing()
        capture.suspend_global_capture()


def _stop_reporting(config: Any) -> None:
    for name in _REPORTING_HOOKS:
        getattr(config.hook, f"pytest_{name}")._hookimpls.clear()
    config.option.usepdb = config.option.trace = False


def fall_silent(config: Any) -> None:
    """In a fork that will run tests of its own: let nothing of theirs reach this run's reports."""
    _stop_reporting(config)
    capture = config.pluginmanager.getplugin("capturemanager")
    if capture is not None:
        capture.stop_global_capturing()
    nowhere = open(os.devnull, "r+")  # noqa: SIM115
    for descriptor in (0, 1, 2):
        os.dup2(nowhere.fileno(), descriptor)
    redirect_terminal(config, nowhere)


def begin_apart(config: Any, basetemp: Path) -> None:
    """Before another process's first test: keep it out of the run's reports, cache and folder."""
    _stop_reporting(config)
    if (cache := getattr(config, "cache", None)) is not None:
        values: dict[str, object] = {}
        read = cache.get
        cache.get = lambda key, default: values[key] if key in values else read(key, default)
        cache.set = lambda key, value: values.update({key: value})
    if (factory := getattr(config, "_tmp_path_factory", None)) is not None:
        factory._given_basetemp, factory._basetemp = basetemp, None


def report_to_nobody(config: Any, basetemp: Path) -> None:
    """As `begin_apart`, for a session that will end: the project's own code still ends it."""
    finishing = config.hook.pytest_sessionfinish._hookimpls
    own = [one for one in finishing if is_projects_own(one.function)]
    begin_apart(config, basetemp)
    finishing += own


def is_projects_own(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and source.classify(code.co_filename, (), ()) == source.OWN


def junit_names(nodeid: str) -> tuple[str, str]:
    """Return a test's `classname`, less any prefix, and its `name`."""
    *classes, name = junitxml.mangle_test_address(nodeid)
    return ".".join(classes), junitxml.bin_xml_escape(name)


def junit_file(config: pytest.Config) -> Path | None:
    """Work it out as pytest does. Its own record is gone by the end of the run."""
    path = config.getoption("xmlpath", None)
    return (
        config.invocation_params.dir / os.path.expanduser(os.path.expandvars(path))
        if path
        else None
    )


def forget_last_failures(config: pytest.Config) -> None:
    """Keep --lf and --stepwise from leaving tests out. What they omit, no user has ruled out."""
    for name in ("lfplugin", "lfplugin-collwrapper", "stepwiseplugin"):
        if config.pluginmanager.has_plugin(name):
            config.pluginmanager.unregister(name=name)


def redirect_terminal(config: pytest.Config, file: Any) -> None:
    reporter: Any = config.pluginmanager.getplugin("terminalreporter")
    if reporter is not None:
        reporter._tw._file = file


def short_traceback(item: pytest.Item, error: pytest.ExceptionInfo[BaseException]) -> str:
    return str(item._repr_failure_py(error, "short"))


@contextlib.contextmanager
def fixtures_set_aside(session: pytest.Session) -> Iterator[None]:
    """Tears them down after the block and not in it, since that may hang too."""
    stack, session._setupstate.stack = session._setupstate.stack, {}
    yield
    session._setupstate.stack = stack
    with contextlib.suppress(BaseException):
        session._setupstate.teardown_exact(None)


def xfail_of(twin: Any, *, has_failed: bool) -> tuple[Xfail | None, bool]:
    """The test's xfail, and whether it covers any failure at all."""
    if twin.config.getoption("runxfail", False):
        return None, False
    if isinstance(twin, TestCaseFunction):
        owners = (twin.cls, getattr(twin.cls, twin.name, None))
        if any(getattr(owner, "__unittest_expecting_failure__", False) for owner in owners):
            # It doesn't cover setUp, tearDown or a fixture.
            covers = not has_failed or hasattr(twin, "raceprobe_failed_as_expected")
            return Xfail("expectedFailure", strict=True), covers
    mark = twin.stash.get(skipping.xfailed_key, None)
    if mark is None:
        return None, False
    return Xfail(mark.reason, bool(mark.strict)), mark.raises is None


def marked_skip_reason(item: pytest.Item) -> str | None:
    with contextlib.suppress(pytest.fail.Exception):  # a condition that can't be evaluated
        if skip := skipping.evaluate_skip_marks(item):
            return skip.reason
    return None


def skip_at_the_test(reason: str) -> NoReturn:
    raise pytest.skip.Exception(reason, _use_item_location=True) from None


def is_unittest(item: pytest.Item) -> bool:
    return isinstance(item, TestCaseFunction)


def is_rewritten(module: ModuleType) -> bool:
    return isinstance(getattr(module, "__loader__", None), rewrite.AssertionRewritingHook)


@contextlib.contextmanager
def importing(package: str, config: Any) -> Iterator[None]:
    """Keep pytest from rewriting a package's asserts, and from looking at the block's imports.

    It rewrites every plugin's: at each start, where it can't cache the result.
    """
    hook = config.pluginmanager.rewrite_hook
    if hook not in sys.meta_path:
        yield
        return
    hook._must_rewrite -= {name for name in hook._must_rewrite if name.split(".")[0] == package}
    position = sys.meta_path.index(hook)
    del sys.meta_path[position]
    try:
        yield
    finally:
        sys.meta_path.insert(position, hook)


def compile_as_pytest_does(path: str, config: pytest.Config) -> bytes:
    text = Path(path).read_bytes()
    tree = despite_other_parsers(lambda: ast.parse(text, path))
    if config.getoption("assertmode") == "rewrite":
        rewrite.rewrite_asserts(tree, text, path, config)
    return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


def ini_value(config: Any, key: str) -> Any:
    try:
        return config.getini(key)
    except (TypeError, pytest.UsageError):
        return config._inicfg[key].value  # a number or boolean in pytest's native TOML
    except ValueError:
        return None  # an option that has no ini key


def timeout_of(item: pytest.Item) -> float | None:
    if not hasattr(item.config, "_env_timeout"):
        return None
    return sys.modules["pytest_timeout"]._get_item_settings(item).timeout or None


def timeout_is_of_call_only(item: pytest.Item) -> bool:
    return bool(sys.modules["pytest_timeout"]._get_item_settings(item).func_only)


def cancel_faulthandler_timeout(config: pytest.Config) -> None:
    """Its one timer would span all the trials."""
    if float(ini_value(config, "faulthandler_timeout") or 0):
        faulthandler.cancel_dump_traceback_later()


def end_line(reporter: Any) -> None:
    if reporter._tw.width_of_current_line:
        reporter._tw.line()


def write_heading_again(reporter: Any, item: pytest.Item) -> None:
    """The test's file or name, on the line where the cursor is."""
    reporter.currentfspath = None
    reporter._tw.line = lambda *args, **markup: None
    try:
        reporter.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    finally:
        del reporter._tw.line


def line_width_left(reporter: Any) -> int:
    return int(reporter._tw.fullwidth - reporter._tw.width_of_current_line)


def write_raw(reporter: Any, text: str) -> None:
    """Unseen by the reporter's own count of where the cursor is."""
    reporter._tw._file.write(text)
    reporter._tw.flush()


def captured_descriptors(config: pytest.Config) -> list[Any]:
    """pytest's captures of standard output and error, where they are of the descriptors."""
    capturing = getattr(config.pluginmanager.getplugin("capturemanager"), "_global_capturing", None)
    streams = [getattr(capturing, name, None) for name in ("out", "err")]
    return [one for one in streams if hasattr(one, "targetfd")]


def output_descriptors(config: pytest.Config) -> list[int]:
    """List the files that captured output goes to, and the streams that they stand in for."""
    capturing = getattr(config.pluginmanager.getplugin("capturemanager"), "_global_capturing", None)
    streams = [getattr(capturing, name, None) for name in ("in_", "out", "err")]
    captures: list[Any] = [one for one in streams if hasattr(one, "targetfd")]
    return [fd for one in captures for fd in (one.tmpfile.fileno(), one.targetfd_save)]
