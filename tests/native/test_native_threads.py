"""Threads that C has started are found, held, named in a cause, and always let go."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from plugin_support import logged, module

from pytest_raceprobe.agent.pausing import native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs ptrace")

# libc's own functions are the threads' bodies, so they run no Python, and need no compiler.
LIBC = """
import ctypes, signal, subprocess, sys

libc = ctypes.CDLL(None)
libc.pthread_join.argtypes = [ctypes.c_ulong, ctypes.c_void_p]

def start(function, argument):
    thread = ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, function, argument)
    return thread

def hand_out(joins):
    jobs, left = ctypes.create_string_buffer(64), ctypes.c_int()
    libc.sem_init(jobs, 0, 0)
    worker = start(libc.sem_wait, jobs)
    libc.usleep(20_000)
    libc.sem_post(jobs)
    if joins:
        libc.pthread_join(worker, None)
    else:
        time.sleep(0.05)
    libc.sem_getvalue(jobs, ctypes.byref(left))
    if not joins:
        libc.pthread_join(worker, None)
    assert left.value == 0

def tracer():
    return int(pathlib.Path("/proc/self/status").read_text().split("TracerPid:")[1].split()[0])
"""
WOKEN = "Pause(actor='main/native', at='<native woken>', until='<idle>')"
SEARCH = ("--race-trials=40", "--race-seed=1", "--race-strategy=native", "-x")


def test_a_late_native_thread_gets_a_cause_a_replay_and_a_verdict(project):
    source = module(LIBC) + "def test_it():\n    hand_out(joins=%s)\n"
    finding = project.run(source % False, *SEARCH).finding
    assert "while its native thread has yet to take up" in finding["cause"]
    texts = [step["text"] for step in finding["order"]]
    assert "libc.sem_getvalue(jobs, ctypes.byref(left))" in texts, finding["cause"]
    assert finding["order"][-1]["actor"] == "main/native"
    assert "<native " in finding["replay"]["pinned"]
    baseline = project.report_path.rename(project.path / "before.json")

    replayed = project.run(None, f"--race-replay={finding['replay']['token']}", "--race-trials=3")
    assert replayed.entry["failures"] == 3, replayed.out
    fixed = project.run(source % True, f"--race-baseline={baseline}", "--race-trials=20")
    assert [one["verdict"] for one in fixed.entry["rechecks"]] == ["fixed"], fixed.out


def test_a_thread_of_a_subprocess_is_cut_off_by_its_exit(project):
    source = '''
        PROGRAM = """
        import ctypes, time
        libc, thread, text = ctypes.CDLL(None), ctypes.c_ulong(), b"saved"
        libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
        libc.pthread_create(ctypes.byref(thread), None, libc.puts, text)
        time.sleep(0.05)
        """

        def test_it():
            assert subprocess.check_output([sys.executable, "-c", PROGRAM]) == b"saved\\n"
    '''
    finding = project.run(module(LIBC) + module(source), *SEARCH).finding
    assert "exits while its native thread" in finding["cause"]
    assert "libc.puts" in finding["order"][0]["text"]
    assert finding["replay"]["failures"] == finding["replay"]["trials"]


def test_only_trials_that_survey_or_hold_a_native_thread_are_followed(project):
    source = """
        def test_native():
            hand_out(joins=True)
            log("native", bool(tracer()))

        def test_python():
            (worker := threading.Thread(target=time.sleep, args=[0.01])).start()
            worker.join()
            log("python", bool(tracer()))
    """
    run = project.run(module(LIBC) + module(source), "--race-trials=12", "--race-seed=1")
    assert run.result.ret == 0, run.out
    assert set(logged(project, "python")) == {"False"}
    followed = logged(project, "native")
    assert followed[:2] == ["False", "False"]
    assert 0 < followed.count("True") < len(followed) - 2


def test_signals_stops_and_exit_statuses_pass_through_a_followed_process(project):
    source = f'''
        PROGRAM = """
        import os, signal, sys
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        os.kill(os.getpid(), signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGUSR1)
        """

        @pytest.mark.raceprobe(3, pauses=[{WOKEN}])
        def test_it():
            hand_out(joins=True)
            child = subprocess.Popen([sys.executable, "-c", PROGRAM])
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            child.send_signal(signal.SIGCONT)
            assert child.wait() == 7
            assert tracer()
    '''
    run = project.run(module(LIBC) + module(source))
    assert (run.result.ret, run.entry["trials"]) == (0, 3), run.out


HELD_FOR_GOOD = """
    @pytest.mark.raceprobe(1, pauses=[Pause(actor="main/native", at="<native start>", ms=600_000)])
    def test_it():
        worker = start(libc.getpid, None)
        log("pids", f"{os.getpid()} {tracer()}")
        libc.pthread_join(worker, None)
