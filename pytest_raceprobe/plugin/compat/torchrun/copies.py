"""Keeps the copies of pytest at the same test, and lets only the leader speak."""

import contextlib
import io
import socket
import sys
from typing import Any

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.compat.torchrun import connections
from pytest_raceprobe.plugin.compat.torchrun.stand_in import StandIn
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.ranks import launch_place
from pytest_raceprobe.system.clock import now

# What the leader asks of a follower, each with one argument.
START, STOP, RESULT = "start", "stop", "result"
_KEY = pytest.StashKey["Copies"]()


def install(config: pytest.Config) -> None:
    found = launch_place.of(config)
    if found is not None and _KEY not in config.stash:
        copies = config.stash[_KEY] = Copies(config, found)
        config.pluginmanager.register(copies, "raceprobe-lockstep")
        config.add_cleanup(copies.close)


def of(config: pytest.Config) -> "Copies | None":
    return config.stash.get(_KEY, None)


class Copies:
    """The plugin that ties this pytest to the others of its launch."""

    def __init__(self, config: pytest.Config, found: launch_place.LaunchPlace) -> None:
        self.place = found
        self.server: socket.socket | None = None
        self.followers: dict[int, connections.Line] = {}
        self._leader: connections.Line | None = None
        self._trouble: str | None = None
        self._followed: set[str] = set()
        self._has_own_failure = False
        self._held_back = io.StringIO()
        if found.leads:
            try:
                self.server = connections.listen(found)
            except UsageError as error:
                self._trouble = str(error)
        else:
            internals.redirect_terminal(config, self._held_back)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        if not self.place.leads and not self.place.is_stand_in:
            self._leader = connections.connect(self.place, self.place.rank)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_own_failure |= report.failed and report.nodeid not in self._followed

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._has_own_failure |= report.failed

    def pytest_internalerror(self) -> None:
        self._has_own_failure = True

    def close(self) -> None:
        """A follower exits last, since torchrun ends all the others once one has failed."""
        if self._has_own_failure:
            sys.stdout.write(self._held_back.getvalue())
        sys.stdout.flush()
        if self._leader is not None:
            with contextlib.suppress(EOFError, OSError):
                self._leader.send(None)
                self._leader.recv()
        self.hang_up()

    def hang_up(self) -> None:
        for line in filter(None, (self._leader, self.server, *self.followers.values())):
            line.close()
        self._leader, self.server, self.followers = None, None, {}

    def meet(self, nodeid: str) -> None:
        """In the leader: wait until every follower has come to this test."""
        self._trouble = self._trouble or self._gather() or self._compare(nodeid)
        if self._trouble is not None:
            self.hang_up()
            raise UsageError(f"the ranks can't run in lockstep: {self._trouble}")

    def _gather(self) -> str | None:
        assert self.server is not None
        deadline = now() + connections.MEETING_SECONDS
        while absent := set(range(1, self.place.size)) - set(self.followers):
            if now() > deadline:
                return (
                    f"no pytest of rank {min(absent)} came within "
                    f"{connections.MEETING_SECONDS:g} s. "
                    "All ranks must be on this host, and be given the same options"
                )
            if caller := connections.accept(self.server, 1.0):
                self.followers[caller[1]] = caller[0]
        return None

    def _compare(self, nodeid: str) -> str | None:
        for rank, line in sorted(self.followers.items()):
            try:
                theirs = line.recv()
            except (EOFError, OSError):
                return f"the pytest of rank {rank} has gone"
            if theirs != nodeid:
                return (
                    f"rank 0 is at {nodeid}, and rank {rank} at {theirs or 'its end'}. "
                    "All ranks must collect the same tests, in the same order"
                )
        return None

    def ask(self, request: str, argument: object = None) -> dict[int, Any]:
        """In the leader: each follower's answer, if it's still there."""
        answers = {}
        for line in self.followers.values():
            with contextlib.suppress(OSError):
                line.send((request, argument))
        for rank, line in self.followers.items():
            with contextlib.suppress(EOFError, OSError):
                answers[rank] = line.recv()
        return answers

    def follow(self, nodeid: str, stand_in: StandIn) -> ProbeResult:
        """In a follower: do as the leader says, until it gives the test's result."""
        self._followed.add(nodeid)
        if (leader := self._leader) is None:
            self._has_own_failure = True
            raise UsageError("the ranks can't run in lockstep: the pytest of rank 0 never came")
        try:
            leader.send(nodeid)
            while True:
                request, argument = leader.recv()
                leader.send(stand_in.start(argument) if request == START else stand_in.stop())
                if request == RESULT:
                    return ProbeResult.from_text(argument)
        except (EOFError, OSError):
            raise UsageError("the pytest of rank 0 has stopped leading") from None
        finally:
            stand_in.stop()
