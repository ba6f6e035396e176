"""A deadlock is told at once, a limit on time holds, and mere slowness is no hang."""

import json
import signal
import subprocess
import sys
import time

import pytest
from plugin_support import module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="waits are read from /proc")

DEADLOCKS = {
    "events": "threading.Event().wait()",
    "idle alarm": "signal.signal(signal.SIGALRM, print); threading.Event().wait()",
    "sockets": "ours, theirs = socket.socketpair(); ours.recv(1)",
    "tasks": "asyncio.run(asyncio.Event().wait())",
    "child": "subprocess.Popen(['cat'], stdin=os.pipe()[0]).wait()",
}


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_in_the_first_trial_is_told_without_a_limit(project, name):
    source = f"import asyncio, signal, socket, subprocess\ndef test_it():\n    {DEADLOCKS[name]}"
    run = project.run(module(source), "--race-trials=1", "--race-explain=0", timeout=60)
    assert run.finding["kind"] == "hang"
    assert "nothing was left to wake one" in run.finding["message"]


def test_a_wait_for_an_alarm_is_no_deadlock(project):
    source = """
        import signal

        def test_it():
            rung = threading.Event()
            signal.signal(signal.SIGALRM, lambda *_: rung.set())
            signal.alarm(3)
            rung.wait()
    """
    assert project.run(module(source), "--race-trials=1").entry["outcome"] == "passed"


SHORT_LIMITS = """
    from pytest_raceprobe.execution import time_limit, watchdog
    time_limit._LEAST_LEARNED = time_limit._LEAST_FIRST_POLLING = 0.5
    watchdog._LOOK_AGAIN_SECONDS = 0.3
"""


def test_a_first_trial_that_polls_ends_with_the_duration_and_shows_its_stacks(project):
    project.write(SHORT_LIMITS, "conftest.py")
    run = project.run(
        module("""
        import multiprocessing

        @pytest.mark.raceprobe(duration=1)
        def test_polls():
            while True:
                time.sleep(0.01)

        @pytest.mark.raceprobe(duration=1)
        def test_polls_a_pipe_slowly():
            ours, theirs = multiprocessing.Pipe()
            while not ours.poll(1):
                pass

        @pytest.mark.raceprobe(duration=1)
        def test_gets_on():
            time.sleep(1.2)
            time.sleep(0.6)
            time.sleep(0.6)
        """),
        timeout=60,
    )
    for name, line in {"test_polls": "sleep(0.01)", "test_polls_a_pipe_slowly": "poll(1)"}.items():
        [finding] = run[name]["findings"]
        assert "still polling" in finding["message"]
        assert line in str(finding["stacks"])
    assert (run["test_gets_on"]["outcome"], run["test_gets_on"]["trials"]) == ("passed", 1)


@pytest.mark.gil("time stays real")
def test_many_actors_that_poll_on_the_trial_clock_are_a_hang_and_not_at_work(project):
    project.write(SHORT_LIMITS, "conftest.py")
    project.run(
        module("""
        import multiprocessing

        def poll_for_ever():
            ours, theirs = multiprocessing.Pipe()
            while not ours.poll(5):
                pass

        @pytest.mark.raceprobe(2, duration=40)
        def test_it():
            work = {1: int, 2: poll_for_ever, 3: int}.get(call()) or pytest.exit("that will do")
            fork = multiprocessing.get_context("fork").Process
            workers = [fork(target=work) for _ in range(6)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            assert [worker.exitcode for worker in workers] == [0] * 6
        """),
        "--race-debug=runs.jsonl",
        timeout=90,
    )
    survey = json.loads((project.path / "runs.jsonl").read_text().splitlines()[1])
    assert (survey["skipped"] > 200, survey["summary"][:4]) == (True, "hang")


def test_a_trial_that_is_still_at_work_after_the_duration_is_ended_and_is_no_failure(project):
    project.write(SHORT_LIMITS, "conftest.py")
    source = "def test_it():\n    if call() > 1:\n        while True: sum(range(10**6))"
    run = project.run(module(source), "--race-duration=1", "--race-jitter=off", timeout=25)
    assert (run.entry["outcome"], run.entry["trials"]) == ("passed", 1)
    assert "still at work" in run.out


SERVER = """
import itertools, socket, sys, time
server = socket.socket(getattr(socket, sys.argv[1]))
server.bind(("127.0.0.1", 0) if sys.argv[1] == "AF_INET" else "server.sock")
server.listen()
print(repr(server.getsockname()), flush=True)
for number in itertools.count(1):
    with server.accept()[0] as peer:
        time.sleep(2.5 * (number == int(sys.argv[2])))
        peer.sendall(b"ok")
"""


@pytest.mark.parametrize(
    ("family", "slow_request"), [("AF_INET", 1), ("AF_INET", 2), ("AF_UNIX", 2)]
)
def test_a_slow_answer_from_outside_is_no_hang(project, family, slow_request):
    project.write(SHORT_LIMITS, "conftest.py")
    project.write(SERVER, "server.py")
    run = project.run(
        module(f"""
        import socket, subprocess, sys

        @pytest.fixture(scope="module")
        def address():
            command = [sys.executable, "-I", "server.py", "{family}", "{slow_request}"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
                yield eval(server.stdout.readline())
                server.kill()

        def test_it(address):
            with socket.socket(socket.{family}) as peer:
                peer.connect(address)
                assert peer.recv(2) == b"ok"
        """),
        "--race-trials=3",
    )
    assert (run.entry["outcome"], run.entry["findings"]) == ("passed", [])


@pytest.mark.parametrize("trial", [1, 2], ids=["in pytest", "in a copy"])
def test_a_trial_that_sigterm_leaves_stuck_is_ended_and_is_no_failure(project, trial):
    project.write(
        module(f"""
        @pytest.fixture
        def tidy():
            yield
            log("torn down")

        def test_it(tidy):
            if call() == {trial}:
                try:
                    log("ready")
                    time.sleep(60)
                except KeyboardInterrupt:
                    threading.Event().wait()
        """)
    )
    command = project.command("--race-trials=5")
    with subprocess.Popen(command, cwd=project.path, stdout=subprocess.DEVNULL) as process:
        while not (project.path / "ready").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert process.wait(40) == pytest.ExitCode.INTERRUPTED
    [entry] = project.read_report()["tests"]
    assert (entry["trials"], entry["findings"]) == (trial - 1, [])
    assert (project.path / "torn down").read_text() == "\n" * trial
