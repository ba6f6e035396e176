"""The hooks of a pytest run in which something is probed, or uses ranks."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from pytest_raceprobe.agent.session import state
from pytest_raceprobe.config.settings import RunSettings, read_run
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.execution import live
from pytest_raceprobe.plugin import PROBER, internals, last_resort
from pytest_raceprobe.plugin.compat import reruns
from pytest_raceprobe.plugin.compat.xdist import Controller, Worker, is_worker
from pytest_raceprobe.plugin.copies import wide_fixtures
from pytest_raceprobe.plugin.earlier import elsewhere
from pytest_raceprobe.plugin.late.follow_up import FollowUp
from pytest_raceprobe.plugin.late.held_results import HeldResults
from pytest_raceprobe.plugin.output.missing import note_what_is_missing
from pytest_raceprobe.plugin.output.partial_report import PartialReport
from pytest_raceprobe.plugin.output.result import ProbeResult, as_reports, join
from pytest_raceprobe.plugin.output.screen import Screen
from pytest_raceprobe.plugin.probing import Probing, RunContext
from pytest_raceprobe.plugin.rank_hooks import RankHooks
from pytest_raceprobe.plugin.ranks import launch_place, resources
from pytest_raceprobe.plugin.saving import Saving
from pytest_raceprobe.plugin.select import collection, durations, last_failed, selection
from pytest_raceprobe.plugin.select.budget import Budget
from pytest_raceprobe.plugin.select.budgeting import (
    Budgeting,
    left_out,
    overrun_lines,
    shortage_lines,
)
from pytest_raceprobe.plugin.select.choice import Choice
from pytest_raceprobe.plugin.select.claims import claims
from pytest_raceprobe.plugin.select.run_inputs import RunInputs
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.trial.hooks import TrialHooks
from pytest_raceprobe.plugin.worker import assignment
from pytest_raceprobe.processes import shutdown
from pytest_raceprobe.processes.warm import fork_server
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report import verdict, words
from pytest_raceprobe.report.formats import github
from pytest_raceprobe.report.history import History
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.report.publish import Publisher
from pytest_raceprobe.report.text.progress import Progress, RunProgress
from pytest_raceprobe.system.clock import now


@contextlib.contextmanager
def _as_pytest_usage_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def read_settings(config: pytest.Config) -> RunSettings:
    ini = functools.partial(internals.ini_value, config)
    ini_folder = config.inipath.parent if config.inipath else config.rootpath
    return read_run(config.getoption, config.invocation_params.dir, ini, ini_folder)


class Run:
    """The plugin object: runs each probed test in pytest's place, and gathers the results."""

    def __init__(self, config: pytest.Config, *, has_repeat_alias: bool) -> None:
        self._config, self._has_repeat_alias = config, has_repeat_alias
        self._worker = Worker(config) if is_worker(config) else None
        self._controller: Controller | None = None
        # A trial has started this pytest, as Lightning and `raceprobe run` do.
        self._is_nested = state.was_started_by_a_trial()
        self._assignment = assignment.take()
        with _as_pytest_usage_error():
            self.settings = read_settings(config)
            if self._assignment is not None:
                self.settings = replace(
                    self.settings,
                    budget=None,
                    junit=(),
                    changed=None,
                    baseline=None,
                )
            is_silent = (
                self._assignment
                or self._worker
                or self._is_nested
                or config.pluginmanager.has_plugin(PROBER)
                or launch_place.is_silent(config)
            )
            writes = not (is_silent or config.getoption("collectonly"))
            self._publisher = Publisher(self.settings, config.rootpath, writes=writes)
            history = self.settings.history
            self.history = History(history) if history and writes else None
            self._publisher.earlier = self.history.reports if self.history else ()
            self._inputs = self._gather_inputs()
            self.settings = replace(self.settings, seed=self._inputs.seed)
            chooses = self.settings.chooses_tests and not self._is_nested
            self._choice = Choice(config, self.settings, self._inputs) if chooses else None
        self._writes = writes
        live.harness_sockets |= reruns.sockets(config)
        self._saving = Saving(self._assignment, self._worker)
        self._probed: dict[pytest.Item, Probed] = {}
        self._last_failed: set[str] = set()  # the tests that only --lf has probed
        self.gone: list[str] = []  # the baseline's tests that no longer exist
        self._budgeting: Budgeting | None = None
        self._began: float | None = None
        self._results: list[tuple[int, Entry]] = []
        self._workspace: Workspace | None = None
        self._probing: Probing | None = None
        self._so_far: Callable[[], ProbeResult] | None = None  # of the test that is running
        self._write_error: str | None = None
        self.ranks = RankHooks(
            self.open_workspace, lambda: self._probing, require_gpu=self.settings.require_gpu
        )
        hooks = TrialHooks(
            lambda: self._probing.trials if self._probing else None, is_nested=self._is_nested
        )
        config.pluginmanager.register(hooks, "raceprobe-trials")
        wide_fixtures.install(config)
        self._held = HeldResults(
            config, self._worker, follow_up=self._follow_up, deliver=self._deliver_held
        )
        config.pluginmanager.register(self._held, "raceprobe-held")
        self._pid = os.getpid()
        config.add_cleanup(self._close)

    def _gather_inputs(self) -> RunInputs:
        if (assigned := self._assignment) is not None:
            replays = {assigned.nodeid: list(assigned.rechecks)}
            return RunInputs(self.settings.seed, replays, {})
        if self._worker is not None and self._worker.briefing:
            return RunInputs.from_text(self._worker.briefing["run"])
        replays, findings = self._publisher.replays(), last_failed.recall(self._config)
        return RunInputs.gather(self.settings, replays, findings, self.history)

    def _close(self) -> None:
        if self._pid == os.getpid():
            shutdown.uninstall()
            if self._workspace is not None:
                self._workspace.close()
                self._workspace = None
                fork_server.stop()

    def open_workspace(self) -> Workspace:
        self._workspace = self._workspace or Workspace()
        return self._workspace

    @functools.cached_property
    def _screen(self) -> Screen:
        return Screen(self._config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Choose before -k and -m, so that what they leave out isn't listed as matching no test.
        Narrow after them, to learn which of the other tests the user has selected."""
        if self._choice is not None:
            with _as_pytest_usage_error():
                self._choice.choose(items)
            if self._worker is not None:
                self._worker.tell_choice(self._choice.lines, self._choice.has_unmatched_failures)
        result = yield
        if self._choice is not None:
            collection.of(self._config).selected.update(items)
            self._choice.narrow(items)
        return result

    def select(self, session: pytest.Session) -> None:
        config, worker = self._config, self._worker
        self.ranks.find_tests(config, session.items)
        collection.of(config).look_up(self._inputs.red_suites, config.rootpath)
        if self._is_nested or config.getoption("setuponly") or config.getoption("setupplan"):
            return
        self.gone = collection.of(config).gone(self._inputs.to_prove, config)
        if worker is not None and self.gone:
            worker.tell_gone(self.gone)
        with _as_pytest_usage_error():
            # One plain pass would look like the proof of a fix.
            is_asked = self._assignment is not None or config.getoption("race_baseline")
            to_prove = self._inputs.replays if is_asked else ()
            probed = selection.find_probed(
                session, self.settings, has_repeat_alias=self._has_repeat_alias, also=to_prove
            )
            probed += self._replaying_last_failed(session, probed)
            if probed and not config.getoption("collectonly"):
                selection.refuse_as_rank(config, probed)
        if self._assignment is not None:
            probed = list(map(self._assignment.applied_to, probed))
        if worker is None:
            self._probed = {one.item: one for one in probed}
        else:
            self._probed = worker.share_out(session.items, probed)
        if self.settings.budget is not None:
            self._budgeting = self._plan_budget(self.settings.budget)

    def _replaying_last_failed(self, session: pytest.Session, probed: list[Probed]) -> list[Probed]:
        """A test that is probed anyway has its findings replayed first, as a baseline's are."""
        others = {one.item.nodeid for one in probed}
        unprobed = {
            nodeid: findings
            for nodeid, findings in self._inputs.last_failed.items()
            if nodeid not in others
        }
        replaying = last_failed.replaying(session, self.settings, unprobed)
        self._last_failed = {one.item.nodeid for one in replaying}
        return replaying

    def _plan_budget(self, seconds: float) -> Budgeting:
        worker, inputs = self._worker, self._inputs
        tests = {item: one.item for item, one in self._probed.items()}
        listed = list(tests.values())
        recorded = durations.of_items(inputs.durations, listed, self._config.rootpath)
        optional = self._choice.optional if self._choice else {}
        asked = dict(zip(tests, claims(listed, inputs.records, recorded, optional), strict=True))
        for item, one in self._probed.items():
            if one.settings.jitter == "off":  # no lack of concurrency stops its trials
                asked[item] = asked[item]._replace(is_concurrent=True)
        if worker is not None:
            return Budgeting(worker.budget(seconds, asked), tests, worker.say)
        return Budgeting(Budget(seconds, asked), tests, self._screen.display.say)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        if self._writes and self._choice and (advice := self._choice.advice(self._probed)):
            self._screen.display.say(advice)
        if self._writes and (path := self.settings.json) is not None:
            self._saving.partial = PartialReport(path, self._publisher.report((), described=True))
        if (seconds := self.settings.budget) is not None and self._worker is None:
            self._screen.display.of_run = functools.partial(self._run_progress, seconds)

    def _run_progress(self, budget: float) -> RunProgress:
        tests = len(self._planned)
        return RunProgress(min(tests, len(self._results) + 1), tests, budget, self._seconds)

    @property
    def _planned(self) -> list[str]:
        """The ids of the tests that are to be probed."""
        if self._controller is not None:
            return self._controller.planned
        return [one.item.nodeid for one in self._probed.values()]

    @property
    def _seconds(self) -> float:
        """Since the first probed test began."""
        began = self._controller.began if self._controller else self._began
        return now() - began if began else 0.0

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self._controller is None:
            self._controller = Controller(self._config, self._screen.display, self._collect)
        self._controller.brief(node, {"run": self._inputs.to_text()})

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Its one timer would span all the trials. Our watchdog applies its limit to each."""
        return True if item in self._probed or self._probing is not None else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        probed = self._probed.get(item)
        if probed is None:
            if resources.uses_ranks(item):
                self.open_workspace()  # now, while the janitor can still inherit the real stderr
            return None
        shutdown.install()
        internals.cancel_faulthandler_timeout(self._config)
        test, worker = probed.item, self._worker
        self._began = self._began or now()
        self._saving.begin()
        seconds, plan = self._budgeting.take(item) if self._budgeting else (None, None)
        if is_left_out := self._budgeting is not None and seconds is None:
            collection.of(self._config).had_no_trial.add(item)
        if self._assignment is not None:
            probed, seconds = self._assignment.within_deadline(probed)
        context = RunContext(
            self.settings,
            functools.partial(self._open_workspace_for, probed),
            seconds,
            () if test.nodeid in self._last_failed else self._inputs.replays.get(test.nodeid, ()),
            functools.partial(self._on_progress, test),
            functools.partial(self._end_wedged_run, test),
            self._assignment is not None,
            leads=aimer.leads if (aimer := self._assignment or self._choice) else (),
            plan=plan,
            share_for_trials=self._assignment.share_for_trials if self._assignment else 1.0,
        )
        probing = self._probing = Probing(probed, context)
        self._so_far = probing.so_far
        if worker is not None:
            worker.announce(probing.blank)
        else:
            self._screen.begin(test)
        try:
            result = left_out(probing.blank) if is_left_out else probing.run()
        finally:
            self._probing = self._so_far = None
        if self._budgeting is not None:
            self._budgeting.settle(item, result.entry)
            self._budgeting.keep(probing.follow_up.budget_to_keep if probing.follow_up else 0.0)
        self._conclude(test, nextitem, result, probing)
        return True

    def _follow_up(self, test: pytest.Item, follow_up: FollowUp) -> ProbeResult:
        if self._worker is not None:
            self._worker.announce(follow_up.so_far())
        else:
            self._screen.resume(test)
        budget = self._budgeting.take_kept(follow_up.budget_to_keep) if self._budgeting else None
        self._saving.begin()
        self._so_far = follow_up.so_far
        try:
            return follow_up.run(budget)
        finally:
            self._so_far = None

    def _deliver_held(self, test: pytest.Item, result: ProbeResult, *, is_last: bool) -> None:
        self._saving.save(result, is_whole=True)
        if self._worker is None:
            self._screen.resume(test)
        self._deliver(test, result, is_last=is_last)

    def _open_workspace_for(self, probed: Probed) -> Workspace:
        workspace = self.open_workspace()
        self._saving.leave_will(workspace, probed.key, probed.item.nodeid)
        return workspace

    def _on_progress(self, test: pytest.Item, progress: Callable[[], Progress]) -> None:
        if self._worker is not None:
            self._worker.progress(progress)
        else:
            self._screen.display.update(test.nodeid, progress)
        if self._so_far is not None:
            self._saving.save_if_due(progress().failures, self._so_far)
        if self._assignment is not None:
            self._assignment.stop_if_asked()

    def _conclude(
        self, test: pytest.Item, nextitem: pytest.Item | None, result: ProbeResult, probing: Probing
    ) -> None:
        interrupt = probing.interrupt
        self._saving.save(result, is_whole=True)  # the teardown of a wide fixture may crash
        if self._worker is not None:
            self._worker.heed_maxfail(test.session, result)
        elif self._held.ends_the_run(test.session, result):
            nextitem = None  # so that errors in tearing everything down are this test's to report
        try:
            if interrupt is None:
                result = result.with_teardown_error(internals.tear_down_to(test, nextitem))
        except (KeyboardInterrupt, pytest.exit.Exception) as in_teardown:
            interrupt = in_teardown
        finally:
            if probing.follow_up is not None and interrupt is None:
                self._held.add(test, probing.follow_up, result)
            else:
                self._deliver(test, result, is_last=interrupt is not None)
        if isinstance(interrupt, pytest.exit.Exception) and self._worker is not None:
            interrupt.returncode = None  # xdist survives no other status from a test cut short
        if interrupt is not None:
            raise interrupt
        if nextitem is None and self._worker is None:
            self._held.settle()  # nothing is up any more
        elif probing.follow_up is not None and self._worker is None:
            self._screen.leave()

    def _deliver(self, test: pytest.Item, result: ProbeResult, *, is_last: bool = False) -> None:
        if test.nodeid in self._last_failed:
            result = replace(result, entry=last_failed.concluded(result.entry))
        if self._assignment is not None:
            self._assignment.answer(result, is_last=True)
            return
        if self._worker is not None:
            self._worker.deliver(result, is_last=is_last)
            return
        self._screen.make_way_for_result(test)
        for report in as_reports(self._collect(join([result]))):
            test.ihook.pytest_runtest_logreport(report=report)
        test.ihook.pytest_runtest_logfinish(nodeid=test.nodeid, location=test.location)

    def _collect(self, result: ProbeResult) -> ProbeResult:
        """Keeps a test's whole result for the report, and returns it as it's to be shown."""
        if self.history is not None:
            result = replace(result, entry=verdict.judge(self.history.mark(result.entry)))
        entry = result.entry
        if result.teardown_error and entry.error is None:  # pytest reports it beside the result
            entry = verdict.judge(replace(entry, error="a wider fixture failed in its teardown"))
        self._results.append((result.key, entry))
        if self._saving.partial is not None:
            self._saving.partial.put(result.key, entry)
        return result

    @property
    def entries(self) -> list[Entry]:
        """In the order of collection, whichever worker finished first."""
        return [entry for _, entry in sorted(self._results, key=lambda result: result[0])]

    def _end_wedged_run(self, test: pytest.Item, result: ProbeResult) -> NoReturn:
        def deliver() -> None:
            self._deliver(test, result, is_last=True)
            self._held.give_up()

        last_resort.end_from_another_thread(test.session, deliver, self._close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._controller is not None:
            was_cut_short = exitstatus == pytest.ExitCode.INTERRUPTED or bool(session.shouldstop)
            self._controller.finish(exitstatus, was_cut_short=was_cut_short)
        if self._assignment is None:
            elsewhere.of(self._config).close()  # its copies hold open what the session now closes
        self._saving.partial = None
        if self._writes:
            last_failed.remember(self._config, self.entries, self._inputs.last_failed)
        note_what_is_missing(self._publisher, session, exitstatus, self._planned, self.entries)
        try:
            if exitstatus != pytest.ExitCode.USAGE_ERROR:
                self._publisher.write(self.entries)
        except UsageError as error:
            self._write_error = str(error)
        if self._choice and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
        # Whatever pytest.exit(returncode=0) said.
        has_failed = any(entry.outcome == "failed" for entry in self.entries)
        is_red = has_failed or self._write_error or self._what_never_ran()
        if session.exitstatus == pytest.ExitCode.OK and is_red:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        last_resort.exit_past_stuck_threads(session)

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        lines = [
            *self._selection_lines(exitstatus),
            *self._publisher.summary(self.entries, verbose=self._config.option.verbose > 0),
            *map(github.defused, self._what_never_ran()),
        ]
        if lines and self._worker is None and exitstatus != pytest.ExitCode.USAGE_ERROR:
            terminalreporter.section("raceprobe")
            for line in lines:
                terminalreporter.write_line(line)
        if self._write_error:
            print(f"raceprobe: {self._write_error}", file=sys.stderr)

    def _what_never_ran(self) -> list[str]:
        """Say which earlier failures couldn't be probed. Any of that fails the run."""
        chooser, gone = self._controller or self._choice, (self._controller or self).gone
        lines = []
        if chooser is not None and chooser.has_unmatched_failures:
            lines.append(
                "This run fails, since failures in the JUnit file match no test, and so were never "
                "probed. Collect all of that run's tests, and narrow with -k. If their ids have "
                "changed, name the tests and pass --race-trials"
            )
        if gone:
            lines.append(
                "This run fails, since tests that failed in the baseline no longer exist, so "
                "nothing shows them fixed. If they were renamed, probe them without the baseline:"
            )
        return lines + [f"  {words.one_line(test)}" for test in gone]

    def _selection_lines(self, exitstatus: int) -> list[str]:
        lines = [f"--race-from: left out: {words.one_line(one)}" for one in self._inputs.damaged]
        if self._choice is not None:
            lines += self._controller.choice_lines if self._controller else self._choice.lines
            if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
                lines.append("no test was selected, so there is nothing to probe")
        if self.settings.budget is not None:
            lines += overrun_lines(self.settings.budget, self._seconds, self.entries)
            workers = len(self._config.getoption("tx", None) or [1])
            lines += shortage_lines(self.settings.budget, workers, self.entries)
        if self.history is not None:
            lines += self.history.summary(self.entries)
        return [*map(github.defused, lines), ""] if lines else []
