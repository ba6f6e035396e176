"""From an unmodified racy test to a cause, a replay and a regression test."""

import re
import shlex
import shutil

import pytest

# It fails if the writer is held up for longer than the reader's work, and never otherwise: the
# reader gives way until the writer is either done or paused.
RACY = """
import threading
import pytest
from pytest_raceprobe import Pause
from settle import settle

def publish(store):
    value = 41 + 1
    store["answer"] = value

MARK
def test_it():
    store = {}
    writer = threading.Thread(target=publish, args=(store,))
    writer.start()
    settle(writer)
    try:
        assert "answer" in store
    finally:
        writer.join()
"""
# Stands in for the luck that makes a race rare, so that this test doesn't depend on any.
SETTLE = """
import sys, time

def settle(thread):
    while thread.is_alive():
        frame = sys._current_frames().get(thread.ident)
        while frame is not None:
            if frame.f_code.co_qualname == "Holding.hold":
                return
            frame = frame.f_back
        time.sleep(0.0002)
"""
BLAMED = 'test_it::publish::store["answer"] = value'


@pytest.fixture
def racy(project, monkeypatch):
    project.write(SETTLE, "site-packages/settle.py")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site-packages"))
    project.write(RACY.replace("MARK", ""))
    return project


@pytest.mark.slow
def test_the_cause_is_named_and_replays_after_a_move_and_an_edit(racy):
    probed = racy.run(None, "--race-trials=40", "--race-seed=1", "--race-focus=test_it")
    assert probed.entry["natural"]["failures"] == 0
    finding = probed.finding
    assert finding["summary"] == "AssertionError in main at test_it.py:17"
    [pause] = finding["pauses"]
    assert (pause["actor"], pause["at"], pause["line"]) == ("main/publish", BLAMED, 8)
    replay = finding["replay"]
    assert replay["failures"] == replay["trials"] >= 5
    assert replay["control"] == {"trials": replay["trials"], "failures": 0}
    assert replay["command"] in probed.out
    assert replay["pinned"] in probed.out

    moved = racy.path / "elsewhere" / "test_it.py"
    moved.parent.mkdir()
    shutil.move(racy.path / "test_it.py", moved)
    edited = RACY.replace("    value =", "    unrelated = 1\n    value =")
    moved.write_text("# moved down\n" * 3 + edited.replace("MARK", "@pytest.mark.xfail"))
    replayed = racy.run(None, moved, shlex.split(replay["command"])[-1])
    assert replayed.entry["outcome"] == "failed"
    assert replayed.entry["natural"]["trials"] == 0
    assert replayed.entry["provoked"]["trials"] == 20
    assert replayed.entry["failures"] >= 16

    pinned = edited.replace("MARK", f"@pytest.mark.raceprobe({replay['pinned']})")
    moved.write_text(pinned)
    assert racy.run(None, moved).entry["failures"] >= 16
    moved.write_text(pinned.replace("settle(writer)", "writer.join()"))
    assert racy.run(None, moved).entry["outcome"] == "passed"
    moved.write_text(pinned.replace('    store["answer"] = value', "    store.update(answer=1)"))
    gone = racy.run(None, moved)
    assert gone.entry["outcome"] == "failed"
    assert "no trial reached the pinned pause" in gone.out


def test_explain_0_runs_only_the_trials(project):
    probed = project.run(
        """
        def test_it():
            with open("calls", "a") as calls:
                calls.write(".")
                assert calls.tell() % 2 == 0
        """,
        *("--race-trials=10", "--race-explain=0"),
    )
    assert probed.finding["replay"] is None
    assert (project.path / "calls").read_text() == "." * 10


def test_failures_that_no_pause_causes_are_said_to_be_so(project):
    probed = project.run(
        """
        import threading

        def test_always():
            assert False

        def test_by_count():
            thread = threading.Thread(target=print)
            thread.start()
            thread.join()
            with open("calls", "a") as calls:
                calls.write(".")
                assert calls.tell() % 3
        """,
        *("--race-trials=15", "--race-explain=2s", "--race-max-pause=5ms", "--race-seed=1"),
    )
    [always], [by_count] = (probed[name]["findings"] for name in ("test_always", "test_by_count"))
    assert "it fails every time, so it's no flake" in always["explanation"]
    # Which of the two depends on how many runs fit into the time.
    assert re.search("no order was found|could be chance", by_count["explanation"])
    assert by_count["replay"] is None
    assert always["pauses"] == by_count["pauses"] == []
    assert probed["test_by_count"]["failures"] == 5
