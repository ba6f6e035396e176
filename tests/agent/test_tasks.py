"""An asyncio task can be made late at an `await`, and what the loop promises still holds."""

import json

import pytest

# Each waiter's arrival comes first unless it's held.
PINNED = """
import asyncio, multiprocessing, socket, threading
from concurrent.futures import ThreadPoolExecutor
import pytest
from pytest_raceprobe import Pause

async def from_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.setblocking(False)
        asyncio.get_running_loop().call_soon(theirs.send, b"x")
        await asyncio.get_running_loop().sock_recv(ours, 1)

async def from_stream():
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_connection(sock=ours)
        theirs.send(b"x")
        await asyncio.wait_for(reader.read(1), 60)
        writer.close()

async def from_executor():
    await asyncio.to_thread(int)

async def from_thread():
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.call_soon(threading.Thread(target=loop.call_soon_threadsafe, args=(event.set,)).start)
    await event.wait()

async def from_timer():
    await asyncio.sleep(0.001)

async def first(arrival, order):
    await arrival()
    order.append("first")

async def second(order):
    for _ in range(5):
        await from_socket()
    order.append("second")

async def both(arrival):
    order = []
    await asyncio.gather(first(arrival, order), second(order))
    assert order == ["second", "first"]

HOLD = Pause(
    actor="*/task:first",
    at="test_it::first::await arrival()",
    until='test_it::second::order.append("second")',
)
held = pytest.mark.raceprobe(trials=2, pauses=[HOLD])

@held
@pytest.mark.parametrize(
    "arrival", [from_socket, from_stream, from_executor, from_thread, from_timer]
)
def test_arrival(arrival):
    asyncio.run(both(arrival))

@held
@pytest.mark.asyncio
async def test_pytest_asyncio():
    await both(from_socket)

@pytest.fixture
def anyio_backend():
    return "asyncio"

@held
@pytest.mark.anyio
async def test_anyio():
    await both(from_socket)

def run_both():
    asyncio.run(both(from_socket))

@held
def test_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(run_both).result()

@held
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child(method):
    child = multiprocessing.get_context(method).Process(target=run_both)
    child.start()
    child.join()
    assert child.exitcode == 0

async def early(order):
    await asyncio.sleep(0.001)
    order.append("early")

@pytest.mark.raceprobe(
    trials=2,
    pauses=[Pause(actor="*task:early", at="test_it::early::await asyncio.sleep(0.001)", ms=50)],
)
def test_timers_keep_their_order():
    async def main():
        order = []
        task = asyncio.create_task(early(order))
        await asyncio.sleep(0)
        await asyncio.sleep(0.002)
        assert order == ["early"] and task.done()
    asyncio.run(main())

async def stalled(times):
    loop = asyncio.get_running_loop()
    loop.call_soon(lambda: times.append(loop.time()))
    await asyncio.sleep(0)

@pytest.mark.raceprobe(
    trials=2,
    pauses=[Pause(actor="main", at="test_it::stalled::await asyncio.sleep(0)", visit=2, ms=50)],
)
def test_a_pause_for_the_thread_stops_the_loop():
    async def main():
        times = []
        await asyncio.create_task(stalled(times))
        await asyncio.create_task(stalled(times))
        assert times[1] - times[0] >= 0.05
    asyncio.run(main())
"""


def test_a_held_task_is_overtaken(project):
    pytest.importorskip("anyio")
    probed = project.run(PINNED, plugins=("anyio", "asyncio"))
    results = {
        entry["nodeid"]: (entry["trials"], entry["failures"], entry["unreached"])
        for entry in probed.report["tests"]
    }
    assert results == dict.fromkeys(results, (2, 0, [])), probed.out
    assert len(results) == 12


SEARCHED = """
import asyncio, math, socket

async def read():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        asyncio.get_running_loop().call_soon(theirs.send, b"x")
        await asyncio.get_running_loop().sock_recv(ours, 1)

def test_racy():
    config = {}

    async def load():
        await read()
        config["port"] = 1

    async def serve():
        await read()
        await read()
        assert "port" in config

    async def main():
        await asyncio.gather(load(), serve())

    asyncio.run(main())

def test_promised():
    async def main():
        loop, lock, order = asyncio.get_running_loop(), asyncio.Lock(), []
        ready = asyncio.Event()

        async def work(number):
            await ready.wait()
            async with lock:
                await read()
                order.append(number)

        tasks = [asyncio.create_task(work(number)) for number in range(3)]
        loop.call_later(math.inf, order.clear)
        loop.call_later(0.001, ready.set)
        await asyncio.gather(*tasks)
        assert order == [0, 1, 2]

    asyncio.run(main())
"""


def test_the_search_names_both_tasks_and_breaks_no_promise(project):
    probed = project.run(SEARCHED, "--race-trials=15", "--race-seed=1", "--race-stop-after=1")
    [finding] = probed["test_racy"]["findings"]
    steps = [(step["actor"], step["text"]) for step in finding["order"]]
    assert ("main/task:serve", 'assert "port" in config') in steps
    assert "main/task:load" in dict(steps)
    assert (probed["test_promised"]["trials"], probed["test_promised"]["findings"]) == (15, [])
    assert "nothing ran concurrently" not in probed.out


