"""Probes a test in a process that has run no tests but the chosen ones."""

import contextlib
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.explain.experiments import OutOfTime
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.kept import rebuilding, registry
from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.worker import assignment, new_interpreter, origin
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.plugin.worker.watch import Left, Watch
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report.model import Entry, Finding

_KEY = pytest.StashKey["Elsewhere"]()


class StoppedIn(OutOfTime):
    """The time ran out in the earlier test that this names, if it names any."""


@dataclass(frozen=True)
class Visit:
    """What came of it."""

    entry: Entry
    left: Left

    @property
    def found(self) -> Finding | None:
        """The target, if a trial had it."""
        return next((one for one in self.entry.findings if one.is_target and one.count), None)


class Elsewhere:
    """A plugin that keeps a copy of the session from before its first test."""

    def __init__(self, config: pytest.Config, carry_out: Callable[[pytest.Session], None]) -> None:
        self._config, self._carry_out = config, carry_out
        self._collection = collection.of(config)
        self._origin: origin.Origin | None = None
        self._with_teardown: dict[Any, None] = {}  # the wide fixtures that have been set up
        self._pid = os.getpid()
        # The same for every interpreter, or a test might be blamed for what a seed does.
        is_users = hash_seed.is_users(os.environ)
        self._hash_seed = int(os.environ[hash_seed.VARIABLE]) if is_users else hash_seed.draw()

    @property
    def forks(self) -> bool:
        return self._origin is not None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        tests = self._collection
        if not tests.has_run and tests.may_need_others and origin.can_fork():
            self._origin = origin.Origin(self._config, lambda: self._carry_out(item.session))
        try:
            return (yield)
        finally:
            tests.has_run.append(item)

    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        if fixturedef.scope != "function" and inspect.isgeneratorfunction(fixturedef.func):
            self._with_teardown[fixturedef] = None

    def close(self) -> None:
        if self._origin is not None and self._pid == os.getpid():
            self._origin.close()

    def run(
        self,
        item: pytest.Item,
        settings: Settings,
        earlier: Sequence[pytest.Item],
        watch: Watch | None,
        *,
        workspace: Workspace,
        seed: int,
        meanwhile: Callable[[], None],
        afresh: bool,
    ) -> Visit:
        """With `afresh`, it's a new interpreter that imports no other tests, and no fork."""
        # The other process would meet their ports and files, and its teardown would remove them.
        rebuilding.tear_down(reversed(self._with_teardown), item)
        self._with_teardown.clear()
        folder = tempfile.mkdtemp(dir=workspace.scratch(""))
        ids = tuple(one.nodeid for one in earlier)
        job = Assignment(
            folder, str(item.path), item.nodeid, settings, earlier=ids, watch=watch, seed=seed
        )
        try:
            if self._origin is None or afresh:
                new_interpreter.run(
                    self._config, workspace, job, self._hash_seed, meanwhile=meanwhile
                )
            else:
                self._origin.run(job, meanwhile)
            result, is_last = job.latest_answer()
            ended = Entry(item.nodeid, error="the process ended before the test had been run")
            return Visit(result.entry if result and is_last else ended, job.left())
        except OutOfTime:
            raise StoppedIn(job.left().running) from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def install(config: pytest.Config, carry_out: Callable[[pytest.Session], None]) -> None:
    """`carry_out` runs the environment's assignment, in a fork of the session."""
    elsewhere = config.stash[_KEY] = Elsewhere(config, carry_out)
    config.pluginmanager.register(elsewhere, "raceprobe-elsewhere")
    config.add_cleanup(elsewhere.close)


@contextlib.contextmanager
def starting_over(session: pytest.Session) -> Iterator[None]:
    """In a fork: take this run's plugins away, for the block to make an assignment's."""
    config, assigned = session.config, assignment.peek()
    assert assigned is not None
    for name, plugin in config.pluginmanager.list_name_plugin():
        if name.startswith("raceprobe-") and plugin is not registry.of(config):
            config.pluginmanager.unregister(plugin)
    internals.begin_apart(config, Path(assigned.folder, "tmp"))
    config.option.race_seed = assigned.seed
    tests = collection.of(config).items
    session.items[:] = [item for item in tests if item.nodeid == assigned.nodeid][:1]
    # Under xdist it must not speak for the worker, but its tests' `worker_id` stays the same.
    worker = vars(config).pop("workerinput", None)
    users_seed = os.environ.get(hash_seed.VARIABLE)
    yield
    os.environ.update({} if users_seed is None else {hash_seed.VARIABLE: users_seed})
    vars(config).update({} if worker is None else {"workerinput": worker})


def of(config: pytest.Config) -> Elsewhere | None:
    return config.stash.get(_KEY, None)
