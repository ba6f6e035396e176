"""The `ranks` fixture."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from pytest_raceprobe import values
from pytest_raceprobe.diagnose.stacks import format_frames
from pytest_raceprobe.diagnose.symptom import context_advice
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.processes.carrying import flat_warnings
from pytest_raceprobe.ranks.carried import Carried
from pytest_raceprobe.ranks.failure import outputs, rank_failure, stuck_leaving
from pytest_raceprobe.ranks.launcher import Launcher
from pytest_raceprobe.ranks.results import RankFailure, RankResult
from pytest_raceprobe.ranks.shipping import Unsendable
from pytest_raceprobe.ranks.supervisor import RankSupervisor
from pytest_raceprobe.ranks.worker import Job


class Ranks:
    """Starts the ranks that the test's `ranks` marker describes."""

    def __init__(self, launcher: Launcher, trial: Trial, carry_over: Callable[[], Carried]) -> None:
        self._launcher, self._trial, self._carry_over = launcher, trial, carry_over
        self.world_size: int = launcher.settings.world_size
        self.start_method: str = launcher.settings.start_method
        self.backend: str | None = launcher.settings.backend
        #: Make barriers, values and queues in this context.
        self.context: Any = multiprocessing.get_context(self.start_method)
        trial.may_stay_open = False  # kept ranks join each trial by its epoch
        launcher.expect(trial)

    def __repr__(self) -> str:
        return f"<Ranks {self.world_size} by {self.start_method}, backend {self.backend}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A closure that reads `ranks.world_size` takes the whole fixture along."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return SimpleNamespace, (), public

    def spawn(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        world_size: int | None = None,
        env: Mapping[str, object] | None = None,
        check: bool = True,
    ) -> list[RankResult]:
        """Call `fn(rank, *args, **kwargs)` in every rank, and wait for all of them to exit.

        With `check`, a rank that raises, dies or exits non-zero ends the others and raises
        RankFailure. Without it the others run on, and the results say what happened.
        """
        __tracebackhide__ = True
        if not callable(fn):
            raise UsageError(
                f"ranks.spawn takes a function, not {fn!r}: write spawn(fn, args=(...))"
            )
        if isinstance(args, str | bytes) or not isinstance(args, Iterable):
            raise UsageError(f"ranks.spawn takes a tuple as args: write args=({args!r},)")
        if not isinstance(kwargs, Mapping | None):
            raise UsageError(f"ranks.spawn takes a dict as kwargs, not {kwargs!r}")
        return self._run(Job(fn, tuple(args), dict(kwargs or {})), world_size, env, check=check)

    def _run(
        self,
        job: Job,
        world_size: int | None = None,
        env: Mapping[str, object] | None = None,
        *,
        check: bool = True,
        answer: Callable[[bytes], bytes] | None = None,
        tears_down: bool = False,
    ) -> list[RankResult]:
        __tracebackhide__ = True
        try:
            supervisor = self._launcher.launch(
                self._trial, job, self._size(world_size), _as_text(env), self._carry_over()
            )
        except Unsendable as error:
            raise UsageError(
                error.explain(job, can_fork=not self._launcher.settings.reuse)
            ) from None
        except RuntimeError as error:
            for context in self._trial.evidence().contexts[:1]:
                error.add_note(context_advice(*context))
            raise
        supervisor.answer = answer and functools.partial(self._answer, answer)
        supervisor.tears_down = tears_down
        return self._finish(supervisor, check)

    def _answer(self, answer: Callable[[bytes], bytes], question: bytes) -> bytes:
        """A rank waits for this, so the trial isn't idle meanwhile."""
        self._trial.shared.set_actor(threading.get_native_id())
        try:
            return answer(question)
        finally:
            self._trial.shared.set_actor(threading.get_native_id(), False)

    def python(
        self,
        source: str | os.PathLike[str],
        *,
        world_size: int | None = None,
        env: Mapping[str, object] | None = None,
        check: bool = True,
    ) -> list[RankResult]:
        """Run source text, or the file at a Path, in a new interpreter per rank, to a full exit."""
        __tracebackhide__ = True
        size = self._size(world_size)
        try:
            supervisor = self._launcher.launch_script(self._trial, source, size, _as_text(env))
        except Unsendable as error:
            raise UsageError(f"the initializer can't be pickled for a script: {error}") from None
        return self._finish(supervisor, check)

    def _size(self, world_size: int | None) -> int:
        if world_size is None:
            return self.world_size
        return int(values.read("world_size", world_size, values.whole_number(1)))

    def _finish(self, supervisor: RankSupervisor, check: bool) -> list[RankResult]:
        __tracebackhide__ = True
        trial = self._trial
        trial.waits_for_ranks = threading.current_thread() is threading.main_thread()
        # This thread only polls from here on, so a held rank needn't wait for it.
        trial.shared.set_actor(threading.get_native_id(), False)
        try:
            first = supervisor.supervise(trial, check=check)
            results = [member.take_result() for member in supervisor.members]
            if not supervisor.is_kept:
                supervisor.close()
        except BaseException as error:
            with contextlib.closing(supervisor):
                self._show_where_ranks_were(supervisor, error)
            raise
        finally:
            trial.waits_for_ranks = False
            trial.shared.set_actor(threading.get_native_id())
            if trial.hang is not None:
                notes = (*stuck_leaving(trial.hang.stacks), *trial.hang.notes)
                trial.hang = replace(trial.hang, notes=notes)
        if trial.hang is not None:
            _echo(results)
            raise RankFailure("the trial ran out of time, so its ranks were ended", 0, results)
        reports = [member.report for member in supervisor.members if member.report]
        for flat in dict.fromkeys(flat for report in reports for flat in report.warned):
            shown = flat_warnings.rebuild(flat)  # it has passed the filters already
            warnings.showwarning(shown.message, shown.category, shown.filename, shown.lineno)
        for text in (text for report in reports for text in report.thread_errors):
            self._launcher.host.warn(text)
        if first is not None and first.has_failed:
            raise rank_failure(self._trial, first, supervisor.members, results)
        self._launcher.late.learn()
        _echo(results)
        if first is not None and first.raised and first.raised.verdict:
            self._launcher.host.conclude(first.raised.verdict, first.raised.message)
        return results

    def _show_where_ranks_were(self, supervisor: RankSupervisor, error: BaseException) -> None:
        """When a time limit, ours or pytest-timeout's, has interrupted the wait."""
        if isinstance(error, KeyboardInterrupt):
            return
        for stack in self._trial.snapshot() if self._trial.hang is None else ():
            if stack.pid and (lines := format_frames(stack.frames)):
                error.add_note("\n".join([f"{stack.actor} was at:", *lines]))
        for section in outputs([member.take_output() for member in supervisor.members]):
            print(section)


def _as_text(env: Mapping[str, object] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise UsageError(f"env takes a dict of variables, such as {{'DEBUG': '1'}}, not {env!r}")
    return {name: str(value) for name, value in (env or {}).items()}


def _echo(results: list[RankResult]) -> None:
    """So that -s shows the ranks' output, and a later failure's report has it."""
    for result in results:
        for text, stream in ((result.stdout, sys.stdout), (result.stderr, sys.stderr)):
            if text:
                stream.write("".join(f"[rank{result.rank}] {line}\n" for line in text.splitlines()))
