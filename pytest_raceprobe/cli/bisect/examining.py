"""Decides whether one commit has a finding, as `--race-baseline` decides whether a fix holds."""

import os
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from pytest_raceprobe.cli import rerun
from pytest_raceprobe.cli.bisect.checkout import Checkout
from pytest_raceprobe.cli.bisect.place import Place
from pytest_raceprobe.cli.bisect.repository import GitError
from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.experiment.compare import runs_to_rule_out
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.report import files, fixes, words
from pytest_raceprobe.report.model import Entry, Finding, Recheck, Report
from pytest_raceprobe.report.stats import rate

# The trials of each attempt. One is made only if that before it couldn't tell.
_BRIEF, _THOROUGH = (4, 12), (12, 50)
_SECONDS_PER_TRIAL = 10  # on average, at most
_PLAIN_TRIALS = runs_to_rule_out(0.5)  # a test that fails in all of these is broken, and not flaky
# A commit at which the test hangs is given up after this, or so many times the slowest trial.
_LEAST_TIMEOUT, _TIMES_SLOWEST = 10.0, 10


class Result(NamedTuple):
    """What one commit is, in git's terms, and why."""

    mark: Literal["good", "bad", "skip"]
    reason: str
    is_sure: bool = True
    was_carried: bool = False  # the test is HEAD's, since the commit's own didn't run


class Examiner:
    """Runs one finding's test at any commit."""

    def __init__(
        self,
        checkout: Checkout,
        place: Place,
        report: Report,
        entry: Entry,
        finding: Finding,
        folder: Path,
    ) -> None:
        """`folder` is for its own files. Raises UsageError if the test isn't here."""
        self._checkout, self._place = checkout, place
        self._entry, self._finding = entry, finding
        path, separator, name = rerun.locate(entry, finding).partition("::")
        self._path, self._name = Path(os.path.normpath(path)), separator + name
        self.file = os.path.relpath(self._path.resolve(), checkout.top)
        self._seed = report.seed
        self._baseline = folder / "finding.json"
        alone = replace(report, tests=(replace(entry, findings=(finding,)),))
        files.write_json(alone, self._baseline)
        self._options = [*self._as_it_ran(), f"--race-history={folder / 'none'}"]
        self._options += ["--race-explain=0", "-o", f"cache_dir={folder / 'cache'}"]
        self.may_carry = True  # or else a commit that lacks the test is good

    def _as_it_ran(self) -> list[str]:
        settings, replay = self._entry.settings, fixes.to_recheck(self._entry, self._finding).replay
        assert replay is not None
        token = Token.decode(replay.token)
        slowest = 2 ** ((max(self._entry.times, default=0) + 1) / 4) / 1000
        timeout = settings.get("timeout") or token.timeout
        options = [f"--race-timeout={timeout or max(_LEAST_TIMEOUT, _TIMES_SLOWEST * slowest)}"]
        if (settings.get("max_pause") or 0) > Settings.max_pause:
            options.append(f"--race-max-pause={settings['max_pause']}")
        return options + ["--race-isolate"] * token.isolate

    def can_pass_at_head(self) -> bool:
        """Whether the test runs in this place at all. It may need a file that git doesn't track."""
        self._place.go_to(self._checkout.head)
        try:
            runs = (self._run(trials, "--race-jitter=off") for trials in (1, _PLAIN_TRIALS))
            return any(entry.failures < entry.trials for entry in runs)
        except rerun.NotRun:
            return False

    def examine(self, commit: str, *, thoroughly: bool = False) -> Result:
        for paths in self._to_carry(commit):
            try:
                self._place.go_to(commit, paths)
            except GitError as error:
                return Result("skip", f"it can't be checked out: {words.one_line(str(error))}")
            try:
                return self._probe(thoroughly)._replace(was_carried=bool(paths))
            except rerun.NotRun as error:
                reason = error.reason
            if not self.may_carry:
                return Result("good", "it doesn't have the test")
        return Result("skip", f"the test can't run: {reason}")

    def _to_carry(self, commit: str) -> list[list[str]]:
        """List what to take from HEAD: nothing, the test's file, and then its helpers too."""
        checkout, home = self._checkout, PurePath(self.file).parent
        between = ("--name-status", "--no-renames", commit, checkout.head)
        listed = checkout.paths("diff", *between)
        changes = dict(zip(listed[1::2], listed[::2], strict=True))

        def is_helper(path: PurePath, status: str) -> bool:
            if path.name == "conftest.py":
                return status != "D" and home.is_relative_to(path.parent)
            # Beside a test there may also be the code under test, which must stay as it was.
            return status == "A" and path.is_relative_to(home)

        own = [self.file] if self.file in changes else []
        helpers = [path for path, status in changes.items() if is_helper(PurePath(path), status)]
        helpers = [path for path in helpers if path != self.file]
        return [[], *([own] if own else []), *([own + helpers] if helpers else [])]

    def _run(self, trials: int, *options: str) -> Entry:
        self._seed += 1
        limits = [f"--race-trials={trials}", f"--race-duration={_SECONDS_PER_TRIAL * trials}"]
        given = [*self._options, *limits, f"--race-seed={self._seed}", *options]
        # An old commit may lack the ini file from which the test's id starts.
        path, within = str(self._place.path(self._path)), self._entry.nodeid.partition("::")[0]
        given += [f"--rootdir={path.removesuffix(within)}"] if path.endswith(within) else []
        return self._place.run_pytest(path + self._name, given)

    def _probe(self, thoroughly: bool) -> Result:
        if not self._place.path(self._path).exists():
            raise rerun.NotRun("its file isn't there")
        for trials in _THOROUGH if thoroughly else _BRIEF:
            stop_after = f"--race-stop-after={3 if thoroughly else 1}"
            entry = self._run(trials, f"--race-baseline={self._baseline}", stop_after)
            if entry.natural.failures and (broken := self._always_fails()):
                raise rerun.NotRun(f"it always fails, with {broken}")
            if not entry.rechecks:
                return Result("skip", "; ".join(entry.notes) or "its replay wasn't run")
            if (recheck := entry.rechecks[0]).verdict != "unknown":
                break
        return _result(recheck)

    def _always_fails(self) -> str | None:
        """Return the failure of a test that is simply broken here, which hides the finding."""
        if self._finding.natural and rate(self._entry.natural) >= 0.5:
            return None  # it has never passed much
        entry = self._run(_PLAIN_TRIALS, "--race-jitter=off", f"--race-stop-after={_PLAIN_TRIALS}")
        is_broken = entry.findings and entry.failures == entry.trials
        return entry.findings[0].summary if is_broken else None


def _result(recheck: Recheck) -> Result:
    if recheck.shows_as:
        return Result("skip", f"its replay fails in another way: {recheck.shows_as}")
    if recheck.verdict == "still_fails":
        return Result("bad", words.recheck_grounds(recheck))
    if recheck.verdict == "unknown":
        return Result("good", f"probably: {words.recheck_grounds(recheck)}", is_sure=False)
    replayed = "its replay passes" if recheck.reached else "the paused line isn't there"
    return Result("good", f"{replayed}; {recheck.reason}" if recheck.trials else recheck.reason)