"""


@pytest.mark.parametrize("victim", ["pytest", "janitor"])
def test_nothing_stays_stopped_when_we_are_killed(project, victim):
    project.write(module(LIBC) + module(HELD_FOR_GOOD))
    with subprocess.Popen(project.command(), cwd=project.path) as run:
        while not ((path := project.path / "pids").exists() and path.read_text()):
            assert run.poll() is None
            time.sleep(0.01)
        trial, tracer = map(int, path.read_text().split())
        janitor = int(Path(f"/proc/{tracer}/status").read_text().split("Tgid:")[1].split()[0])
        processes = [psutil.Process(trial), psutil.Process(janitor)]
        os.kill(run.pid if victim == "pytest" else janitor, signal.SIGKILL)
        assert run.wait(60) == (-signal.SIGKILL if victim == "pytest" else 0)
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []


# Each runs pytest as a user would who has no right to trace other users' processes.
WITHOUT_PRIVILEGE = """
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
libc.prctl(24, 19, 0, 0, 0)  # drop CAP_SYS_PTRACE, if this is root
"""
FORBIDDEN = """
number = {"x86_64": 101, "aarch64": 117}[os.uname().machine]
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc.prctl(38, 1, 0, 0, 0)
assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program)), 0, 0) == 0
"""
DEBUGGED = """
from pytest_raceprobe.system import ptrace
reading, writing = os.pipe()
if pid := os.fork():
    ptrace.seize(pid)
    os.write(writing, b".")
    while True:
        tid, status = os.waitpid(-1, 0x40000000)
        if os.WIFSTOPPED(status):
            ptrace.resume(tid, stops_at_calls=False, signal=0 if status >> 16 else status >> 8)
        elif tid == pid:
            sys.exit(os.waitstatus_to_exitcode(status))
os.read(reading, 1)
"""


def run_under(project, host, *args):
    program = f"{WITHOUT_PRIVILEGE}{host}os.execv(sys.argv[1], sys.argv[1:])"
    return project.pytester.run(sys.executable, "-c", program, *project.command(*args), timeout=180)


def test_it_needs_no_privilege(project):
    project.write(module(LIBC) + "def test_it():\n    hand_out(joins=False)\n")
    run_under(project, "", *SEARCH).stdout.fnmatch_lines(["*cause*its native thread*", "*replay*"])


@pytest.mark.parametrize(
    ("host", "reason"),
    [(FORBIDDEN, "forbids ptrace"), (DEBUGGED, "a debugger")],
    ids=["forbidden", "debugged"],
)
def test_where_it_cannot_follow_them_it_says_so_and_the_rest_works(project, host, reason):
    source = f"""
        def test_searched():
            hand_out(joins=True)

        @pytest.mark.raceprobe(2, pauses=[{WOKEN}])
        def test_pinned():
            hand_out(joins=True)
    """
    project.write(module(LIBC) + module(source))
    result = run_under(project, host, "--race-trials=8", "--race-isolate=false")
    result.assert_outcomes(passed=1, failed=1)
    searched, pinned = project.read_report()["tests"]
    assert (searched["trials"], len(pinned["unreached"])) == (8, 1)
    assert reason in "".join(searched["unprobed"])
    result.stdout.fnmatch_lines([f"*unprobed*native threads*{reason}*"])


def test_a_test_that_minds_being_traced_is_not_failed_for_it(project):
    source = module(LIBC) + "def test_it():\n    hand_out(joins=True)\n    assert not tracer()\n"
    run = project.run(source, "--race-trials=10", "--race-seed=1")
    assert (run.result.ret, run.entry["trials"]) == (0, 10), run.out
    assert "native threads weren't probed" in " ".join(run.entry["notes"])


def test_python_threads_are_listed_while_others_come_and_go():
    done, interval = threading.Event(), sys.getswitchinterval()

    def churn():
        while not done.is_set():
            (thread := threading.Thread(target=time.sleep, args=[0])).start()
            thread.join()

    churners = [threading.Thread(target=churn) for _ in range(4)]
    sys.setswitchinterval(1e-6)
    try:
        for one in churners:
            one.start()
        staying = {threading.get_native_id(), *(one.native_id for one in churners)}
        assert all(staying <= native._python_threads() for _ in range(20_000))
    finally:
        done.set()
        sys.setswitchinterval(interval)
        for one in churners:
            one.join()
