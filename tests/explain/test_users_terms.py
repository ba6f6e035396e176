"""A cause names the user's own lines and the thing that they contest."""

import pytest

TESTS = r"""
import asyncio, socket, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

def run_both(*works):
    threads = [threading.Thread(target=work, daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

def test_deadlock():
    accounts, ledger = threading.Lock(), threading.Lock()

    def pay():
        with accounts:
            with ledger:
                pass

    def audit():
        with ledger:
            with accounts:
                pass

    run_both(pay, audit)

def test_mock_job():
    sink = mock.Mock()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sink.flush)
        time.sleep(0.3)
        assert sink.flush.call_count == 1

class Config:
    level = "real"

def test_patch():
    seen = []

    def look():
        seen.append(Config.level)

    thread = threading.Thread(target=look)
    thread.start()
    with mock.patch.object(Config, "level", "fake"):
        pass
    thread.join()
    assert seen == ["real"]

def test_condition():
    ready, items, taken = threading.Condition(), [], []

    def consume():
        with ready:
            waiting.set()
            ready.wait()
            taken.append(len(items))

    waiting = threading.Event()
    thread = threading.Thread(target=consume)
    thread.start()
    waiting.wait()
    with ready:
        items.append(1)
        ready.notify()
    time.sleep(0.3)
    with ready:
        items.clear()
    thread.join()
    assert taken == [1]

def test_program(tmp_path):
    path = tmp_path / "pid"
    code = f"print(flush=True)\nopen({str(path)!r}, 'w').close()"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        time.sleep(0.3)
        assert path.exists()

class Cache:
    def __init__(self):
        self.values, self.loads = {}, 0

    async def get(self, key):
        if key not in self.values:
            await asyncio.to_thread(int)
            self.loads += 1
            self.values[key] = key
        return self.values[key]

def test_async_cache():
    cache = Cache()

    async def late():
        await asyncio.sleep(0.3)
        await cache.get("a")

    async def main():
        await asyncio.gather(cache.get("a"), late())

    asyncio.run(main())
    assert cache.loads == 1

def test_job_of_a_task():
    sink = mock.Mock()

    async def main():
        job = asyncio.create_task(asyncio.to_thread(sink.flush))
        await asyncio.sleep(0.3)
        assert sink.flush.call_count == 1
        await job

    asyncio.run(main())

def test_idle():
    with ThreadPoolExecutor(2) as pool:
        pool.submit(int).result()
        threading.Event().wait()

def test_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with socket.socket() as server:
        server.bind(("127.0.0.1", port))

class Tally:
    def __init__(self):
        self.items, self.count = {}, 0

    def add(self, name):
        self.items[name] = True
        n = self.count
        self.count = n + 1

def test_lost_update():
    tally = Tally()
    run_both(lambda: tally.add("a"), lambda: tally.add("b"))
    assert tally.count == 2
"""


@pytest.fixture
def probe(project):
    def run(name, *options):
        options = ("--race-trials=40", "--race-stop-after=1", "--race-seed=1", *options)
        return project.run(TESTS, f"test_it.py::test_{name}", *options)

    return run


def lines(finding):
    assert {step["file"] for step in finding["order"]} <= {"test_it.py", "python -c"}
    return [step["text"] for step in finding["order"]]


def test_a_deadlock_shows_its_cycle(probe):
    finding = probe("deadlock", "--race-timeout=1").finding
    assert finding["cause"].startswith("deadlock: ")
    assert "for ledger, which main/audit holds since" in finding["cause"]
    assert "for accounts, which main/pay holds since" in finding["cause"]
    assert sorted(lines(finding)) == ["with accounts:"] * 2 + ["with ledger:"] * 2


def test_a_call_on_a_mock_is_one_write(probe):
    finding = probe("mock_job").finding
    assert "main looks at the mock flush before main/pool calls it" in finding["cause"]
    assert lines(finding) == ["assert sink.flush.call_count == 1", "pool.submit(sink.flush)"]


def test_a_job_is_shown_in_the_test_though_no_line_of_its_task_was_recorded(probe):
    finding = probe("job_of_a_task", "--race-focus=test_it").finding
    assert {step["actor"]: step["file"] for step in finding["order"]}["main/pool"] == "test_it.py"


def test_a_patch_writes_its_name_for_every_thread(probe):
    finding = probe("patch").finding
    # As whichever side came first spells it.
    assert finding["resource"] in ("level", "Config.level")
    assert "seen.append(Config.level)" in lines(finding)


def test_a_woken_waiter_can_be_overtaken_before_it_has_the_lock_again(probe):
    finding = probe("condition").finding
    assert "ready.wait()" in lines(finding)
    assert "put a lock around" not in finding["fix"]


def test_a_program_is_paused_and_shown_though_it_holds_each_trials_path(probe):
    finding = probe("program").finding
    [step] = [one for one in finding["order"] if one["actor"] == "main/python"]
    assert step["text"].startswith("open(")
    assert "subprocess.Popen" in step["via"]["text"]
    assert finding["replay"]["failures"] == finding["replay"]["trials"]


def test_a_race_of_tasks_is_not_blamed_on_the_loop(probe):
    finding = probe("async_cache").finding
    assert finding["resource"] in ("self.values", "self.loads")
    assert "if key not in self.values:" in lines(finding)


def test_the_cause_is_about_what_the_assert_read(probe):
    finding = probe("lost_update").finding
    assert finding["resource"] == "self.count"
    assert set(lines(finding)) == {"n = self.count", "self.count = n + 1"}


def test_an_idle_worker_is_not_stuck(probe):
    summary = probe("idle", "--race-timeout=0.3", "--race-explain=0").finding["summary"]
    assert "threading.Event().wait()" in summary
    assert "pool" not in summary


def test_a_port_that_is_let_go_suggests_the_fault(probe):
    assert any("--race-faults=ports" in note for note in probe("port").entry["notes"])
