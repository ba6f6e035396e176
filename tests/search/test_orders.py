"""A cause has two sides: found in real threads and processes, pinned, and ruled out by the fix."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_raceprobe.model.trace import Access, Event, Trace
from pytest_raceprobe.search.conflicts import Conflict, Touching
from pytest_raceprobe.search.flips import promise

RELEASED = Path(__file__).parent.parent / "released" / "7e01217"
LATEST = RELEASED.with_name("a214170")

# The reader gives way until the writer is done or held, so that no load can change the order.
SETTLE = """
import sys

def settle(thread):
    while thread.is_alive():
        frame = sys._current_frames().get(thread.ident)
        while frame is not None:
            if frame.f_code.co_qualname == "Holding.hold":
                return
            frame = frame.f_back
"""
LATE_STORE = """
import threading
import pytest
from pytest_raceprobe import Pause
from settle import settle

class Box:
    def fill(self):
        unrelated = 1
        self.value = unrelated

MARK
def test_it():
    box = Box()
    thread = threading.Thread(target=box.fill)
    thread.start()
    settle(thread)
    try:
        assert box.value
    finally:
        thread.join()
"""


@pytest.fixture
def settling(project, monkeypatch):
    project.write(SETTLE, "site-packages/settle.py")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site-packages"))
    return project


def test_a_read_before_a_store_is_told_pinned_and_ruled_out_by_a_join(settling):
    options = ("--race-trials=30", "-x", "--race-focus=test_it", "--race-debug=debug.jsonl")
    probed = settling.run(LATE_STORE.replace("MARK", ""), *options)
    finding = probed.finding
    assert finding["cause"].startswith("the read comes before the store: main reads box.value")
    steps = [(step["actor"], step["line"], step["text"]) for step in finding["order"]]
    assert steps == [("main", 18, "assert box.value"), ("main/fill", 9, "self.value = unrelated")]
    assert (finding["resource"], finding["schedule"][:4]) == ("box.value", "rp1.")
    pin = finding["replay"]["pinned"]
    assert "ms=" not in pin

    runs = list(map(json.loads, (settling.path / "debug.jsonl").read_text().splitlines()))
    assert [(run["trial"], run["by"], run["outcome"]) for run in runs[:3]] == [
        (1, "natural", "passed"),
        (2, "survey", "passed"),
        (3, "reverse", "failed"),
    ]
    confirming = next(run for run in runs if run["by"] == "confirm")
    assert ("order", "passed") in [(wait["kind"], wait["ended"]) for wait in confirming["waits"]]

    pinned = LATE_STORE.replace("MARK", f"@pytest.mark.raceprobe({pin})")
    assert settling.run(pinned).entry["provoked"] == {"trials": 20, "failures": 20}
    fixed = settling.run(pinned.replace("settle(thread)", "thread.join()"))
    assert fixed.entry["provoked"] == {"trials": 20, "failures": 0}
    assert "this order can no longer happen: `assert box.value` before main/fill" in fixed.out


def test_a_schedule_is_kept_without_explaining_and_is_explained_later(settling):
    options = ("--race-trials=30", "-x", "--race-focus=test_it", "--race-explain=0")
    finding = settling.run(LATE_STORE.replace("MARK", ""), *options).finding
    assert finding["replay"] is None
    assert finding["cause"].startswith("unconfirmed")
    replay = (f"--race-replay={finding['schedule']}", "--race-trials=2", "--race-explain=60s")
    later = settling.run(None, *replay)
    assert later.entry["failures"] == 2
    assert [step["line"] for step in later.finding["order"]] == [18, 9]


def test_windows_inside_a_line_older_threads_and_crowds(project):
    probed = project.run(
        """
        import threading, types
        from concurrent.futures import ThreadPoolExecutor

        POOL = ThreadPoolExecutor(2)
        meet = threading.Barrier(2)
        list(POOL.map(lambda _: meet.wait(), range(2)))

        def evict(cache):
            cache.pop(next(iter(cache)))

        def test_inside_a_line_on_an_older_pool():
            cache = dict.fromkeys("abc")
            list(POOL.map(evict, [cache, cache]))

        def test_a_crowd_is_one_rule():
            config, seen = types.SimpleNamespace(host=1, port=1), []
            def move():
                config.host = 2
                config.port = 2
            def connect():
                seen.append((config.host, config.port))
            threads = [threading.Thread(target=job) for job in [move] * 12 + [connect]]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert seen != [(2, 1)]
        """,
        *("--race-trials=100", "--race-stop-after=1", "--race-strategy=reverse", "--race-seed=1"),
    )
    [inside] = probed["test_inside_a_line_on_an_older_pool"]["findings"]
    assert "<after call" in inside["replay"]["pinned"]
    assert {step["actor"] for step in inside["order"]} == {"main/pool", "main/pool (thread 2)"}
    [crowd] = probed["test_a_crowd_is_one_rule"]["findings"]
    assert [pause["actor"] for pause in crowd["pauses"]] == ["main/move*"]


def test_a_path_is_a_resource_across_processes_and_a_library_step_shows_the_users_line(project):
    probed = project.run(
        """
        import multiprocessing, os, time

        def make(folder):
            if not os.path.exists(folder):
                os.makedirs(folder)

        def test_it(tmp_path):
            child = multiprocessing.get_context("fork").Process(target=make, args=(tmp_path / "c",))
            child.start()
            try:
                make(tmp_path / "c")
            finally:
                child.join()
            assert child.exitcode == 0
        """,
        *("--race-trials=100", "-x", "--race-seed=1"),
    )
    finding = probed.entry["findings"][0]
    assert finding["resource"] == "c"
    assert {step["actor"] for step in finding["order"]} == {"main", "main/make"}
    assert {(step["via"] or step)["file"] for step in finding["order"]} == {"test_it.py"}


def test_a_step_in_a_package_installed_to_a_target_shows_the_users_line(project):
    target = project.path / "packages"
    (target / "boxes-1.0.dist-info").mkdir(parents=True)
    (target / "boxes-1.0.dist-info" / "RECORD").write_text("boxes.py,,\n")
    (target / "boxes.py").write_text(
        "import time\n"
        "class Box:\n"
        "    def fill(self):\n"
        "        self.value = 1\n"
        "    def look(self):\n"
        "        time.sleep(0.02)\n"
        "        return self.value\n"
    )
    probed = project.run(
        """
        import threading
        from boxes import Box

        def test_it():
            box = Box()
            def fill():
                box.fill()
            threading.Thread(target=fill).start()
            assert box.look() == 1
        """,
        *("--race-trials=100", "-x", "--race-seed=1", f"-opythonpath={target}"),
    )
    steps = probed.entry["findings"][0]["order"]
    lines = {(step["text"], step["via"]["text"]) for step in steps if step["via"]}
    assert lines >= {
        ("return self.value", "assert box.look() == 1"),
        ("self.value = 1", "box.fill()"),
    }


def test_a_race_that_fails_left_alone_is_told_by_the_order_that_passes(project):
    probed = project.run(
        """
        import threading, time, types

        def test_it():
            box = types.SimpleNamespace(value=0)
            def fill():
                time.sleep(0.1)
                box.value = 1
            thread = threading.Thread(target=fill)
            thread.start()
            try:
                assert box.value
            finally:
                thread.join()
        """,
        *("--race-trials=20", "-x", "--race-seed=1"),
    )
    steps = [step["text"] for step in probed.finding["order"]]
    assert (steps[0], steps[-1]) == ("assert box.value", "box.value = 1")


def test_an_unknown_strategy_is_a_usage_error_that_lists_the_names(project):
    probed = project.run("def test_it(): pass", "--race-strategy=revers")
    assert probed.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "reverse, late, build_on, " in probed.out


def test_a_test_that_cannot_run_twice_is_told_as_that(project):
    source = "seen = []\ndef test_it():\n    seen.append(1)\n    assert len(seen) == 1"
    probed = project.run(source, "--race-trials=5")
    assert probed.finding["conditions"] == [{"kind": "earlier_trial", "value": 1}]
    assert "to provoke it" not in probed.out
    assert "can't run twice in one process" in probed.out
    assert "isolate" in probed.finding["explanation"]
    assert project.run(None, "--race-trials=5", "--race-isolate").entry["outcome"] == "passed"


def test_the_tokens_and_pins_of_the_first_release_still_fail_their_tests(project):
    shutil.copy(RELEASED / "racy_programs.py", project.path / "test_released.py")
    source = (RELEASED / "racy_programs.py").read_text()
    source = source.replace("import jitter", "import Pause, jitter")
    for entry in json.loads((RELEASED / "report.json").read_text())["tests"]:
        replay, name = entry["findings"][0]["replay"], entry["nodeid"].partition("::")[2]
        # The pauses are sleeps, which a busy machine may outlast now and then.
        options = (f"--race-replay={replay['token']}", "--race-stop-after=1", "-k", name)
        assert project.run(None, "test_released.py", *options).entry["failures"] == 1
        mark = f"@pytest.mark.raceprobe(stop_after=1, {replay['pinned']})\ndef {name}("
        source = source.replace(f"def {name}(", mark)
    project.write(
        source.replace("@pytest.mark.raceprobe(timeout=0.5, isolate=True)\n", ""),
        "test_released.py",
    )
    pinned = project.run(None, "test_released.py", "--race-timeout=0.5", "--race-isolate")
    assert [entry["failures"] for entry in pinned.report["tests"]] == [1, 1, 1]


def test_the_tokens_and_pins_of_the_latest_release_still_fail_their_tests(project):
    source = (LATEST / "racy_programs.py").read_text()
    project.write(source, "test_released.py")
    entries = json.loads((LATEST / "report.json").read_text())["tests"]
    replays = {
        entry["nodeid"].partition("::")[2]: finding["replay"]
        for entry in entries
        for finding in entry["findings"]
        if finding["replay"]
    }
    options = (f"--race-baseline={LATEST / 'report.json'}", "--race-trials=1", "--race-explain=0")
    rechecked = project.run(None, "test_released.py", *options)
    assert len(replays) == 5
    for name in replays:
        assert rechecked[name]["rechecks"][0]["failures"] > 0, name

    source = source.replace(
        "import pytest\n", "import pytest\nfrom pytest_raceprobe import Pause\n"
    )
    pins = {name: replay["pinned"] for name, replay in replays.items() if replay["pinned"]}
    for name, pin in pins.items():
        mark = f"@pytest.mark.raceprobe(stop_after=1, {pin})"
        source = source.replace(f"def {name}(", f"{mark}\ndef {name}(")
    project.write(source, "test_released.py")
    pinned = project.run(None, "test_released.py", "-k", " or ".join(pins))
    assert [entry["failures"] for entry in pinned.report["tests"]] == [1, 1, 1]


def test_a_file_that_two_ranks_use_comes_before_what_one_ranks_threads_share():
    def conflict(actors, access, *, is_synchronised):
        events = [
            Event(1.0 + at, actor, at, 1, f"m::f::{at}", 1) for at, actor in enumerate(actors)
        ]
        sides = Touching(events[0], access), Touching(events[1], access._replace(mode="read"))
        return Conflict(*sides, is_synchronised, False, False)

    file = Access(("path", "/last.pt"), "write", is_external=True)
    between = conflict(["rank0", "rank1"], file, is_synchronised=True)
    within = conflict(["rank0", "rank0/feed"], Access("buffer", "write"), is_synchronised=False)
    assert promise(between, Trace()) > promise(within, Trace())
