"""Has a run's failures probed once that run is over, and reports the answers.

By then pytest has printed its summary, written its files and settled its exit status, so nothing
that happens here can change them.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.config.settings import RunSettings
from pytest_raceprobe.errors import UsageError, describe
from pytest_raceprobe.plugin import FAILED_RUN_VARIABLE, internals
from pytest_raceprobe.plugin.on_failure import answers, junit_entries
from pytest_raceprobe.plugin.on_failure.failed_run import FailedRun, FailedTest
from pytest_raceprobe.plugin.on_failure.recording import Recording
from pytest_raceprobe.plugin.run import Run, read_settings
from pytest_raceprobe.plugin.select.junit import Case, Ran, Trouble
from pytest_raceprobe.plugin.select.sightings import read_target
from pytest_raceprobe.plugin.worker import file_guard, new_interpreter
from pytest_raceprobe.processes import shutdown
from pytest_raceprobe.processes.child import last_words
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report import words
from pytest_raceprobe.report.formats import github
from pytest_raceprobe.report.history import History
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.report.publish import Publisher
from pytest_raceprobe.system.clock import now

# Of the time, for the last test to be wound down.
_ENDING_SHARE, _MOST_ENDING_SECONDS = 0.1, 8.0
_STOP_SECONDS = 15.0  # that the prober gets for its fixtures, once it has been asked to stop
_AS_A_RANK = "this pytest is itself a rank, and can't start the others again"


def probe_failures(config: pytest.Config, recording: Recording, run: Run | None) -> None:
    """`run` is this plugin's part in the run that is over, if it had any. Never raises."""
    try:
        _probe_and_report(config, recording, run)
    except (Exception, KeyboardInterrupt) as error:
        why = describe(error) if isinstance(error, Exception) else "it was interrupted"
        print(f"raceprobe: the failures weren't probed to the end: {why}", file=sys.stderr)


def _probe_and_report(config: pytest.Config, recording: Recording, run: Run | None) -> None:
    began, probed_before = now(), run.entries if run else []
    tests = list(_failed_tests(config, recording, {entry.nodeid for entry in probed_before}))
    if not tests:
        return
    settings = run.settings if run else read_settings(config)
    time = words.option_time(recording.seconds)
    _say(config, [f"probing {words.count(len(tests), 'test')} that failed, for up to {time}"], "=")
    ending = min(_MOST_ENDING_SECONDS, _ENDING_SHARE * recording.seconds)
    failed = FailedRun(tests, _orders(recording), began + recording.seconds - ending)
    answered, trouble = _ask_prober(config, failed, settings.seed, began + recording.seconds)
    entries = answers.completed(tests, answered, trouble)
    history = run.history if run else settings.history and History(settings.history)
    if history:
        entries = {test: history.mark(entry) for test, entry in entries.items()}
    lines = _publish(config, settings, history or None, probed_before, entries)
    _say(config, [*map(github.defused, trouble.splitlines()), *lines, answers.verdict(entries)])


def _failed_tests(
    config: pytest.Config, recording: Recording, probed_before: set[str]
) -> Iterator[FailedTest]:
    by_test = {test: failures for (_, test), failures in reversed(recording.failures.items())}
    for test, failures in reversed(by_test.items()):
        if test not in probed_before:
            file = config.rootpath / test.partition("::")[0]
            folders = [str(config.rootpath), *map(str, file.parents[:-1]), *sys.path]
            target = read_target(Trouble(*failures[0]), folders)[0]
            has_passed = test not in recording.failed_for_good
            yield FailedTest(test, _case(test), failures[0].message, target, has_passed)


def _case(nodeid: str) -> Case:
    return Case(*internals.junit_names(nodeid), file="")


def _orders(recording: Recording) -> list[list[Ran]]:
    def troubles(worker: object, test: str) -> list[Trouble]:
        return [Trouble(*failure) for failure in recording.failures.get((worker, test), ())]

    return [
        [Ran(_case(test), seconds, troubles(worker, test)) for test, seconds in order.items()]
        for worker, order in recording.orders.items()
    ]


def _ask_prober(
    config: pytest.Config, failed: FailedRun, seed: int, deadline: float
) -> tuple[dict[FailedTest, Entry], str]:
    """Return the answers that it gave, and what went wrong, if anything did."""
    if environ.rank() and os.environ.get("WORLD_SIZE") != "1":
        return {}, _AS_A_RANK
    workspace, trouble = Workspace(), ""
    try:
        folder = tempfile.mkdtemp(dir=workspace.scratch(""))
        failed.give(folder)
        log, variables = f"{folder}/output", {FAILED_RUN_VARIABLE: folder}
        with new_interpreter.start(config, workspace, variables, log, seed) as prober:
            shutdown.install()
            try:
                has_ended = prober.ends_within(deadline - now())
            except KeyboardInterrupt:
                has_ended, trouble = False, "the probing was interrupted"
            if not has_ended:
                prober.ask_to_stop()
                prober.ends_within(_STOP_SECONDS)
        answered = dict(failed.answers(folder))
        if has_ended and prober.status != pytest.ExitCode.OK and len(answered) < len(failed.tests):
            trouble = f"the process that probes ended with status {prober.status}"
            trouble += f"\n{words.printable(last_words(log))}"
        file_guard.remove_what_was_made(folder)
        return answered, trouble
    finally:
        shutdown.uninstall()
        workspace.close()


def _publish(
    config: pytest.Config,
    settings: RunSettings,
    history: History | None,
    probed_before: Sequence[Entry],
    entries: Mapping[FailedTest, Entry],
) -> list[str]:
    """Write every file that can be written, and return the lines for the terminal."""
    settings, errors = replace(settings, baseline=None), []
    summary = settings.markdown or os.environ.get("GITHUB_STEP_SUMMARY")
    # Markdown is appended, and has the tests that were probed before already.
    appending = replace(settings, json=None, html=None, markdown=Path(summary) if summary else None)
    new = list(entries.values())
    for files, tests in (
        (appending, new),
        (replace(settings, markdown=None), [*probed_before, *new]),
    ):
        try:
            publisher = Publisher(files, config.rootpath)
            publisher.earlier = history.reports if history else ()
            publisher.write(tests)
        except UsageError as error:
            publisher = Publisher(files, config.rootpath, writes=False)
            errors.append(str(error))
    try:
        junit_entries.add(config, entries)
    except UsageError as error:
        errors.append(str(error))
    is_verbose = config.getoption("verbose", 0) > 0
    shown = new if is_verbose else answers.worth_a_block(entries)
    folded = [entry for entry in new if entry not in shown]
    lines = publisher.summary(shown, verbose=is_verbose)
    return [*lines, *map(github.defused, [*answers.folded_lines(folded), *errors])]


def _say(config: pytest.Config, lines: Sequence[str], rule: str = "") -> None:
    if (reporter := config.pluginmanager.get_plugin("terminalreporter")) is not None:
        if rule:
            reporter.write_sep(rule, "raceprobe")
        for line in lines:
            reporter.write_line(line)
        reporter.flush()
