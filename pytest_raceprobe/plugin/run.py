"""The hooks of a pytest run in which something is probed, or uses ranks."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from pytest_raceprobe.agent import environ, postmortem, state
from pytest_raceprobe.agent.board import now
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin import equipment, internals, last_resort, selection
from pytest_raceprobe.plugin.delivery import Delivery, as_reports, join
from pytest_raceprobe.plugin.probing import Circumstances, Probing
from pytest_raceprobe.plugin.selection import Probed
from pytest_raceprobe.plugin.workers import Controller, Worker
from pytest_raceprobe.progress import Display
from pytest_raceprobe.publish import Publisher
from pytest_raceprobe.ranks import server
from pytest_raceprobe.ranks.api import Ranks
from pytest_raceprobe.report import codec
from pytest_raceprobe.report.model import Entry, Finding
from pytest_raceprobe.settings import read_run
from pytest_raceprobe.trial import live, shutdown
from pytest_raceprobe.trial.arena import Arena
from pytest_raceprobe.trial.limit import FIRST_LIMIT

_SPREADING_MODES = ("load", "worksteal", "loadgroup")


@contextlib.contextmanager
def _as_pytest_usage_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


class Run:
    def __init__(self, config: pytest.Config, *, has_repeat_alias: bool) -> None:
        self._config, self._has_repeat_alias = config, has_repeat_alias
        self._worker = Worker(config) if hasattr(config, "workerinput") else None
        self._controller: Controller | None = None
        # A trial has started this pytest, as Lightning and `raceprobe run` do.
        self._is_nested = state.probe is not None or environ.VARIABLE in os.environ
        with _as_pytest_usage_error():
            ini = functools.partial(internals.ini_value, config)
            self._settings = read_run(config.getoption, ini, config.invocation_params.dir)
            writes = not (self._worker or self._is_nested or config.getoption("collectonly"))
            self._publisher = Publisher(self._settings, config.rootpath, writes=writes)
        self._replays = self._publisher.replays()
        if self._worker is not None and self._worker.briefing:
            self._settings = replace(self._settings, seed=self._worker.briefing["seed"])
            entries = map(codec.entry_from_json, self._worker.briefing["replays"])
            self._replays = {entry.nodeid: list(entry.findings) for entry in entries}
        self._probed: dict[pytest.Item, Probed] = {}
        self._tests_after: dict[pytest.Item, int] = {}
        self._budget_ends: float | None = None
        self._entries: list[Entry] = []
        self._arena: Arena | None = None
        self._probing: Probing | None = None
        self._write_error: str | None = None
        self._bodies: dict[str, Any] = {}
        self._pid = os.getpid()
        config.add_cleanup(self._close)

    def _close(self) -> None:
        if self._pid == os.getpid():
            shutdown.uninstall()
            if self._arena is not None:
                self._arena.close()
                self._arena = None
                server.stop()

    def _open_arena(self) -> Arena:
        self._arena = self._arena or Arena()
        return self._arena

    @functools.cached_property
    def _display(self) -> Display:
        reporter = self._config.pluginmanager.getplugin("terminalreporter")
        if reporter is None or self._worker is not None:
            return Display(len, len, None)
        is_live = bool(reporter.isatty) and os.environ.get("TERM") != "dumb"
        room = functools.partial(internals.line_width_left, reporter) if is_live else None

        def write_line(line: str) -> None:
            if internals.line_width_left(reporter) < reporter._screen_width:
                reporter.write("\n")
            if line:
                reporter.write(f"{line}\n", flush=True)

        return Display(functools.partial(internals.write_raw, reporter), write_line, room)

    def select(self, items: list[pytest.Item]) -> None:
        config = self._config
        self._bodies = {
            item.nodeid: item.function  # type: ignore[attr-defined]
            for item in items
            if equipment.runs_in_every_rank(item)
        }
        if self._is_nested or config.getoption("setuponly") or config.getoption("setupplan"):
            return
        with _as_pytest_usage_error():
            probed = selection.find_probed(
                items, self._settings, has_repeat_alias=self._has_repeat_alias
            )
            if probed and not config.getoption("collectonly"):
                selection.refuse_as_rank(config)
        worker = self._worker
        mode = worker.briefing.get("dist") if worker else None
        if worker is not None and mode == "each":
            probed = [_one_of_each(one, worker) for one in probed]
        if worker is not None and mode in _SPREADING_MODES:
            self._probed = selection.lay_out_shares(items, probed, worker.count)
        else:
            self._probed = {one.item: one for one in probed}
        ordered = [item for item in items if item in self._probed]
        self._tests_after = {item: len(ordered) - index for index, item in enumerate(ordered)}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        replays = [
            Entry(nodeid, findings=tuple(map(_bare, found)))
            for nodeid, found in self._replays.items()
        ]
        node.workerinput["raceprobe"] = {
            "seed": self._settings.seed,
            "dist": self._config.getoption("dist"),
            "replays": [codec.entry_to_json(entry) for entry in replays if entry.findings],
        }
        if self._controller is None:
            dsession = self._config.pluginmanager.getplugin("dsession")
            self._controller = Controller(dsession, self._display, self._collect)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Its one timer would span all the trials. Our watchdog applies its limit to each."""
        return True if item in self._probed or self._probing is not None else None

    def _budget_for(self, item: pytest.Item) -> float | None:
        if self._settings.budget is None:
            return None
        self._budget_ends = self._budget_ends or now() + self._settings.budget
        is_shared = self._worker is not None and self._worker.briefing.get("dist") != "each"
        workers = self._worker.count if self._worker and is_shared else 1
        return max(0.0, self._budget_ends - now()) / math.ceil(self._tests_after[item] / workers)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        probed = self._probed.get(item)
        if probed is None:
            if equipment.uses_ranks(item):
                self._open_arena()  # now, while the janitor can still inherit the real stderr
            return None
        shutdown.install()
        test, worker = probed.item, self._worker
        circumstances = Circumstances(
            self._settings,
            self._open_arena(),
            self._budget_for(item),
            self._replays.get(test.nodeid, ()),
            worker.progress if worker else functools.partial(self._display.update, test.nodeid),
            functools.partial(self._end_wedged_run, test),
        )
        probing = self._probing = Probing(probed, circumstances)
        if worker is not None:
            worker.announce(probing.blank)
        else:
            test.ihook.pytest_runtest_logstart(nodeid=test.nodeid, location=test.location)
            self._display.restart()
        try:
            delivery = probing.run()
        finally:
            self._probing = None
        try:
            if probing.interrupt is None:
                delivery = replace(delivery, teardown_error=internals.tear_down_to(test, nextitem))
        finally:
            self._deliver(test, delivery)
        if probing.interrupt is not None:
            raise probing.interrupt
        return True

    def _deliver(self, test: pytest.Item, delivery: Delivery, *, is_last: bool = False) -> None:
        if self._worker is not None:
            self._worker.deliver(delivery, is_last=is_last)
            return
        self._display.clear()
        delivery = join([delivery])
        self._collect(delivery)
        for report in as_reports(delivery):
            test.ihook.pytest_runtest_logreport(report=report)
        test.ihook.pytest_runtest_logfinish(nodeid=test.nodeid, location=test.location)

    def _collect(self, delivery: Delivery) -> None:
        self._entries.append(delivery.entry)

    def _end_wedged_run(self, test: pytest.Item, delivery: Delivery) -> NoReturn:
        deliver = functools.partial(self._deliver, test, delivery, is_last=True)
        last_resort.end_from_another_thread(test.session, deliver, self._close)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        trial, probing = live.current, self._probing
        if trial is None or fixturedef.scope == "function":
            value = yield
            if (
                probing
                and fixturedef.argname == "tmp_path"
                and fixturedef.func.__module__ == "_pytest.tmpdir"
            ):
                probing.trials.traces.folder = value
            return value
        with trial.suspended(at_most=max(FIRST_LIMIT, trial.allowed)):
            try:
                return (yield)
            except BaseException:
                if probing is not None and probing.trials.recorder is not None:
                    probing.trials.recorder.wide_fixture_failed = True
                raise

    @contextlib.contextmanager
    def open_ranks(self, item: pytest.Item) -> Iterator[Ranks]:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            if self._probing is not None and live.current is not None:
                held = self._probing.trials.equipment
                if held.crew is None:
                    with live.current.suspended():
                        held.prepare(needs_crew=True)
            else:
                held = equipment.Equipment(item, 0, require_gpu=self._settings.require_gpu)
                stack.callback(held.close)
                held.prepare(needs_crew=True)
                stack.enter_context(live.ordinary_run(self._open_arena()))
                stack.callback(held.close)
            assert held.crew is not None
            assert live.current is not None
            yield Ranks(held.crew, live.current)

    def _run_body_in_ranks(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        with self.open_ranks(item) as ranks:
            equipment.run_body_in_ranks(item, self._bodies[item.nodeid], ranks)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        __tracebackhide__ = True
        if pyfuncitem.nodeid not in self._bodies:
            return None
        self._run_body_in_ranks(pyfuncitem)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: Any) -> None:
        if state.probe is not None:
            postmortem.watch_threads(state.probe.patches)  # pytest 8 has just replaced the hook
        if item.nodeid in self._bodies and internals.is_unittest(item):
            item.obj = functools.partial(self._run_body_in_ranks, item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, UsageError):
            refusal = pytest.CallInfo.from_call(lambda: equipment.refuse(str(error)), call.when)
            call.excinfo = refusal.excinfo
        elif self._is_nested and isinstance(error, Exception | pytest.fail.Exception):
            postmortem.record_error(error, "process")

    def pytest_enter_pdb(self) -> None:
        if live.current is not None:
            live.current.stop_clock()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._controller is not None:
            was_cut_short = exitstatus == pytest.ExitCode.INTERRUPTED or bool(session.shouldstop)
            self._controller.finish(exitstatus, was_cut_short=was_cut_short)
        try:
            if exitstatus != pytest.ExitCode.USAGE_ERROR:
                self._publisher.write(self._entries)
        except UsageError as error:
            self._write_error = str(error)
        # Whatever pytest.exit(returncode=0) said.
        has_failed = any(entry.outcome == "failed" for entry in self._entries)
        if session.exitstatus == pytest.ExitCode.OK and (has_failed or self._write_error):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        last_resort.exit_past_stuck_threads(session)

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        lines = self._publisher.summary(self._entries)
        if lines and self._worker is None and exitstatus != pytest.ExitCode.USAGE_ERROR:
            terminalreporter.section("raceprobe")
            for line in lines:
                terminalreporter.write_line(line)
        if self._write_error:
            print(f"raceprobe: {self._write_error}", file=sys.stderr)


def _one_of_each(probed: Probed, worker: Worker) -> Probed:
    """--dist each runs every test in full on every worker."""
    trials = probed.settings.trials
    settings = replace(probed.settings, trials=trials and trials * worker.count)
    return replace(
        probed, settings=settings, share=worker.number % worker.count, shares=worker.count
    )


def _bare(finding: Finding) -> Finding:
    return Finding(
        finding.id, finding.kind, finding.count, ascii(finding.summary)[1:-1], replay=finding.replay
    )
