"""A run's report: where it's written, and the summary that is printed."""

import time
from collections.abc import Sequence
from pathlib import Path

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.ranks.gpus import visible_gpus
from pytest_raceprobe.report import files, terminal, verdict, words
from pytest_raceprobe.report.environment import describe_environment
from pytest_raceprobe.report.model import Entry, Finding, Report, Shard
from pytest_raceprobe.settings import RunSettings

_MOST_QUIET_TESTS = 30


class Publisher:
    def __init__(self, run: RunSettings, root: Path, *, writes: bool = True) -> None:
        """Raises UsageError now, before any trial, for a path that won't do."""
        self._run, self._root = run, root
        self._started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        named = {"json": run.json, "html": run.html, "markdown": run.markdown}
        self._paths = {kind: path for kind, path in named.items() if path and writes}
        for kind, path in self._paths.items():
            files.check_writable(path, f"--race-{kind}")
        self.baseline = files.read_report(run.baseline) if run.baseline and writes else None

    def replays(self) -> dict[str, list[Finding]]:
        """The baseline's findings that can be run again, by test."""
        tests = self.baseline.tests if self.baseline else ()
        return {
            entry.nodeid: [one for one in entry.findings if one.confirmed and one.kind != "timing"]
            for entry in tests
        }

    def _report(self, entries: Sequence[Entry], *, described: bool) -> Report:
        shard = self._run.shard and Shard(*self._run.shard)
        gpus = [gpu.name for gpu in visible_gpus()] if described else []
        environment = describe_environment(self._root, gpus) if described else {}
        return Report(self._run.seed, self._started, shard or None, environment, tuple(entries))

    def write(self, entries: Sequence[Entry]) -> None:
        """Writes every file that it can before it raises UsageError for the others."""
        report = self._report(entries, described=bool(self._paths))
        errors = []
        for kind, path in list(self._paths.items()):
            try:
                if kind == "json":
                    files.write_json(report, path)
                else:
                    write = files.write_html if kind == "html" else files.write_markdown
                    write([report], path, self.baseline)
            except UsageError as error:
                errors.append(f"--race-{kind}: {error}")
                del self._paths[kind]
        if errors:
            raise UsageError("\n".join(errors))

    def summary(self, entries: Sequence[Entry]) -> list[str]:
        ran = [entry for entry in entries if entry.trials or entry.outcome == "interrupted"]
        ran += [entry for entry in entries if not entry.trials and (entry.missing or entry.lost)]
        quiet = [entry for entry in ran if _is_quiet(entry)]
        if len(quiet) <= _MOST_QUIET_TESTS:
            quiet = []
        left_out = set(map(id, quiet))
        lines = []
        for entry in sorted(ran, key=lambda one: bool(one.findings or verdict.defects(one))):
            if id(entry) not in left_out:
                lines += [*terminal.entry_lines(entry, (), str(self._paths.get("json", ""))), ""]
        if quiet:
            trials = words.count(sum(entry.trials for entry in quiet), "trial")
            lines += [f"{len(quiet)} tests passed all of their {trials}", ""]
        if self.baseline is not None and ran:
            comparison = terminal.comparison_lines(
                self.baseline, self._report(entries, described=False)
            )
            lines += ["Against the baseline:", *comparison, ""]
        lines += [f"seed {self._run.seed} (--race-seed={self._run.seed})"] if ran else []
        return lines + [f"{kind} report: {path}" for kind, path in self._paths.items()]


def _is_quiet(entry: Entry) -> bool:
    told = entry.findings or entry.rechecks or entry.gone or entry.ruled_out or entry.unprobed
    return entry.outcome == "passed" and not (told or entry.not_probed)
