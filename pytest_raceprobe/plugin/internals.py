"""Every use of pytest's and pytest-timeout's private API. Tested from pytest 8.0 to the newest."""

import ast
import contextlib
import copy
import functools
import inspect
import marshal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest import runner, skipping
from _pytest.assertion import rewrite
from _pytest.unittest import TestCaseFunction

from pytest_raceprobe.report.model import Xfail

_NODE_SLOTS = ("_id", "_nodeid", "config", "name", "parent", "path", "session")


@functools.cache
def _clone_class(base: Any) -> Any:
    def setup(self: Any) -> None:
        __tracebackhide__ = True
        self.raceprobe_setup(lambda: base.setup(self))

    members: dict[str, Any] = {
        "__module__": base.__module__,
        # Subtests report straight to this, whatever runtestprotocol is told.
        "ihook": property(lambda self: self.raceprobe_hooks),
        "setup": setup,
    }
    if issubclass(base, TestCaseFunction):
        # expectedFailure judges the whole, so in one trial it must change nothing.
        members["addExpectedFailure"] = lambda self, test, error, reason="": self._addexcinfo(error)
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


def set_up_wide_fixtures(twin: Any) -> None:
    for name in wide_fixtures(twin):
        twin._request.getfixturevalue(name)
    if "tmp_path_factory" in wide_fixtures(twin):
        twin._request.getfixturevalue("tmp_path_factory").getbasetemp()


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


@contextlib.contextmanager
def fixtures_set_aside(session: pytest.Session) -> Iterator[None]:
    """Tears them down after the block and not in it, since that may hang too."""
    stack, session._setupstate.stack = session._setupstate.stack, {}
    yield
    session._setupstate.stack = stack
    with contextlib.suppress(BaseException):
        session._setupstate.teardown_exact(None)


def xfail_of(twin: Any) -> tuple[Xfail | None, bool]:
    """The test's xfail, and whether it covers any failure at all."""
    if isinstance(twin, TestCaseFunction):
        owners = (twin.cls, getattr(twin.cls, twin.name, None))
        if any(getattr(owner, "__unittest_expecting_failure__", False) for owner in owners):
            return Xfail("expectedFailure", strict=True), True
    mark = twin.stash.get(skipping.xfailed_key, None)
    if mark is None or twin.config.getoption("runxfail"):
        return None, False
    return Xfail(mark.reason, bool(mark.strict)), mark.raises is None


def is_unittest(item: pytest.Item) -> bool:
    return isinstance(item, TestCaseFunction)


def is_rewritten(module: ModuleType) -> bool:
    return isinstance(getattr(module, "__loader__", None), rewrite.AssertionRewritingHook)


def compile_as_pytest_does(path: str, config: pytest.Config) -> bytes:
    text = Path(path).read_bytes()
    tree = ast.parse(text, path)
    if config.getoption("assertmode") == "rewrite":
        rewrite.rewrite_asserts(tree, text, path, config)
    return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


def ini_value(config: Any, key: str) -> Any:
    try:
        return config.getini(key)
    except TypeError:
        return config._inicfg[key].value  # a number or boolean in pytest's native TOML
    except ValueError:
        return None  # an option that has no ini key


def timeout_of(item: pytest.Item) -> float | None:
    if not hasattr(item.config, "_env_timeout"):
        return None
    return sys.modules["pytest_timeout"]._get_item_settings(item).timeout or None


def line_width_left(reporter: Any) -> int:
    return int(reporter._tw.fullwidth - reporter._tw.width_of_current_line)


def write_raw(reporter: Any, text: str) -> None:
    """Unseen by the reporter's own count of where the cursor is."""
    reporter._tw._file.write(text)
    reporter._tw.flush()
