"""Fits the trials' progress in among the lines of pytest's own terminal reporter."""

import functools
import os

import pytest

from pytest_raceprobe.plugin import internals
from pytest_raceprobe.report.formats import github
from pytest_raceprobe.report.text.progress import Display


class Screen:
    """The terminal, shared between pytest's reporter and the progress display."""

    def __init__(self, config: pytest.Config) -> None:
        self._plugins = config.pluginmanager
        reporter = self._reporter = self._plugins.getplugin("terminalreporter")
        self._has_cut_in = self._holds_heading = False
        self._latest: pytest.Item | None = None  # the probed test whose heading came last
        if reporter is None:
            self.display = Display(len, len, None)
            return
        # With -s, the test's own output would run through a live line, and needs its heading.
        is_captured = config.getoption("capture", "no") != "no"
        is_live = is_captured and bool(reporter.isatty) and os.environ.get("TERM") != "dumb"
        room = functools.partial(internals.line_width_left, reporter) if is_live else None
        self._holds_heading = is_captured and not is_live
        write = functools.partial(internals.write_raw, reporter)
        self.display = Display(write, self._write_line, room)

    def _write_line(self, line: str) -> None:
        internals.end_line(self._reporter)
        if line:
            self._has_cut_in = True
            self._reporter.write(f"{github.defused(line)}\n", flush=True)

    def begin(self, test: pytest.Item) -> None:
        """In a log, the test's heading waits for its result, so that no progress parts them."""
        logstart = test.ihook.pytest_runtest_logstart
        if self._holds_heading:
            logstart = self._plugins.subset_hook_caller(logstart.name, [self._reporter])
        logstart(nodeid=test.nodeid, location=test.location)
        self._has_cut_in, self._latest = False, test
        self.display.restart()

    def resume(self, test: pytest.Item) -> None:
        """Come back to a test whose result has waited, unless no other has run meanwhile."""
        if test is self._latest:
            return
        self.display.clear()
        if self._reporter is not None and not self._holds_heading:
            self._reporter.pytest_runtest_logstart(nodeid=test.nodeid, location=test.location)
        self._has_cut_in, self._latest = False, test
        self.display.restart()

    def leave(self) -> None:
        """Make way for the next test, while the last one's result waits."""
        self.display.clear()
        self._latest = None

    def make_way_for_result(self, test: pytest.Item) -> None:
        self.display.clear()
        self._latest = None
        if self._has_cut_in:
            internals.write_heading_again(self._reporter, test)
        elif self._holds_heading:
            self._reporter.pytest_runtest_logstart(nodeid=test.nodeid, location=test.location)
