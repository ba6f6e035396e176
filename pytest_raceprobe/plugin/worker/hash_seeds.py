"""Shares a test's trials among new interpreters, and finds the failures that follow their seeds."""

import contextlib
import itertools
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.engine import causes
from pytest_raceprobe.engine.rechecking import under_other_hash_seeds
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.schedule import ConditionValue, Schedule
from pytest_raceprobe.model.seeds import Part, seed_for
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plugin.output.result import ProbeResult, join
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.worker import new_interpreter
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report.model import Counts, Entry, Finding, Recheck, Replay
from pytest_raceprobe.report.runs.merge import add
from pytest_raceprobe.report.text.progress import Progress
from pytest_raceprobe.system.clock import now

# More than one, since an interpreter also keeps what it drew or raced for at import.
_CONFIRMING_INTERPRETERS, _CONFIRMING_TRIALS = 4, 5
# Fresh seeds that are tried for one that passes, if none of the trials' did.
_MOST_CONTROLS = 6
_TRIALS_BESIDE_RECHECK = 20


def seed_in(token: Token | None) -> int | None:
    """The hash seed that a replay needs the test's own process to have."""
    seeds = token.schedule.conditions.get("hash_seed") if token else None
    return seeds.get("main") if isinstance(seeds, dict) else None


def _token_of(finding: Finding) -> Token | None:
    with contextlib.suppress(UsageError):  # the trial loop says so
        return Token.decode(finding.replay.token) if finding.replay else None
    return None


def objections() -> tuple[str, ...]:
    """Why no interpreter can be given a seed of ours."""
    if sys.flags.ignore_environment:
        return ("under -E or -I an interpreter can't be given a hash seed, so none was started",)
    return (hash_seed.USERS_NOTE,) if hash_seed.is_users(os.environ) else ()


