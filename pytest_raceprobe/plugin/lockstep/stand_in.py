"""The process that runs one rank's side of a test's trials, and how its pytest starts it."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import cloudpickle
import psutil
import pytest

from pytest_raceprobe.agent import environ, probe, state
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.diagnose.stacks import ThreadStack
from pytest_raceprobe.errors import describe
from pytest_raceprobe.execution import forking, live, processes
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.launch_place import STAND_IN, Place
from pytest_raceprobe.plugin.lockstep import lines
from pytest_raceprobe.plugin.trials import ItemTrials, _save_coverage

# What the leader asks for, besides a trial, which it asks for by its address.
SET_UP, TEAR_DOWN = "set up", "tear down"


class StandIn:
    """A pytest's handle on its stand-in for one test."""

    def __init__(
        self, place: Place, item: pytest.Item, trials: ItemTrials, in_fork: Callable[[], None]
    ) -> None:
        self._place, self._item, self._trials, self._in_fork = place, item, trials, in_fork
        # A fork has none of its parent's threads, such as those of a group, a pool or CUDA.
        self.forks = psutil.Process().num_threads() == 1 and not internals.has_fixtures_up(item)
        self._pid = 0
        self._popen: subprocess.Popen[bytes] | None = None

    def start(self, variables: Mapping[str, str | None]) -> int:
        """Start it with these variables, where they aren't None, and return its id."""
        meeting = {name: value for name, value in variables.items() if value is not None}
        if self.forks:
            self._pid = self._fork(meeting)
        else:
            config = self._item.config
            ours = {STAND_IN: self._place.launch, environ.ONLY_TEST: self._item.nodeid}
            self._popen = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                env={**os.environ, **meeting, **ours},
                cwd=config.invocation_params.dir,
                stdin=subprocess.DEVNULL,
                stdout=None if config.getoption("capture", "no") == "no" else subprocess.DEVNULL,
            )
            self._pid = self._popen.pid
        return self._pid

    def _fork(self, meeting: dict[str, str]) -> int:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if pid := forking.fork():
            return pid
        try:
            self._in_fork()
            os.environ.update(meeting)
            internals.restart_capture(self._item.config)
            serve(self._place, self._item, self._trials)
        finally:
            os._exit(1)  # never back into pytest, which would go on to run the other tests

    def stop(self) -> int:
        """Kills it if it's running, and returns its exit status."""
        pid, self._pid = self._pid, 0
        if not pid:
            return 0
        with contextlib.suppress(psutil.Error):
            processes.kill([psutil.Process(pid)])
        if self._popen is not None:
            return self._popen.wait()
        try:
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except ChildProcessError:
            return -signal.SIGKILL  # the clean-up after a trial has reaped it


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


def serve(place: Place, item: pytest.Item, trials: ItemTrials) -> NoReturn:
    status = 1
    live.current = None
    try:
        line = lines.connect(place, (place.rank, os.getpid()))
        while line is not None:
            request, facts = line.recv()
            try:
                result = _answer(request, facts, item, trials)
            except Exception as error:
                result = Result(error=describe(error))
            properties = [(name, str(value)) for name, value in trials.traces.properties]
            traces = replace(trials.traces, warned=[], properties=properties, folder=None)
            line.send_bytes(cloudpickle.dumps((result, traces)))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        status = 0  # the leader has no more use for it
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _answer(
    request: str, facts: dict[str, object], item: pytest.Item, trials: ItemTrials
) -> Result:
    if request == SET_UP:
        return trials._run(_LeadersTrial(facts), wide_fixtures_only=True)
    if request == TEAR_DOWN:
        trials.close()
        error = internals.tear_down_to(item, None)
        _save_coverage()
        return Result(error=error and f"a wider fixture failed in its teardown\n\n{error}")
    pid = os.getpid()
    probe.join(request)
    try:
        if state.probe is not None:
            state.probe.at_work = True
        result = trials(_LeadersTrial(facts))
    finally:
        if os.getpid() != pid:
            os._exit(0)  # a child that the test forked has come back here
        probe.leave()
    return result
