"""In a second pytest process: probes the tests that failed in the first, until the time is up.

It only collects. Each test is probed in a process of its own, as a rule a fork of this one, so that
no test's trials bear on another's and a crash costs one answer.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from pytest_raceprobe.config.settings import DEFAULT_TRIALS
from pytest_raceprobe.errors import describe
from pytest_raceprobe.experiment.budget import OutOfTime
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.earlier import elsewhere, suspects
from pytest_raceprobe.plugin.earlier.inquiry import Inquiry
from pytest_raceprobe.plugin.on_failure.failed_run import FailedRun, FailedTest, in_turn
from pytest_raceprobe.plugin.probing import SHARE_ALONE, replay_command
from pytest_raceprobe.plugin.run import Run
from pytest_raceprobe.plugin.select import collection, selection
from pytest_raceprobe.plugin.select.junit import Index
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.worker import file_guard
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.plugin.worker.side_session import stop_coverage
from pytest_raceprobe.processes import shutdown
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.system.clock import now

# A test that a rerun passed is surely flaky. Any other may fail every time, which is soon seen.
_WEIGHT_IF_FLAKY = 4
# Of the whole time. With many failures, a few get enough to be of use, and the rest what is left.
_LEAST_SHARE = 0.2
_LEAST_SECONDS = 0.5
_MOST_TRIALS = 10 * DEFAULT_TRIALS
# With this many of a group seen to fail every time, the others' time is saved.
_ENOUGH_OF_A_GROUP = 3
_LATE_SECONDS = 1.0  # that a process may take beyond its time, before it's stopped
_WORTH_ANOTHER_TURN = 1.5  # times the seconds of the first

_GONE = "it wasn't collected a second time, so its id may differ from run to run"
_OFF = "its marker is raceprobe(False)"


class Prober:
    """The plugin that takes the place of pytest's loop over the tests.

    The first run has written its outputs by now. As this one starts and ends, plugins would write
    them again, so the files that exist are guarded.
    """

    def __init__(self, folder: str, activate: Callable[[pytest.Config], Run]) -> None:
        self._folder, self._activate = folder, activate
        self._failed = FailedRun.take(folder)
        self._entries: dict[FailedTest, Entry] = {}
        self._turns: Counter[FailedTest] = Counter()
        self._guard = file_guard.of(folder)
        self._guard.put_up()
        os.register_at_fork(after_in_child=self._guard.take_down)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        internals.forget_last_failures(session.config)
        internals.report_to_nobody(session.config, Path(self._folder, "tmp"))
        stop_coverage()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.stderr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._guard.take_down()
        try:
            run = self._activate(session.config)
            self._settings, self._workspace = run.settings, run.open_workspace()
            self._elsewhere = elsewhere.of(session.config)
            self._elsewhere.keep_copy(session)
            shutdown.install()
            self._probe_all(self._find(session))
        finally:
            self._guard.put_up()
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_unconfigure(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._guard.take_down()

    def _find(self, session: pytest.Session) -> dict[FailedTest, Probed]:
        config, tests = session.config, collection.of(session.config)
        tests.look_up(self._failed.orders, config.rootpath)
        sighted = {item.nodeid for item in tests.sightings}
        probed = selection.find_probed(
            session, self._settings, has_repeat_alias=False, also=sighted
        )
        by_item, index = {one.item: one for one in probed}, Index(session.items, config.rootpath)
        found = {}
        for test in self._failed.tests:
            item = next(iter(index.named(test.case)), None)
            if item not in by_item:
                self._answer(test, Entry(test.nodeid, skipped=_OFF if item else _GONE))
            elif by_item[item].error is not None:
                self._answer(test, Entry(item.nodeid, error=by_item[item].error))
            else:
                found[test] = by_item[item]
        return found

    def _answer(self, test: FailedTest, entry: Entry) -> None:
        self._entries[test] = entry
        self._failed.answer(self._folder, test, entry)

    def _probe_all(self, probed: dict[FailedTest, Probed]) -> None:
        firsts, others = in_turn(list(probed))
        least = _LEAST_SHARE * (self._failed.deadline - now())
        given: dict[FailedTest, float] = {}
        always: Counter[Hashable] = Counter()

        def take_turns(tests: Sequence[FailedTest]) -> None:
            for place, test in enumerate(tests):
                seconds = _share(self._failed.deadline - now(), tests[place:], least)
                is_known = always[test.group] >= _ENOUGH_OF_A_GROUP and not test.passed_on_rerun
                is_too_short = seconds < _WORTH_ANOTHER_TURN * given.get(test, 0.0)
                if not (is_known or is_too_short or seconds < _LEAST_SECONDS):
                    given[test] = seconds
                    self._take_turn(test, probed[test], seconds)
                    always[test.group] += _fails_always(self._entries[test])

        take_turns(firsts)
        take_turns([test for test in given if _lacked_time(self._entries[test])])
        take_turns(others)

    def _take_turn(self, test: FailedTest, probed: Probed, seconds: float) -> None:
        """Probe a test, and keep the better of its answers if this is its second turn."""
        before, seed = self._entries.get(test), self._settings.seed + self._turns[test]
        self._turns[test] += 1

        def keep(entry: Entry) -> None:
            self._answer(test, max(entry, before or entry, key=_worth))

        try:
            self._probe(probed, seconds, seed, keep)
        except Exception as error:
            keep(Entry(probed.item.nodeid, error=describe(error)))

    def _probe(
        self, probed: Probed, seconds: float, seed: int, keep: Callable[[Entry], None]
    ) -> None:
        """`keep` is given the answer as it grows, so that it outlives this process."""
        given = {**self._settings.ini, **self._settings.options}
        settings = replace(
            probed.settings,
            trials=given.get("trials", _MOST_TRIALS),
            stop_after=given.get("stop_after", 1),
            explain=given.get("explain", seconds),
        )
        item, seen, began = probed.item, probed.sighting, now()
        has_suspects = bool(seen and settings.target and suspects.ran_before(item, seen))
        job = Assignment(
            *(str(item.path), item.nodeid, settings),
            deadline=began + seconds,
            share_for_trials=SHARE_ALONE if has_suspects else 1.0,
            seed=seed,
            leads=seen.leads if seen else (),
            restores_files=True,
        )

        def meanwhile(job: Assignment) -> None:
            latest = job.latest_answer()[0]
            keep(replace(latest.entry if latest else Entry(item.nodeid), stopped_by="time"))
            if now() > job.deadline + _LATE_SECONDS:
                raise OutOfTime

        try:
            entry = self._elsewhere.run(job, self._workspace, meanwhile, afresh=False).entry
        except OutOfTime:
            return
        keep(entry := replace(entry, notes=(*entry.notes, *(seen.notes if seen else ()))))
        if entry.error or not entry.trials:
            return
        inquiry = Inquiry(
            *(replace(probed, settings=settings), entry, self._elsewhere),
            seen=seen if has_suspects else None,
            open_workspace=lambda: self._workspace,
            seed=seed,
            command=partial(replay_command, item),
            on_progress=lambda: None,
        )
        inquiry.pursue(job.deadline - now())
        keep(replace(inquiry.entry, seconds=round(now() - began, 3)))


def _share(left: float, waiting: Sequence[FailedTest], least: float) -> float:
    """Return the seconds for the first of these tests."""
    weights = [_WEIGHT_IF_FLAKY if test.passed_on_rerun else 1 for test in waiting]
    return min(left, max(least, left * weights[0] / sum(weights)))


def _fails_always(entry: Entry) -> bool:
    return any(finding.fails_always for finding in entry.findings)


def _worth(entry: Entry) -> tuple[bool, bool, bool, int]:
    sought = [one for one in entry.findings if one.is_target or entry.target is None]
    is_answered = any(one.confirmed or one.fails_always for one in sought)
    return is_answered, bool(sought), bool(entry.findings), entry.trials


def _lacked_time(entry: Entry) -> bool:
    is_answered, has_come, *_ = _worth(entry)
    return not (is_answered or entry.error) and (has_come or entry.stopped_by == "time")
