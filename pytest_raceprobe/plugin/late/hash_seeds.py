"""Shares a test's trials among new interpreters, and finds the failures that follow their seeds."""

import contextlib
import itertools
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.engine.findings import Explained, with_seeds
from pytest_raceprobe.engine.recheck import under_other_hash_seeds
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.experiment.budget import Budget, OutOfTime
from pytest_raceprobe.experiment.compare import Answer, Arm, compare, runs_to_rule_out
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.seeds import Part, seed_for
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plugin.earlier.elsewhere import Elsewhere, Visit
from pytest_raceprobe.plugin.output.result import ProbeResult, join
from pytest_raceprobe.plugin.select.collection import Absent
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report.model import Counts, Entry, Finding, Recheck, Replay
from pytest_raceprobe.report.runs.merge import add
from pytest_raceprobe.report.text.progress import Progress
from pytest_raceprobe.system.clock import now

# In each interpreter that confirms a seed. It's interpreters that are compared, since one also
# keeps what it drew or raced for at import.
_CONFIRMING_TRIALS = 2
# Fresh seeds that are tried for one that passes, if none of the trials' did.
_MOST_CONTROLS = runs_to_rule_out(0.5)
_TRIALS_BESIDE_RECHECK = 20


def seed_in(token: Token | None) -> int | None:
    """The hash seed that a replay needs the test's own process to have."""
    seeds = token.schedule.conditions.get("hash_seed") if token else None
    return seeds.get("main") if isinstance(seeds, dict) else None


def _token_of(finding: Finding) -> Token | None:
    with contextlib.suppress(UsageError):  # the trial loop says so
        return Token.decode(finding.replay.token) if finding.replay else None
    return None


def needs_other_process(finding: Finding) -> bool:
    """Whether an earlier finding's replay needs earlier tests, or a hash seed."""
    token = _token_of(finding)
    return token is not None and (bool(token.after) or seed_in(token) is not None)


def objections() -> tuple[str, ...]:
    """Why no interpreter can be given a seed of ours."""
    if sys.flags.ignore_environment:
        return ("under -E or -I an interpreter can't be given a hash seed, so none was started",)
    return (hash_seed.USERS_NOTE,) if hash_seed.is_users(os.environ) else ()


def _undecided(finding: Finding, reason: str) -> Recheck:
    assert finding.replay is not None
    return Recheck(
        finding.summary, finding.replay.token, 0, 0, reason=reason, symptom=finding.symptom
    )


def _lack(absent: Absent) -> str | None:
    """Say which of the tests that a replay runs after couldn't be run."""
    if absent.deselected:
        return f"it runs after {', '.join(absent.deselected)}, which this run deselects"
    return f"it ran after {', '.join(absent.gone)}, which no longer exists" if absent.gone else None


