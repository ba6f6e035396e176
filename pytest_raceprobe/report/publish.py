"""A run's report: where it's written, and the summary that is printed."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_raceprobe.config.gpu_inventory import visible_gpus
from pytest_raceprobe.config.settings import RunSettings
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import files, fixes, words
from pytest_raceprobe.report.environment import describe_environment
from pytest_raceprobe.report.formats import FORMATS, github
from pytest_raceprobe.report.model import Entry, Finding, Report, Shard
from pytest_raceprobe.report.text import rates, terminal


class Publisher:
    """Turns the results of one run into its files and its summary."""

    def __init__(self, run: RunSettings, root: Path, *, writes: bool = True) -> None:
        """Raises UsageError now, before any trial, for a path that won't do."""
        self._run, self._root = run, root
        self._started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self._annotates = writes and github.is_running_us()
        named = {name: getattr(run, name, None) for name in FORMATS}
        unwanted = (None, Path(os.devnull))
        self._paths = {
            kind: path for kind, path in named.items() if writes and path not in unwanted
        }
        for kind, path in self._paths.items():
            files.check_writable(path, f"--race-{kind}")
        self.earlier: Sequence[Report] = ()  # oldest first; the files show them as a trend
        self.unfinished = False
        self.not_started: tuple[str, ...] = ()
        self.baseline = files.read_report(run.baseline) if run.baseline and writes else None

    def replays(self) -> dict[str, list[Finding]]:
        """For each of the baseline's tests that has findings, those that can be run again."""
        tests = self.baseline.tests if self.baseline else ()
        return {entry.nodeid: _replays(entry) for entry in tests if entry.findings}

    def report(self, entries: Sequence[Entry], *, described: bool) -> Report:
        shard = self._run.shard and Shard(*self._run.shard)
        gpus = [gpu.name for gpu in visible_gpus()] if described else []
        environment = describe_environment(self._root, gpus) if described else {}
        header = (self._run.seed, self._started, shard or None, environment)
        return Report(*header, tuple(entries), self.unfinished, self.not_started)

    def write(self, entries: Sequence[Entry]) -> None:
        """Writes every file that it can before it raises UsageError for the others."""
        report = self.report(entries, described=bool(self._paths))
        errors = []
        if self._run.on_failure and not entries:
            self._paths.pop("markdown", None)  # the answers, if any, are to be all that is appended
        for kind, path in list(self._paths.items()):
            try:
                files.write(kind, [*self.earlier, report], path, self.baseline)
            except UsageError as error:
                errors.append(f"--race-{kind}: {error}")
                del self._paths[kind]
        if errors:
            raise UsageError("\n".join(errors))

    def summary(self, entries: Sequence[Entry], *, verbose: bool = False) -> list[str]:
        """The findings come last, where the eye lands."""
        shown = [entry for entry in entries if _is_news(entry)]
        report = self.report(entries, described=False)
        lines = [f"{kind} report: {path}" for kind, path in self._paths.items()]
        if self._annotates:
            lines += github.render([report], root=self._root).splitlines()
        if self.unfinished and self.not_started:
            lines.append(github.defused(f"UNFINISHED: {words.unfinished(report)}"))
        has_earlier = self.baseline and any(entry.findings for entry in self.baseline.tests)
        if not (shown or has_earlier):
            return lines
        report_file = str(self._paths.get("json", ""))
        results = [*terminal.result_lines(shown, report_file, verbose=verbose), ""] if shown else []
        if self.baseline is not None:
            *tests, headline = terminal.comparison_lines(
                self.baseline, report, verbose=verbose, is_alone=False
            )
            against = ["Against the baseline:", *tests]
            if any(entry.findings for entry in shown):
                results = [*against, "", *results, f"Against the baseline: {headline}", ""]
            else:
                results += [*against, headline, ""]
        results += [*table, ""] if (table := rates.table(entries, verbose=verbose)) else []
        lines += [""] if lines else []
        lines += map(github.defused, results)
        return [*lines, f"seed {self._run.seed} (--race-seed={self._run.seed})"]


def _replays(entry: Entry) -> list[Finding]:
    findings = (fixes.to_recheck(entry, finding) for finding in entry.findings)
    return [replace(finding, history=None) for finding in findings if finding.replay]


def _is_news(entry: Entry) -> bool:
    """pytest has already told of a test that was skipped, or that erred before any trial."""
    was_cut_short = entry.stopped_by in ("time", "interrupt") or entry.missing or entry.lost
    return bool(entry.trials or entry.rechecks or was_cut_short)