@dataclass
class Interpreters:
    """The interpreters of one test, one after another."""

    probed: Probed
    blank: ProbeResult
    seed: int
    part: Part
    open_workspace: Callable[[], Workspace]
    command: Callable[[str], Sequence[str]]  # the words that replay a token
    on_progress: Callable[[Callable[[], Progress]], None]
    interrupt: BaseException | None = None
    _results: dict[int, ProbeResult] = field(default_factory=dict)  # by hash seed
    _began: float = field(default_factory=now)

    def run(self, budget: float | None, rechecks: Sequence[Finding]) -> ProbeResult:
        """After a Ctrl-C too, which is then left in `interrupt`."""
        is_counting = True
        try:
            self._run_trials(budget, rechecks)
            is_counting = False
            if self.probed.settings.explains:
                self._explain(now() + self.probed.settings.explain)
        except KeyboardInterrupt as interrupt:
            self.interrupt = interrupt
        result = self._joined()
        entry = replace(result.entry, seconds=round(now() - self._began, 3))
        return replace(
            result, entry=replace(entry, stopped_by="interrupt") if is_counting else entry
        )

    def so_far(self) -> Entry:
        return self._joined().entry

    def recheck(self, findings: Sequence[Finding]) -> tuple[list[Finding], list[Recheck]]:
        """Runs the replays that need an interpreter. Returns the others, and the results."""
        others: list[Finding] = []
        results: list[Recheck] = []
        for finding in findings if self.part.number == 0 else ():
            token = _token_of(finding)
            if token is not None and token.after:
                results += self._recheck_after(tuple(token.after), finding)
            elif (seed := seed_in(token)) is None:
                others.append(finding)
            else:
                settings = replace(self._plain(1), jitter="off")
                replayed = self._run_one(seed, settings, rechecks=[finding]).entry.rechecks
                results += [self._with_other_seeds(one, settings) for one in replayed]
        return others, results

    def _recheck_after(self, earlier: tuple[str, ...], finding: Finding) -> Sequence[Recheck]:
        """The trials there aren't counted, but their number bounds the recheck's own search."""
        settings = replace(self._plain(_TRIALS_BESIDE_RECHECK), jitter="off", stop_after=1)
        result = self._run_one(self._draw(0), settings, rechecks=[finding], earlier=earlier)
        return result.entry.rechecks

    def _with_other_seeds(self, recheck: Recheck, settings: Settings) -> Recheck:
        """Any edit may make one hash seed pass, so a fix has to hold under others too."""
        if recheck.failures:
            return recheck
        seeds = (self._draw(-number) for number in itertools.count(1))
        runs = ((seed, self._run_one(seed, settings).entry) for seed in seeds)
        return under_other_hash_seeds(recheck, runs, self.probed.settings.trials)

    def _progress(self) -> Progress:
        entry = self.so_far()
        left = None
        if entry.trials and entry.requested:
            left = (entry.requested - entry.trials) * (now() - self._began) / entry.trials
        return Progress(entry.trials, entry.requested, entry.failures, left)

    def _joined(self) -> ProbeResult:
        if not self._results:
            return self.blank
        result, blank = join(list(self._results.values())), self.blank
        entry = replace(result.entry, requested=blank.entry.requested)
        return replace(result, entry=entry, key=blank.key, share=blank.share, shares=blank.shares)

    def _draw(self, number: int) -> int:
        drawn = seed_for(self.seed, self.probed.item.nodeid, "hash", self.part.number, number)
        return 1 + drawn % (hash_seed.SEEDS - 1)

    def _run_trials(self, budget: float | None, rechecks: Sequence[Finding]) -> None:
        probed, settings = self.probed, self.probed.settings
        pinned = seed_in(settings.replay)
        count = 1 if pinned is not None else settings.interpreters
        count = max(1, min(count, self.blank.entry.requested or count))
        deadline = now() + (budget or 0.0)
        for number in range(count):
            so_far = self.so_far()
            hits = sum(one.count for one in so_far.findings if one.is_target)
            failures = hits if settings.target else so_far.failures
            stop_after = settings.stop_after and settings.stop_after - failures
            is_over = (so_far.error, so_far.skipped, so_far.gave_up) != (None, None, None)
            if is_over or (stop_after is not None and stop_after <= 0):
                self._mark_last("failures" if not is_over else so_far.stopped_by)
                return
            if budget is not None and number and now() >= deadline:
                self._mark_last("time")
                return
            seed = self._draw(number) if pinned is None else pinned
            duration = settings.duration and settings.duration / count
            self._results[seed] = self._run_one(
                seed,
                replace(settings, stop_after=stop_after, duration=duration),
                is_counted=True,
                share=probed.share * count + number,
                shares=probed.shares * count,
                budget=budget and max(0.001, deadline - now()) / (count - number),
                rechecks=rechecks,
            )

    def _mark_last(self, stopped_by: Any) -> None:
        seed, last = [*self._results.items()][-1]
        self._results[seed] = replace(last, entry=replace(last.entry, stopped_by=stopped_by))

    def _run_one(
        self, seed: int, settings: Settings, *, is_counted: bool = False, **details: Any
    ) -> ProbeResult:
        item, workspace, latest = self.probed.item, self.open_workspace(), self.blank

        def on_answer(result: ProbeResult) -> None:
            nonlocal latest
            latest = result
            if is_counted:
                self._results[seed] = result
                self.on_progress(self._progress)

        folder = tempfile.mkdtemp(dir=workspace.scratch(""))
        details.setdefault("earlier", tuple(settings.replay.after) if settings.replay else ())
        assignment = Assignment(
            folder, str(item.path), item.nodeid, settings, seed=self.seed, **details
        )
        try:
            error = new_interpreter.run(item.config, workspace, assignment, seed, on_answer)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if error is not None:
            entry = replace(latest.entry, error=error, stopped_by="failures")
            return replace(latest, entry=entry)
        if latest.entry.stopped_by == "interrupt":
            raise KeyboardInterrupt  # as the test has, or it has called pytest.exit
        return latest

    def _plain(self, trials: int) -> Settings:
        settings = self.probed.settings
        return replace(settings, trials=trials, stop_after=None, duration=None, explains=False)

    def _explain(self, deadline: float) -> None:
        """A hash seed holds for a whole interpreter, so it's suspected where all trials failed."""
        explained: set[str] = set()
        for seed, result in list(self._results.items()):
            entry = result.entry
            for finding in entry.findings:
                is_suspect = finding.count == entry.trials and not finding.confirmed
                if is_suspect and finding.id not in explained:
                    explained.add(finding.id)
                    found = self._confirm(finding, seed, deadline)
                    self._results[seed] = replace(result, entry=replace(entry, findings=(found,)))

    def _confirm(self, finding: Finding, seed: int, deadline: float) -> Finding:
        def counts(result: ProbeResult) -> Counts:
            same = [one.count for one in result.entry.findings if one.id == finding.id]
            return Counts(result.entry.trials, sum(same))

        def is_clean(one: Counts) -> bool:
            return one.trials > 0 and not one.failures

        controls = [counts(result) for other, result in self._results.items() if other != seed]
        while not any(map(is_clean, controls)):
            if len(controls) >= _MOST_CONTROLS or now() > deadline:
                return finding
            alone = replace(self._plain(1), jitter="off", replay=None)
            controls.append(counts(self._run_one(self._draw(-len(controls) - 1), alone)))
        settings = self.probed.settings
        conditions: dict[str, ConditionValue] = {"hash_seed": {"main": seed}}
        schedule = Schedule(records="nothing", conditions=conditions)
        token = Token(self.probed.item.nodeid, schedule, None, settings.isolate)
        runs: list[Counts] = []
        for left in range(_CONFIRMING_INTERPRETERS, 0, -1):
            share = max(0.001, deadline - now()) / left
            replay = replace(self._plain(_CONFIRMING_TRIALS), jitter="pinned", duration=share)
            runs.append(counts(self._run_one(seed, replace(replay, replay=token))))
            if not 0 < runs[-1].failures == runs[-1].trials:
                return finding
        text, total = token.encode(), add(runs)
        command = shlex.join(self.command(text))
        return replace(
            causes.with_seeds(finding, conditions),
            replay=Replay(text, total.trials, total.failures, add(controls), command),
            explanation="; ".join(causes.cures(conditions)),
            schedule=text,
            schedule_command=command,
        )
