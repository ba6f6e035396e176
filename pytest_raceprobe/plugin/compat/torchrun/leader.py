"""Runs each trial in all the stand-ins at once, and makes one result of theirs."""

import contextlib
import math
from dataclasses import replace
from multiprocessing.connection import wait

import pytest

from pytest_raceprobe.agent.session.shared_state import SPAWNED
from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.execution.copies.running import death
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT
from pytest_raceprobe.model.address import RANK
from pytest_raceprobe.plugin.compat.torchrun import connections
from pytest_raceprobe.plugin.compat.torchrun.copies import START, STOP, Copies
from pytest_raceprobe.plugin.compat.torchrun.stand_in import SET_UP, TEAR_DOWN, StandIn, facts_of
from pytest_raceprobe.plugin.kept.echoes import Echoes
from pytest_raceprobe.plugin.ranks.resources import RankResources
from pytest_raceprobe.plugin.trial.trials import ItemTrials
from pytest_raceprobe.plugin.worker import item_worker
from pytest_raceprobe.plugin.worker.item_worker import Reply, Traces
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.ports import LOOPBACK, reserved_port
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.ranks import gpus
from pytest_raceprobe.system.clock import now

# Once a rank has failed, the others get about as long as it would take to replace them.
_GRACE_FOR_FORKS, _GRACE_FOR_INTERPRETERS = 0.5, 3.0
_TEARDOWN_SECONDS = 60.0
_POLL_SECONDS = 1.0  # longer than a held rank waits for timers to run out

_Answers = dict[int, Reply | None]  # by rank; None from one that has died