@dataclass
class Interpreters:
    """The interpreters of one test, one after another."""

    probed: Probed
    blank: ProbeResult
    seed: int
    part: Part
    elsewhere: Elsewhere
    open_workspace: Callable[[], Workspace]
    command: Callable[[str], Sequence[str]]  # the words that replay a token
    on_progress: Callable[[Callable[[], Progress]], None]
    deadline: float = math.inf
    _results: dict[int, ProbeResult] = field(default_factory=dict)  # by hash seed
    _began: float = field(default_factory=now)
    _is_counting: bool = True

    def run(self, rechecks: Sequence[Finding]) -> None:
        self._began = now()
        self._run_trials(rechecks)
        self._is_counting = False
        if self.probed.settings.explains:
            self._explain(min(self.deadline, now() + self.probed.settings.explain))

    def result(self) -> ProbeResult:
        """Return the result as it stands, after a Ctrl-C too."""
        result = self._joined()
        entry = replace(result.entry, stopped_by="interrupt") if self._is_counting else result.entry
        return replace(result, entry=entry)

    def recheck(self, finding: Finding) -> Sequence[Recheck]:
        """Run the replay of an earlier finding that needs another process."""
        token = _token_of(finding)
        assert token is not None
        if now() >= self.deadline:
            return [_undecided(finding, "the time ran out before its replay")]
        if token.after:
            return self._recheck_after(tuple(token.after), finding)
        settings = replace(self._plain(1), jitter="off")
        replayed = self._run_one(seed_in(token), settings, rechecks=[finding]).entry.rechecks
        return [self._with_other_seeds(one, settings) for one in replayed]

    def _recheck_after(self, earlier: tuple[str, ...], finding: Finding) -> Sequence[Recheck]:
        """The trials there aren't counted, but their number bounds the recheck's own search."""
        settings = replace(self._plain(_TRIALS_BESIDE_RECHECK), jitter="off", stop_after=1)
        seed = seed_in(_token_of(finding))
        try:
            visit = self._visit(seed, settings, rechecks=[finding], earlier=earlier)
        except OutOfTime:
            return [_undecided(finding, "the time ran out in the tests that it runs after")]
        if (lack := _lack(visit.absent)) is None:
            return visit.entry.rechecks
        # Without the tests that brought the failure on, a pass shows nothing.
        failed = [one for one in visit.entry.rechecks if one.verdict == "still_fails"]
        return failed or [_undecided(finding, lack)]

    def _with_other_seeds(self, recheck: Recheck, settings: Settings) -> Recheck:
        """Any edit may make one hash seed pass, so a fix has to hold under others too."""

        def runs() -> Iterator[tuple[int, Entry]]:
            for seed in map(self._draw, itertools.count(-1, -1)):
                if now() >= self.deadline:
                    raise OutOfTime
                yield seed, self._run_one(seed, settings).entry

        if recheck.failures:
            return recheck
        try:
            return under_other_hash_seeds(recheck, runs(), self.probed.settings.trials)
        except OutOfTime:
            reason = "the time ran out before enough other hash seeds were tried"
            return replace(recheck, verdict="unknown", reason=reason)

    def _progress(self) -> Progress:
        entry = self._joined().entry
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

    def _run_trials(self, rechecks: Sequence[Finding]) -> None:
        probed, settings = self.probed, self.probed.settings
        pinned = seed_in(settings.replay)
        count = 1 if pinned is not None else settings.interpreters
        count = max(1, min(count, self.blank.entry.requested or count))
        is_asked = settings.interpreters > 1 and (count > 1 or not settings.replay)
        has_own_seeds = pinned is not None or is_asked
        for number in range(count):
            so_far = self._joined().entry
            hits = sum(one.count for one in so_far.findings if one.is_target)
            failures = hits if settings.target else so_far.failures
            stop_after = settings.stop_after and settings.stop_after - failures
            is_over = (so_far.error, so_far.skipped, so_far.gave_up) != (None, None, None)
            if is_over or (stop_after is not None and stop_after <= 0):
                self._mark_last("failures" if not is_over else so_far.stopped_by)
                return
            if number and now() >= self.deadline:
                self._mark_last("time")
                return
            seed = self._draw(number) if pinned is None else pinned
            duration = settings.duration and settings.duration / count
            self._results[seed] = self._run_one(
                seed if has_own_seeds else None,
                replace(settings, stop_after=stop_after, duration=duration),
                counted_as=seed,
                parts=count - number,
                share=probed.share * count + number,
                shares=probed.shares * count,
                rechecks=rechecks,
            )

    def _mark_last(self, stopped_by: Any) -> None:
        seed, last = [*self._results.items()][-1]
        self._results[seed] = replace(last, entry=replace(last.entry, stopped_by=stopped_by))

    def _run_one(self, seed: int | None, settings: Settings, **details: Any) -> ProbeResult:
        details.setdefault("earlier", tuple(settings.replay.after) if settings.replay else ())
        try:
            visit = self._visit(seed, settings, **details)
        except OutOfTime:
            return replace(self.blank, entry=replace(self.blank.entry, stopped_by="time"))
        entry = visit.entry if visit.result else replace(self.blank.entry, error=visit.entry.error)
        if visit.absent.deselected:
            entry = replace(entry, error=_lack(visit.absent))
        elif visit.absent.gone:
            entry = replace(entry, notes=(*entry.notes, str(_lack(visit.absent))))
        return replace(visit.result or self.blank, entry=entry)

    def _visit(
        self,
        seed: int | None,
        settings: Settings,
        *,
        counted_as: int | None = None,
        parts: int = 1,
        **details: Any,
    ) -> Visit:
        """Run in another process, for one of so many parts of the time that is left.

        It keeps to that time by itself once its trials have begun. Raises OutOfTime before then.
        """

        def count(result: ProbeResult | None) -> None:
            if result is not None and counted_as is not None:
                self._results[counted_as] = result

        def meanwhile(job: Assignment) -> None:
            result, _ = job.latest_answer()
            count(result)
            self.on_progress(self._progress)
            if now() > self.deadline and job.left().running:
                raise OutOfTime

        item, deadline = self.probed.item, now() + (self.deadline - now()) / parts
        job = Assignment(
            str(item.path), item.nodeid, settings, deadline=deadline, seed=self.seed, **details
        )
        visit = self.elsewhere.run(
            job, self.open_workspace(), meanwhile, afresh=True, hash_seed=seed
        )
        count(visit.result)
        if visit.entry.stopped_by == "interrupt":
            raise KeyboardInterrupt  # as the test has, or it has called pytest.exit
        return visit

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

        budget = Budget(now, lambda: deadline - now())
        controls = {
            other: counts(result) for other, result in self._results.items() if other != seed
        }
        while (passing := next((one for one in controls if is_clean(controls[one])), None)) is None:
            if len(controls) >= _MOST_CONTROLS or not budget.allows():
                return finding
            fresh, alone = (
                self._draw(-len(controls) - 1),
                replace(self._plain(1), jitter="off", replay=None),
            )
            controls[fresh] = counts(self._run_one(fresh, alone))
        runs: dict[int, list[Counts]] = {seed: [], passing: []}

        def always_fails(with_seed: int) -> bool:
            replay = replace(
                self._plain(_CONFIRMING_TRIALS), jitter="pinned", replay=self._token(with_seed)
            )
            ran = counts(
                self._run_one(with_seed, replace(replay, duration=max(0.001, budget.seconds_left)))
            )
            if not ran.trials:
                raise OutOfTime
            runs[with_seed].append(ran)
            return ran.failures == ran.trials

        suspect, other = (Arm(partial(always_fails, one)) for one in runs)
        if (
            compare(suspect, other, budget, unless=lambda: suspect.passes or other.failures)
            is not Answer.MORE
        ):
            return finding
        token, total = self._token(seed), add(runs[seed])
        text = token.encode()
        command = shlex.join(self.command(text))
        return replace(
            with_seeds(Explained(finding), token.schedule).in_words(),
            replay=Replay(
                text,
                total.trials,
                total.failures,
                add([*controls.values(), *runs[passing]]),
                command,
            ),
            schedule=text,
            schedule_command=command,
        )

    def _token(self, seed: int) -> Token:
        schedule = Schedule(records="nothing", conditions={"hash_seed": {"main": seed}})
        return Token(self.probed.item.nodeid, schedule, None, self.probed.settings.isolate is True)
