"""Asks, once a test's own trials are over, what other tests have to do with its result."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_raceprobe.config.settings import PINNED_TRIALS, Settings
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.engine.trial_loop import SERIAL_NOTE
from pytest_raceprobe.explain.experiments import OutOfTime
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
from pytest_raceprobe.plugin.worker.watch import Watch
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report import verdict, words
from pytest_raceprobe.report.model import STRIP_LIMIT, Counts, Entry, Finding, Target
from pytest_raceprobe.system.clock import now

# A replay is tried in a new process for up to this long, even when the time is up.
_CHECK_SECONDS = 60.0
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
        workspace: Workspace,
        seed: int,
        budget: float | None,
        command: Callable[[str], Sequence[str]],
        on_progress: Callable[[], None],
    ) -> None:
        self.entry, self._item, self._settings = entry, probed.item, probed.settings
        self._elsewhere, self._workspace, self._seed = elsewhere, workspace, seed
        self._command, self._on_progress = command, on_progress
        tests = collection.of(self._item.config)
        self._collected = tests.items
        known = set(self._collected)  # under xdist, a further share of a test is another item
        self._has_run = [one for one in tests.has_run if one in known and one is not self._item]
        self._other_modules = suspects.one_of_each_other_module(self._item, self._collected)
        self._locator = Locator([str(self._item.path)], str(self._item.config.rootpath))
        self._began, self._first_seconds = now(), entry.seconds
        self._attempts: tuple[Sequence[str], Sequence[str]] = ((), ())
        seconds = self._settings.explain or Settings.explain
        self._seconds = min(seconds, math.inf if budget is None else budget)
        self._deadline = self._began + self._seconds

    def _run(
        self,
        earlier: Tests,
        settings: Settings,
        watch: Watch | None = None,
        *,
        afresh: bool = False,
        deadline: float | None = None,
    ) -> Visit:
        deadline = deadline or self._deadline

        def meanwhile() -> None:
            self._on_progress()
            if now() > deadline:
                raise OutOfTime

        meanwhile()
        explain = min(settings.explain or Settings.explain, (deadline - now()) / 2)
        return self._elsewhere.run(
            *(self._item, replace(settings, explain=explain), earlier, watch),
            workspace=self._workspace,
            seed=self._seed,
            meanwhile=meanwhile,
            # With no other module collected, a fork is the same thing.
            afresh=afresh and bool(self._other_modules),
        )

    def check_findings(self) -> None:
        """See that each finding also comes in a new process. If one doesn't, find what it needs."""
        if not (self._settings.explains and (self._has_run or self._other_modules)):
            return
        for number, finding in enumerate(self.entry.findings):
            with contextlib.suppress(OutOfTime):
                findings = list(self.entry.findings)
                findings[number] = self._checked(finding)
                self.entry = replace(self.entry, findings=tuple(findings))

    def _checked(self, finding: Finding) -> Finding:
        if (check := self._check_for(finding)) is None:
            return finding
        deadline = max(self._deadline, now() + _CHECK_SECONDS * bool(finding.confirmed))
        alone = self._run((), check, afresh=True, deadline=deadline).entry
        if alone.failures:
            return finding
        if alone.trials != check.trials:
            return _unchecked(finding, alone)
        sought = replace(self._settings, target=SameFinding(finding.summary, finding.id))
        hunt = Hunt(self._run, sought)
        with contextlib.suppress(OutOfTime):
            # A fork has imported all the modules, so if it fails there, no test needs to have run.
            may_be_import = self._other_modules and self._elsewhere.forks
            hunt.afresh = bool(may_be_import and self._run((), check).entry.failures)
        ran = [] if hunt.afresh else [self._has_run]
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
            trials = min(PINNED_TRIALS, trials_to_miss(replay.failures / replay.trials))
            return replaying(settings, Token.decode(replay.token), trials)
        if not finding.count or verdict.only_warns(entry, finding):
            return None
        trials = trials_to_miss(finding.count / entry.trials)
        is_quick = trials * (entry.first_trial_seconds or 0.0) < _SEARCH_SECONDS
        if not (is_quick or finding.count == entry.trials):
            return None
        return replace(until_it_fails(settings, trials, None), target=SameFinding("", finding.id))

    def look_for_target(self, seen: Sighting) -> None:
        """Run the tests that came before it in the JUnit file, if the target hasn't come alone."""
        entry, target = self.entry, self.entry.target
        if target is None or any(
            one.is_target and not verdict.only_warns(entry, one) for one in entry.findings
        ):
            return
        hunt = Hunt(self._run, self._settings)
        item, before = self._item, suspects.ran_before(self._item, seen)
        likely = hunches.likeliest(item, before)
        hunt.pursue(
            suspects.in_that_run(item, seen, self._collected, likely, self._seconds),
            suspects.guesses(likely, before),
        )
        if hunt.found is None:
            self._attempts = _attempts(hunt, seen)
            self.entry = replace(entry, target=self._with_attempts(target))
            return
        assert hunt.visit is not None
        finding = with_earlier_tests(
            replace(hunt.found, natural=0), hunt, self._locator, self._command
        )
        if not hunt.culprits and hunt.visit.entry.natural.failures:
            finding = replace(finding, notes=(*finding.notes, left_outside(hunt, self._locator)))
        self.entry = _with_trials(entry, hunt.visit.entry, finding)

    def start_again(self, entry: Entry) -> None:
        """Take the result of the test's full trials in place of the few that came first."""
        if entry.target is not None and not entry.target.reproduced:
            entry = replace(entry, target=self._with_attempts(entry.target))
        self.entry = replace(entry, rechecks=self.entry.rechecks)
        self._deadline += entry.seconds

    def _with_attempts(self, target: Target) -> Target:
        tried, steps = self._attempts
        return replace(
            target, tried=(*target.tried, *tried), next_steps=(*steps, *target.next_steps)
        )

    def so_far(self) -> Entry:
        return replace(self.entry, seconds=round(self._first_seconds + now() - self._began, 3))


def _unchecked(finding: Finding, alone: Entry) -> Finding:
    why = words.one_line((alone.error or alone.skipped or "it ran too few trials").split("\n")[0])
    note = f"its replay couldn't be tried in a new process: {why}"
    return replace(finding, notes=(*finding.notes, note)) if finding.confirmed else finding


def _attempts(hunt: Hunt, seen: Sighting) -> tuple[list[str], list[str]]:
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
    if hunt.has_run_out:
        seconds = max(2 * Settings.explain, 4 * suspects.seconds_before(seen))
        steps.append(
            "give the tests that ran before it more time, within any budget: "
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
