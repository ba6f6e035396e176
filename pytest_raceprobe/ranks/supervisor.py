"""Supervises the ranks of one launch until they are done, or one has failed."""

import contextlib
import math
from collections.abc import Callable, Sequence

from pytest_raceprobe.diagnose.echoes import is_group_timeout, lost_its_peer
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.ranks import worker
from pytest_raceprobe.ranks.process import RankProcess, readable
from pytest_raceprobe.system.clock import now

_IDLE_SECONDS, _LEAVING_SECONDS = 0.05, 0.0005
# For the failure behind an echo to show itself, or one that a skip would hide.
_GRACE_SECONDS = 1.0
_TEARDOWN_SECONDS, _REMINDER_SECONDS, _DEATH_SECONDS = 5.0, 0.25, 10.0
# Starting an interpreter and importing torch is no part of the trial, but it can hang too.
_LONGEST_START_SECONDS = 120.0


class RankSupervisor:
    """Watches the ranks of one launch, and tells which of them failed first."""

    def __init__(self, world_size: int, *, has_group: bool, is_kept: bool = False) -> None:
        self.cleanup = contextlib.ExitStack()
        self.members: list[RankProcess] = []
        self.is_kept = is_kept
        self._world_size = world_size
        self._awaits_group = has_group
        self._failed: list[RankProcess] = []
        self.answer: Callable[[bytes], bytes] | None = None  # for what a rank asks of pytest
        self.tears_down = False  # the ranks have fixtures, and need time for them after a failure

    def add(self) -> RankProcess:
        self.members.append(RankProcess(len(self.members)))
        return self.members[-1]

    def pump(self, until: Callable[[], object], seconds: float = math.inf) -> None:
        __tracebackhide__ = True
        deadline = now() + seconds
        while not until() and now() < deadline:
            for member in self.members:
                if member.question is not None and self.answer is not None:
                    question, member.question = member.question, None
                    member.send(self.answer(question))
            is_leaving = any(member.is_leaving for member in self.members)
            sources = [source for member in self.members for source in member.sources()]
            ready = readable(sources, _LEAVING_SECONDS if is_leaving else _IDLE_SECONDS)
            for member in self.members:
                member.update(ready)
                if member.has_failed and member not in self._failed:
                    self._failed.append(member)
            if self._awaits_group and all(worker.READY in member.said for member in self.members):
                self._awaits_group = False
                for member in self.members:
                    member.send(worker.GO)

    def start(self, trial: Trial, launch: Callable[[RankProcess], None]) -> None:
        __tracebackhide__ = True
        with trial.clock_stopped(_LONGEST_START_SECONDS):
            for _ in range(self._world_size):
                launch(self.add())
            self.pump(lambda: self._failed or all(map(_has_loaded, self.members)))

    def await_group(self) -> None:
        self.pump(lambda: self._failed or self._skippers() or not self._awaits_group)

    def supervise(self, trial: Trial, *, check: bool) -> RankProcess | None:
        """Returns the rank that failed first, or else one that asked to skip."""
        __tracebackhide__ = True
        self.pump(lambda: self._is_over(check))
        first = self._first_failure()
        if first is None and not self._skippers():
            return None
        if first is None or _is_echo(first):
            self.pump(lambda: self._all_done() or self._has_clear_failure(), _GRACE_SECONDS)
            first = self._first_failure()
        if self._skippers() and (
            first is None or _is_echo(first) or not (check or self._awaits_group)
        ):
            first = self._skippers()[0]
        elif first is not None and first.raised and is_group_timeout(first.raised.message):
            trial.peers = [one for one in trial.snapshot() if one.pid]
        elif first is not None and first.raised:
            with trial.clock_stopped():
                trial.collect_collectives()
        with trial.clock_stopped() if self.tears_down else contextlib.nullcontext():
            self.end()
        return first if check or self._awaits_group or first in self._skippers() else None

    def _is_over(self, check: bool) -> bool:
        # Without `check` the others run on, unless they are still waiting for their group.
        if self._skippers() or (self._failed and (check or self._awaits_group)):
            return True
        for member in self._failed:
            member.dismiss()
        return all(self._is_done(member) for member in self.members)

    def _is_done(self, member: RankProcess) -> bool:
        """Not at its report, unless it's kept: it may yet crash on its way out."""
        return member.exitcode is not None or bool(
            self.is_kept and member.report and not member.raised
        )

    def _all_done(self) -> bool:
        return all(self._is_done(member) or member.raised for member in self.members)

    def _skippers(self) -> Sequence[RankProcess]:
        return [member for member in self.members if member.raised and member.raised.verdict]

    def _has_clear_failure(self) -> bool:
        return not all(map(_is_echo, self._failed))

    def _first_failure(self) -> RankProcess | None:
        return min(self._failed, key=_is_echo, default=None)

    def end(self) -> None:
        """End those still at work. One that has raised leaves by itself, with its own status."""
        deadline = now() + (_TEARDOWN_SECONDS if self.tears_down else _GRACE_SECONDS / 2)
        # Again and again: Python misses a signal that comes as a thread is about to block.
        while not self._all_gone() and now() < deadline:
            for member in self.members:
                if not member.raised:
                    (member.interrupt if self.tears_down else member.kill)()
            for member in self.members:
                member.dismiss()
            self.pump(self._all_gone, _REMINDER_SECONDS)
        for member in self.members:
            member.kill()
        self.pump(self._all_gone, _DEATH_SECONDS)

    def _all_gone(self) -> bool:
        return all(member.exitcode is not None or not member.pid for member in self.members)

    def close(self) -> None:
        with self.cleanup:
            try:
                if self.is_kept and all(member.report for member in self.members):
                    for member in self.members:
                        member.send(worker.QUIT)
                    self.pump(self._all_gone, 5 * _GRACE_SECONDS)
                self.end()
            finally:
                for member in self.members:
                    member.close()


def _has_loaded(member: RankProcess) -> bool:
    return member.channel is None or bool(member.said) or member.report is not None


def _is_echo(member: RankProcess) -> bool:
    raised = member.raised
    return raised is not None and lost_its_peer(raised.name, raised.message, raised.last_frame)
