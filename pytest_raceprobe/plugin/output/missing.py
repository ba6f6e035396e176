"""Has the report say which tests never started, and whether that leaves the run unfinished."""

from collections.abc import Sequence

import pytest

from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.report.publish import Publisher


def note_what_is_missing(
    publisher: Publisher,
    session: pytest.Session,
    exitstatus: int,
    planned: Sequence[str],
    entries: Sequence[Entry],
) -> None:
    if session.config.getoption("collectonly"):
        return
    done = {entry.nodeid for entry in entries}
    publisher.not_started = tuple(dict.fromkeys(one for one in planned if one not in done))
    was_stopped = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
    was_stopped |= any(entry.stopped_by == "interrupt" for entry in entries)
    # After -x or --maxfail, the tests that were left out hide nothing.
    has_failed = any(entry.outcome == "failed" for entry in entries)
    is_as_asked = has_failed and bool(session.shouldfail or session.shouldstop)
    publisher.unfinished = not is_as_asked and bool(was_stopped or publisher.not_started)
