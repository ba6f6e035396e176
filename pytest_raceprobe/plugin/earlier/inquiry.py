"""Asks, once a test's own trials are over, what other tests have to do with its result."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import pytest

from pytest_raceprobe.config.settings import PINNED_TRIALS, Settings
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.engine.session import SERIAL_NOTE
from pytest_raceprobe.experiment.budget import OutOfTime
from pytest_raceprobe.explain.confirm import LEAST_RUNS
from pytest_raceprobe.model.target import SameFinding
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plugin.earlier import hunches, suspects
from pytest_raceprobe.plugin.earlier.elsewhere import Elsewhere, Visit
from pytest_raceprobe.plugin.earlier.hunt import (
    Hunt,
    Tests,
    replaying,
    trials_to_miss,
    until_it_fails,
)
from pytest_raceprobe.plugin.earlier.wording import left_outside, with_earlier_tests
from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.select.sightings import Sighting
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.plugin.worker.watch import Watch
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report import verdict, words
from pytest_raceprobe.report.model import STRIP_LIMIT, Counts, Entry, Finding, Target
from pytest_raceprobe.system.clock import now

# A failure with no replay is looked for there only if this is enough to tell that it has gone.
_SEARCH_SECONDS = 5.0


class Inquiry:
    """One test's. `entry` is its result as it stands, whenever that is read."""

    def __init__(
        self,
        probed: Probed,
        entry: Entry,
        elsewhere: Elsewhere,
        *,
        seen: Sighting | None,
        open_workspace: Callable[[], Workspace],
        seed: int,
        command: Callable[[str], Sequence[str]],
        on_progress: Callable[[], None],
    ) -> None:
        self.entry, self._item, self._settings = entry, probed.item, probed.settings
        self._elsewhere, self._open_workspace, self._seed = elsewhere, open_workspace, seed
        self._share, self._shares = probed.share, probed.shares
        self._seen, self._command, self._on_progress = seen, command, on_progress
        tests = collection.of(self._item.config)
        known = set(tests.items)  # under xdist, a further share of a test is another item
        self._has_run = [one for one in tests.has_run if one in known and one is not self._item]
        self._locator = Locator([str(self._item.path)], str(self._item.config.rootpath))
        self._attempts: tuple[Sequence[str], Sequence[str]] = ((), ())
        self._checked_ids: set[str] = set()
        self._deadline = self._last_deadline = 0.0

    @functools.cached_property
    def _other_modules(self) -> list[pytest.Module]:
        return suspects.other_modules(self._item, collection.of(self._item.config).items)

    @property
    def unchecked(self) -> list[Finding]:
        """The findings that are still to be tried in a new process."""
        findings = [one for one in self.entry.findings if one.id not in self._checked_ids]
        findings = [one for one in findings if self._settings.explains and self._check_for(one)]
        return findings if findings and (self._has_run or self._other_modules) else []

    @property
    def lacks_target(self) -> bool:
        """Whether the JUnit file's failure hasn't come."""
        entry = self.entry
        # An earlier test is the likelier cause of one that only long lateness has brought on.
        has_come = any(
            one.is_target and not verdict.needs_long_lateness(entry, one) for one in entry.findings
        )
        return self._seen is not None and entry.target is not None and not has_come

    def pursue(self, seconds: float) -> None:
        """Do all that there is to do, within these seconds and the test's `explain`.

        A test with earlier tests to try has had only a few of its trials. It gets the rest if none
        of those brings the target on.
        """
        is_short = self.entry.stopped_by == "trials" and self.entry.trials != self.entry.requested
        was_brief = is_short and self._seen and suspects.ran_before(self._item, self._seen)
        explain = min(self._settings.explain or Settings.explain, seconds)
        self._deadline, self._last_deadline = now() + explain, now() + seconds
        self._check_findings()
        if self._seen is not None and self.lacks_target:
            self._look_for_target(self._seen, explain)
        if was_brief and not self.entry.findings:
            self._run_in_full()
            self._check_findings()

    def _run(
        self,
        earlier: Tests,
        settings: Settings,
        watch: Watch | None = None,
        *,
        afresh: bool = False,
    ) -> Visit:
        def meanwhile(_: object = None) -> None:
            self._on_progress()
            if now() >= self._deadline:
                raise OutOfTime

        meanwhile()
        explain = min(settings.explain or Settings.explain, (self._deadline - now()) / 2)
        job = self._job(replace(settings, explain=explain, debug=None))
        ids = tuple(one.nodeid for one in earlier)
        job = replace(job, earlier=ids, watch=watch, restores_files=True)
        # With no other module collected, a fork is the same thing.
        afresh = afresh and bool(self._other_modules)
        visit = self._elsewhere.run(job, self._open_workspace(), meanwhile, afresh=afresh)
        if visit.is_complete:
            return visit
        return replace(visit, entry=Entry(job.nodeid, error=visit.entry.error))

    def _job(self, settings: Settings) -> Assignment:
        return Assignment(str(self._item.path), self._item.nodeid, settings, seed=self._seed)

    def _check_findings(self) -> None:
        """See that each finding also comes in a new process. If one doesn't, find what it needs."""
        for finding in self.unchecked:
            try:
                checked = self._checked(finding)
            except OutOfTime:
                checked = not_tried(finding, "the time ran out")
            findings = tuple(checked if one is finding else one for one in self.entry.findings)
            self.entry = replace(self.entry, findings=findings)
            self._checked_ids.add(finding.id)

    def _checked(self, finding: Finding) -> Finding:
        check = self._check_for(finding)
        assert check is not None
        alone = self._run((), check, afresh=True).entry
        if alone.failures or any(one.id == finding.id for one in alone.findings):
            return finding
        if alone.trials != check.trials:
            return not_tried(finding, alone.error or alone.skipped or "it ran too few trials")
        sought = replace(self._settings, target=SameFinding(finding.summary, finding.id))
        hunt = Hunt(self._run, sought)
        with contextlib.suppress(OutOfTime):
            # A fork has imported all the modules, so if it fails there, no test needs to have run.
            may_be_import = self._other_modules and self._elsewhere.forks
            hunt.afresh = bool(may_be_import and self._run((), check).entry.failures)
        ran: list[Tests] = [] if hunt.afresh else [self._has_run]
        imported = [self._other_modules] if hunt.afresh or not self._elsewhere.forks else []
        likely = [] if hunt.afresh else hunches.likeliest(self._item, self._has_run)
        hunt.pursue(filter(None, (*ran, *imported)), suspects.guesses(likely, self._has_run))
        if hunt.found:
            return with_earlier_tests(finding, hunt, self._locator, self._command)
        searched = "wasn't found in time" if hunt.has_run_out else "doesn't come of one run of each"
        explanation = (
            f"it passed {words.count(alone.trials, 'trial')} in a new process, so it needs "
            f"something that this one had, such as what earlier tests left. That {searched}"
        )
        return replace(
            finding, replay=None, schedule=None, schedule_command="", explanation=explanation
        )

    def _check_for(self, finding: Finding) -> Settings | None:
        """Return how to look for a finding in a new process, if that can tell anything."""
        entry, settings = self.entry, self._settings
        is_own_doing = any(one.kind == "earlier_trial" for one in finding.conditions)
        if is_own_doing or (finding.kind == "timing" and not finding.count):
            return None
        if (replay := finding.confirmed) is not None:
            trials = min(PINNED_TRIALS, trials_to_miss(Counts(replay.trials, replay.failures)))
            return replaying(settings, Token.decode(replay.token), trials)
        if not finding.count or verdict.only_warns(entry, finding):
            return None
        trials = trials_to_miss(Counts(entry.trials, finding.count))
        is_quick = trials * (entry.first_trial_seconds or 0.0) < _SEARCH_SECONDS
        if not (is_quick or finding.count == entry.trials):
            return None
        trials = trials if is_quick else min(trials, LEAST_RUNS)
        return replace(until_it_fails(settings, trials, None), target=SameFinding("", finding.id))

    def _look_for_target(self, seen: Sighting, seconds: float) -> None:
        """Run the tests that came before it in the JUnit file."""
        entry, target = self.entry, self.entry.target
        assert target is not None
        hunt = Hunt(self._run, self._settings)
        item, before = self._item, suspects.ran_before(self._item, seen)
        likely = hunches.likeliest(item, before)
        hunt.pursue(
            suspects.in_that_run(item, seen, likely, seconds),
            suspects.guesses(likely, before),
        )
        if hunt.found is None:
            self._attempts = _attempts(hunt, item, seen)
            self.entry = replace(entry, target=self._with_attempts(target))
            return
        assert hunt.visit is not None
        finding = with_earlier_tests(
            replace(hunt.found, natural=0), hunt, self._locator, self._command
        )
        if not hunt.culprits and hunt.visit.entry.natural.failures:
            finding = replace(finding, notes=(*finding.notes, left_outside(hunt, self._locator)))
        self.entry = _with_trials(entry, hunt.visit.entry, finding)
        self._checked_ids.add(finding.id)

    def _run_in_full(self) -> None:
        """Take the result of the test's full trials in place of the few that came first."""
        if (began := now()) >= self._last_deadline:
            self.entry = replace(self.entry, stopped_by="time")
            return
        job = replace(self._job(self._settings), deadline=self._last_deadline)
        job = replace(job, share=self._share, shares=self._shares)
        entry = self._elsewhere.run(
            job, self._open_workspace(), lambda _: self._on_progress(), afresh=False
        ).entry
        if entry.target is not None and not entry.target.reproduced:
            entry = replace(entry, target=self._with_attempts(entry.target))
        if entry.error or entry.findings or entry.trials >= self.entry.trials:
            self.entry = replace(entry, rechecks=self.entry.rechecks)
        else:
            self.entry = replace(self.entry, stopped_by=entry.stopped_by)
        self._deadline = min(self._deadline + now() - began, self._last_deadline)

    def _with_attempts(self, target: Target) -> Target:
        tried, steps = self._attempts
        return replace(
            target, tried=(*target.tried, *tried), next_steps=(*steps, *target.next_steps)
        )