QUICK_JOBS = """
import asyncio, concurrent.futures
import pytest

def submit_and_finish(pool, *args, submit=concurrent.futures.ThreadPoolExecutor.submit):
    concurrent.futures.wait([future := submit(pool, *args)])
    return future

@pytest.mark.raceprobe(2)
def test_it(monkeypatch):
    monkeypatch.setattr(concurrent.futures.ThreadPoolExecutor, "submit", submit_and_finish)

    async def main():
        others = []
        asyncio.get_running_loop().call_soon(others.append, "ran")
        assert await asyncio.to_thread(int, "7") == 7
        with open("others.txt", "w") as file:
            print(*others, file=file)
        with pytest.raises(ValueError):
            await asyncio.to_thread(int, "x")

    asyncio.run(main())
"""


def test_in_a_survey_a_task_waits_even_for_a_job_that_is_done_already(project):
    assert project.run(QUICK_JOBS).result.ret == 0
    assert (project.path / "others.txt").read_text() == "ran\n"


SLOW_TO_START = """
import asyncio, time, types
import pytest
from pytest_raceprobe import Pause
from pytest_raceprobe.agent.adapters.asyncio import arrivals

start = arrivals.thread.start_new_thread
arrivals.thread = types.SimpleNamespace(
    start_new_thread=lambda run, args: start(lambda: (time.sleep(0.1), run(*args)), ())
)

async def main():
    await asyncio.sleep(0.001)

HOLD = Pause(actor="*/task:main", at="test_it::main::await asyncio.sleep(0.001)", ms=1)

@pytest.mark.raceprobe(trials=1, pauses=[HOLD])
def test_it():
    asyncio.run(main())
"""


def test_a_hold_counts_from_the_arrival_though_its_thread_is_slow_to_start(project):
    """Or what the other tasks did meanwhile would be left out of the cause."""
    log = project.path / "debug.jsonl"
    project.run(SLOW_TO_START, f"--race-debug={log}")
    [wait] = json.loads(log.read_text())["waits"]
    assert wait["ms"] >= 100


IMPATIENT = """
import asyncio
import anyio, pytest
from pytest_raceprobe import Pause

async def work():
    await asyncio.to_thread(int)

async def with_wait_for():
    await asyncio.wait_for(work(), 0.2)

async def with_timeout():
    async with asyncio.timeout(0.2):
        await work()

async def with_wait():
    done, _ = await asyncio.wait([asyncio.create_task(work())], timeout=0.2)
    assert done

async def with_scope():
    with anyio.move_on_after(0.2) as scope:
        await work()
    assert not scope.cancelled_caught

@pytest.mark.raceprobe(
    trials=1,
    pauses=[Pause(actor="*task:*", at="test_it::work::await asyncio.to_thread(int)", ms=500)],
)
@pytest.mark.parametrize("main", [with_wait_for, with_timeout, with_wait, with_scope])
def test_it(main):
    asyncio.run(main())
"""


def test_a_timeout_that_a_hold_uses_up_is_only_timing(project):
    probed = project.run(IMPATIENT)
    kinds = [[one["kind"] for one in entry["findings"]] for entry in probed.report["tests"]]
    assert kinds == [["timing"]] * 4, probed.out


def test_a_deadline_of_trio_that_a_pause_uses_up_is_only_timing(project):
    pytest.importorskip("trio")
    probed = project.run(
        """
        import pytest, trio
        from pytest_raceprobe import Pause, jitter

        async def main():
            with trio.move_on_after(0.1) as scope:
                jitter("working")
                await trio.sleep(0.001)
            assert not scope.cancelled_caught

        @pytest.mark.raceprobe(1, pauses=[Pause(actor="main", at="working", ms=300)])
        def test_it():
            trio.run(main)
        """
    )
    assert probed.finding["kind"] == "timing"


def test_another_kind_of_loop_is_named(project):
    project.write(
        """
        import sys

        def on_first_iteration(generator):
            pass

        def run(coroutine):
            hooks = sys.get_asyncgen_hooks()
            sys.set_asyncgen_hooks(firstiter=on_first_iteration)
            try:
                list(coroutine.__await__())
            finally:
                sys.set_asyncgen_hooks(*hooks)
        """,
        "tinyloop.py",
    )
    source = """
        import tinyloop

        async def nothing():
            pass

        async def main():
            await nothing()

        def test_it():
            tinyloop.run(main())
        """
    assert project.run(source, "--race-trials=3").entry["unprobed"] == ["the tasks of tinyloop"]


@pytest.mark.parametrize(
    ("guard", "is_racy"), [("contextlib.nullcontext", True), ("trio.Lock", False)]
)
def test_tasks_under_trio_are_reordered(project, guard, is_racy):
    pytest.importorskip("trio")
    source = f"""
        import contextlib, trio

        async def deposit(account, guard, delay):
            await trio.sleep(delay)
            async with guard:
                balance = account["balance"]
                await trio.to_thread.run_sync(int)
                account["balance"] = balance + 10

        async def main():
            account, guard = {{"balance": 0}}, {guard}()
            async with trio.open_nursery() as nursery:
                for delay in (0, 0.05):
                    nursery.start_soon(deposit, account, guard, delay)
            assert account["balance"] == 20

        def test_it():
            trio.run(main)
    """
    probed = project.run(source, "--race-trials=20", "--race-stop-after=1", "--race-seed=1")
    assert probed.entry["unprobed"] == []
    assert bool(probed.entry["findings"]) == is_racy
    if is_racy:
        assert probed.finding["replay"]["failures"] == probed.finding["replay"]["trials"]
        assert all("task:deposit" in one["actor"] for one in probed.finding["order"])