class Leader:
    """The body of an item's trials in rank 0's pytest."""

    def __init__(
        self,
        copies: Copies,
        own: StandIn,
        trials: ItemTrials,
        lease: RankResources,
        workspace: Workspace,
    ) -> None:
        self._lease = lease
        self._copies, self._own, self._trials, self._workspace = copies, own, trials, workspace
        self._grace = _GRACE_FOR_FORKS if own.forks else _GRACE_FOR_INTERPRETERS
        self._pids: dict[int, int] = {}
        self._lines: dict[int, connections.Line] = {}
        self._port = contextlib.ExitStack()
        self._is_sound = False  # every stand-in is set up, and waits for a request
        self._echoes = Echoes()
        self._facts: dict[str, object] = {}

    def __call__(self, trial: Trial) -> Result:
        self._facts = facts_of(trial)
        if not self._lease.is_ready:
            try:
                with trial.suspended():
                    self._lease.prepare(needs_launcher=False)
            except pytest.skip.Exception as shortage:
                return Result(skipped=str(shortage))
        if not self._is_sound:
            with trial.suspended(at_most=FIRST_LIMIT):
                if (trouble := self._start(trial)) is not None:
                    return trouble
        trial.shared.counters[SPAWNED] = 1
        for pid in self._pids.values():
            trial.shared.enrol(pid)  # so that none is taken for idle before it has joined
        addresses = {rank: str(trial.probe.address(f"rank{rank}", RANK)) for rank in self._lines}
        answers = self._ask(addresses, math.inf)
        if len(answers) < len(self._lines) and trial.hang is None:
            with trial.clock_stopped():
                trial.peers = trial.snapshot()
        trial.interruptible = False
        return self._agree(answers)

    def may_be_echo(self, outcome: Outcome) -> bool:
        if outcome.result.interrupt is not None:
            return False
        is_echo = self._echoes.may_be_echo(outcome)
        if is_echo or self._echoes.count(outcome) or not self._is_sound:
            self._echoes.last_failure = None
            self._stop()
        return is_echo

    def _start(self, trial: Trial) -> Result | None:
        """Returns what kept them from getting ready, if anything did."""
        trial.interruptible = False
        self._stop()
        port = self._port.enter_context(reserved_port())
        # Stand-ins meet on a port of their own, since torchrun's store has old keys.
        variables = gpus.lease_variables() | {
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        self._pids = {0: self._own.start(variables), **self._copies.ask(START, variables)}
        for pid in self._pids.values():
            self._workspace.keep(pid)
        trial.interruptible = True
        while absent := set(range(self._copies.place.size)) - set(self._lines):
            running = {rank for rank, pid in self._pids.items() if by_id.has_pid(pid)}
            if gone := sorted(absent - running):
                return Result(error=f"the process for rank {gone[0]} ended before it had begun")
            assert self._copies.server is not None
            if caller := connections.accept(self._copies.server, 0.1):
                line, (rank, pid) = caller
                if self._pids.get(rank) == pid:
                    self._lines[rank] = line
                else:
                    line.close()  # one of the last lot, killed as it called
        answers = self._ask(dict.fromkeys(self._lines, SET_UP), math.inf)
        is_failure = any(map(_is_failure, answers.values()))
        return self._agree(answers) if is_failure else None

    def _ask(self, requests: dict[int, str], seconds: float) -> _Answers:
        """Waits for all, or until shortly after one has failed."""
        self._is_sound = False
        for rank, request in requests.items():
            with contextlib.suppress(OSError):
                self._lines[rank].send((request, self._facts))
        answers: _Answers = {}
        deadline = now() + seconds
        while (waiting := self._lines.keys() - answers.keys()) and now() < deadline:
            wait([self._lines[rank] for rank in waiting], min(_POLL_SECONDS, deadline - now()))
            for rank in waiting:
                # A child of its own may hold the line of a dead stand-in open.
                if self._lines[rank].poll() or not by_id.has_pid(self._pids[rank]):
                    answers[rank] = _receive(self._lines[rank])
                    if _is_failure(answers[rank]):
                        deadline = min(deadline, now() + self._grace)
        self._is_sound = not waiting and None not in answers.values()
        return answers

    def _agree(self, answers: _Answers) -> Result:
        """Choose an interrupt, else a death, else the first failure. All must skip for a skip."""
        given = {rank: answer for rank, answer in sorted(answers.items()) if answer is not None}
        for reply in given.values():
            self._trials.remember_warnings(reply.traces)
        rank = min(given, key=lambda rank: _precedence(given[rank].result), default=0)
        result, self._trials.traces = given.get(rank, (Result(), Traces()))
        if result.failure is not None:
            incident = replace(result.failure.incident, actor=f"rank{rank}", pid=self._pids[rank])
            result = replace(result, failure=replace(result.failure, incident=incident))
        dead = sorted(answers.keys() - given.keys())
        if not dead or result.interrupt is not None:
            return result
        rank, pid = dead[0], self._pids[dead[0]]
        status = self._stop().get(rank, 0)
        failure = replace(death(f"rank{rank}", pid, status), expected=result.expects_anything)
        return replace(result, failure=failure, error=None, skipped=None, gave_up=None)

    def _stop(self) -> dict[int, int]:
        """Returns each one's exit status."""
        statuses = {0: self._own.stop(), **self._copies.ask(STOP)} if self._pids else {}
        for pid in self._pids.values():
            self._workspace.release(pid)
        for line in self._lines.values():
            line.close()
        self._port.close()
        self._pids, self._lines, self._is_sound = {}, {}, False
        return statuses

    def finish(self, *, tidily: bool) -> str | None:
        """Ends the stand-ins. Returns what went wrong in the teardown of their wider fixtures."""
        try:
            if not (tidily and self._is_sound):
                return None
            after_failure = self._echoes.last_failure is not None
            seconds = _GRACE_FOR_INTERPRETERS if after_failure else _TEARDOWN_SECONDS
            answers = self._ask(dict.fromkeys(self._lines, TEAR_DOWN), seconds)
            errors = [
                answer.result.error for answer in answers.values() if answer and answer.result.error
            ]
            if not self._is_sound:
                errors.append("a rank hung or died in the teardown of its wider fixtures")
            return errors[0] if errors and not after_failure else None
        finally:
            self._stop()
            self._lease.close()


def _receive(line: connections.Line) -> Reply | None:
    with contextlib.suppress(EOFError, OSError):
        if line.poll():
            return item_worker.unpack(line.recv_bytes())
    return None


def _is_failure(answer: Reply | None) -> bool:
    return answer is None or any(
        (answer.result.failure, answer.result.error, answer.result.interrupt)
    )


def _precedence(result: Result) -> tuple[bool, bool, float, bool, bool]:
    failed_at = result.failure.incident.time if result.failure else math.inf
    is_skip = result.skipped is not None
    return result.interrupt is None, result.error is None, failed_at, not result.gave_up, is_skip