def not_tried(finding: Finding, why: str) -> Finding:
    """Say that a finding may need what earlier tests left, for all that is known."""
    first_line = words.one_line(why.partition("\n")[0])
    what = "its replay" if finding.confirmed else "it"
    note = f"{what} couldn't be tried in a new process, without the other tests: {first_line}"
    return replace(finding, notes=(*finding.notes, note))


def _attempts(hunt: Hunt, item: pytest.Item, seen: Sighting) -> tuple[list[str], list[str]]:
    """Say what a hunt tried in vain, and what would let it try more."""
    tried = [
        f"{words.count(entry.trials, 'trial')} after {words.count(len(tests), 'other test')}"
        + (f", since {words.one_line(entry.error.split(chr(10))[0])}" if entry.error else "")
        for tests, entry in hunt.tried
    ]
    tried += [f"not after {test}, which ends its process here" for test in hunt.fatal]
    if hunt.stopped_in:
        tried.append(f"other tests before it, until the time ran out in {hunt.stopped_in}")
    steps = []
    if absent := sum(test is None for test, _ in seen.suite[: seen.position]):
        steps.append(
            f"give pytest the same paths as in that run: {absent} of the tests before this one "
            "weren't collected"
        )
    if deselected := suspects.deselected_before(item, seen):
        steps.append(
            f"select the same tests as in that run: {deselected} of the tests before this one are "
            "deselected, so they weren't run"
        )
    if hunt.has_run_out:
        seconds = max(2 * Settings.explain, 4 * suspects.seconds_before(seen))
        steps.append(
            "give the tests that ran before it more time, within any duration or budget: "
            f"--race-explain={math.ceil(seconds / 60)}m"
        )
    return tried, steps


def _with_trials(entry: Entry, after: Entry, finding: Finding) -> Entry:
    """Count the trials that followed the earlier tests as provoked: no natural rate is theirs."""
    assert entry.target is not None
    passes = after.trials - after.failures
    added = passes + finding.count
    others = [one for one in entry.findings if not one.is_target]
    notes = [note for note in entry.notes if note != SERIAL_NOTE]
    notes.append(
        f"the target didn't come alone. It came in {finding.count} of "
        f"{words.count(added, 'trial')} after other tests, counted as provoked"
    )
    return replace(
        entry,
        notes=tuple(notes),
        requested=entry.requested and entry.trials + added,
        provoked=Counts(entry.provoked.trials + added, entry.provoked.failures + finding.count),
        first_failure=entry.first_failure or entry.trials + added,
        strip=(entry.strip + "," * passes + "f" * finding.count)[:STRIP_LIMIT],
        findings=(finding, *others),
        target=Target(entry.target.text, reproduced=True),
    )
