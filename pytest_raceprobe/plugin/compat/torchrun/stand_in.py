"""The process that runs one rank's side of a test's trials, and how its pytest starts it."""

import contextlib
import math
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import psutil
import pytest

from pytest_raceprobe.agent import probe
from pytest_raceprobe.agent.session import environ, state
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.diagnose.stacks import ThreadStack
from pytest_raceprobe.errors import describe
from pytest_raceprobe.execution import live
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.compat.torchrun import connections
from pytest_raceprobe.plugin.ranks.launch_place import STAND_IN, LaunchPlace
from pytest_raceprobe.plugin.trial.trials import ItemTrials
from pytest_raceprobe.plugin.worker import item_worker
from pytest_raceprobe.plugin.worker.item_worker import Reply
from pytest_raceprobe.processes.child import Child

# What the leader asks for, besides a trial, which it asks for by its address.
SET_UP, TEAR_DOWN = "set up", "tear down"


class StandIn:
    """A pytest's handle on its stand-in for one test."""

    def __init__(
        self, place: LaunchPlace, item: pytest.Item, trials: ItemTrials, in_fork: Callable[[], None]
    ) -> None:
        self._place, self._item, self._trials, self._in_fork = place, item, trials, in_fork
        # A fork has none of its parent's threads, such as those of a group, a pool or CUDA.
        self.forks = psutil.Process().num_threads() == 1 and not internals.has_fixtures_up(item)
        self._child: Child | None = None

    def start(self, variables: Mapping[str, str | None]) -> int:
        """Start it with these variables, where they aren't None, and return its id."""
        meeting = {name: value for name, value in variables.items() if value is not None}
        if self.forks:
            self._child = Child.fork(lambda: self._serve_in_fork(meeting))
        else:
            config = self._item.config
            ours = {STAND_IN: self._place.launch, environ.ONLY_TEST: self._item.nodeid}
            self._child = Child.command(
                [sys.executable, *sys.orig_argv[1:]],
                env={**os.environ, **meeting, **ours},
                cwd=config.invocation_params.dir,
                stdout=None if config.getoption("capture", "no") == "no" else subprocess.DEVNULL,
            )
        return self._child.pid

    def _serve_in_fork(self, meeting: dict[str, str]) -> None:
        self._in_fork()
        os.environ.update(meeting)
        internals.restart_capture(self._item.config)
        serve(self._place, self._item, self._trials)

    def stop(self) -> int:
        """Kill it if it's running, and return its exit status."""
        child, self._child = self._child, None
        return child.stop() if child else 0


class _LeadersTrial(live.Trial):
    """A trial as a stand-in sees it. The leader keeps the clock."""

    def __init__(self, facts: dict[str, object]) -> None:
        vars(self).update(facts, hang=None)
        self.probe = cast(Any, state.probe)
        # The workspace is the leader's. Whatever is written under this root is dropped.
        self.workspace = cast(Any, SimpleNamespace(root=os.devnull))

    def stuck_actors(self) -> list[ThreadStack]:
        return []

    def stop_clock(self, at_most: float = math.inf) -> None:
        return

    def start_clock(self) -> None:
        return

    @contextlib.contextmanager
    def suspended(self, at_most: float = math.inf) -> Iterator[None]:
        yield


def facts_of(trial: live.Trial) -> dict[str, object]:
    """Its flags and numbers, for a stand-in's own Trial."""
    return {name: value for name, value in vars(trial).items() if isinstance(value, int | float)}


def serve(place: LaunchPlace, item: pytest.Item, trials: ItemTrials) -> NoReturn:
    status = 1
    live.current = None
    try:
        line = connections.connect(place, (place.rank, os.getpid()))
        while line is not None:
            request, facts = line.recv()
            line.send_bytes(_answer(request, facts, item, trials))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        status = 0  # the leader has no more use for it
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _answer(request: str, facts: dict[str, object], item: pytest.Item, trials: ItemTrials) -> bytes:
    def run() -> Reply:
        try:
            if request == SET_UP:
                result = trials.set_up_wide_fixtures(_LeadersTrial(facts))
            elif request == TEAR_DOWN:
                result = _tear_down(item, trials)
            else:
                result = trials(_LeadersTrial(facts))
        except Exception as error:
            result = Result(error=describe(error))
        return Reply(result, trials.traces)

    if request in (SET_UP, TEAR_DOWN):
        return item_worker.answer(run)
    probe.join(request)
    try:
        return item_worker.answer(run)
    finally:
        probe.leave()


def _tear_down(item: pytest.Item, trials: ItemTrials) -> Result:
    trials.close()
    error = internals.tear_down_to(item, None)
    return Result(error=error and f"a wider fixture failed in its teardown\n\n{error}")
