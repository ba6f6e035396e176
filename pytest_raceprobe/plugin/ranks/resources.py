"""What a test holds from its first trial to its last: a GPU lease, and its ranks' launcher."""

import ast
import contextlib
import functools
import inspect
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.ranks import parameters
from pytest_raceprobe.ranks import gpus
from pytest_raceprobe.ranks.late_imports import LateImports
from pytest_raceprobe.ranks.launcher import Launcher, RunnerServices
from pytest_raceprobe.ranks.shipping import Compiled
from pytest_raceprobe.system import source

_HOME_OF_THE_FIXTURE = "pytest_raceprobe.plugin"
_RUN_IN_RANKS = [
    f"{_HOME_OF_THE_FIXTURE}.{name}"
    for name in ("in_ranks.running", "in_ranks.builtin", "internals")
]


def uses_ranks(item: pytest.Item) -> bool:
    functions = internals.fixtures_in_effect(item, "ranks")
    is_ours = any(function.__module__ == _HOME_OF_THE_FIXTURE for function in functions)
    return is_ours or item.get_closest_marker("ranks") is not None


def runs_in_every_rank(item: pytest.Item) -> bool:
    is_marked = item.get_closest_marker("ranks") is not None
    return is_marked and isinstance(item, pytest.Function) and "ranks" not in item.fixturenames


class RankResources:
    """One test's GPU lease and launcher, made at its first trial."""

    def __init__(self, item: pytest.Item, gpus_asked: int, *, require_gpu: bool) -> None:
        self._item, self._gpus_asked, self._require_gpu = item, gpus_asked, require_gpu
        self._held = contextlib.ExitStack()
        self.launcher: Launcher | None = None
        self.is_ready = False

    def prepare(self, *, needs_launcher: bool) -> None:
        __tracebackhide__ = True
        count = self._gpus_asked
        if needs_launcher and self.launcher is None:
            item = self._item
            late = _late_imports(item.parent, getattr(item, "originalname", item.name))
            launcher = Launcher(parameters.rank_settings(item), _host(item), late)
            launcher.choose_backend(count, require_gpu=self._require_gpu)
            self.launcher, count = launcher, launcher.gpus
        if count and not self.is_ready:
            try:
                self._held.enter_context(
                    gpus.lease(count, functools.partial(tell, self._item.config))
                )
            except gpus.TooFewGpus as shortage:
                if self._require_gpu:
                    raise UsageError(
                        f"this test {shortage}; --race-require-gpu forbids a skip"
                    ) from None
                internals.skip_at_the_test(str(shortage))
        if self.launcher is not None:
            self.launcher.warm_up()
        self.is_ready = True

    def close(self) -> None:
        with self._held:
            if self.launcher is not None:
                self.launcher.discard()


def tell(config: pytest.Config, line: str) -> None:
    capture = config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        print(f"\n{line}", file=sys.stderr, flush=True)


class Refusal(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """A UsageError, as pytest shows one with no traceback."""

    __module__ = "builtins"  # so that the short summary leaves out its module


def refuse(message: str) -> NoReturn:
    raise Refusal(message, pytrace=False)


def _conclude(verdict: str, reason: str) -> NoReturn:
    __tracebackhide__ = True
    raise (pytest.skip if verdict == "skip" else pytest.xfail).Exception(reason)


def _warn(text: str) -> None:
    warnings.warn(pytest.PytestUnhandledThreadExceptionWarning(text), stacklevel=1)


def record_warning(item: pytest.Item, message: warnings.WarningMessage) -> None:
    """Put a warning into the run's summary."""
    details = {"nodeid": item.nodeid, "when": "runtest", "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs={"warning_message": message, **details})


@functools.lru_cache(maxsize=64)
def _late_imports(parent: object, function: str) -> LateImports:
    """The parameters of one function share theirs."""
    return LateImports()


def _host(item: pytest.Item) -> RunnerServices:
    module = getattr(item, "module", None)
    if module is None:
        return RunnerServices({}, {}, _conclude, _warn)
    return _host_of(module, item.config)


@functools.lru_cache(maxsize=4)
def _host_of(module: ModuleType, config: pytest.Config) -> RunnerServices:
    imported = _imports(module)
    conftests = [
        plugin
        for plugin in config.pluginmanager.get_plugins()
        if isinstance(plugin, ModuleType) and _file(plugin).endswith("conftest.py")
    ]
    own = {
        one.__name__: one
        for one in (*conftests, *imported.values())
        if internals.is_rewritten(one) and not source.is_installed(_file(one))
        if sys.modules.get(one.__name__) is one and not source.is_harness(_file(one))
    }
    own[module.__name__] = module
    compiled = {
        name: Compiled(_file(one), internals.compile_as_pytest_does(_file(one), config))
        for name, one in own.items()
    }
    preload = {name: _file(one) for name, one in imported.items() if name not in own}
    has_project_code = any(file and not source.is_installed(file) for file in preload.values())
    if sys.modules.get("torch") is not None and has_project_code:
        preload = {"torch": _file(sys.modules["torch"])} | preload
    preload |= dict.fromkeys(_RUN_IN_RANKS, "")
    return RunnerServices(compiled, preload, _conclude, _warn, config.getoption("usepdb", False))


def _file(module: ModuleType) -> str:
    return str(vars(module).get("__file__") or "")


def _imports(module: ModuleType) -> dict[str, ModuleType]:
    """Not those inside functions, which may be there so as to run after something else."""
    names: list[str] = []
    text = Path(_file(module)).read_bytes()
    pending: list[ast.AST] = [internals.despite_other_parsers(lambda: ast.parse(text))]
    while pending:
        node = pending.pop(0)
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            pending += ast.iter_child_nodes(node)
    for value in list(vars(module).values()):
        if isinstance(value, ModuleType):
            names.append(value.__name__)
        elif inspect.isfunction(value) or inspect.isclass(value):
            names.append(value.__module__)
    known = (name for name in names if name not in ("__main__", module.__name__))
    return {
        name: sys.modules[name] for name in known if isinstance(sys.modules.get(name), ModuleType)
    }
