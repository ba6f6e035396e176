"""Results that a run hasn't earned, and failures that it mustn't lose."""

import json
import re
from pathlib import Path

from plugin_support import module

from pytest_raceprobe.cli import main


def test_a_stopped_run_names_the_tests_that_never_started(project, capsys):
    source = module("""
        import signal

        def test_first(): ...

        def test_stopped():
            if call() == 2:
                os.kill(os.getpid(), signal.SIGTERM)

        def test_never(): ...
    """)
    probed = project.run(source, "--race-trials=3", "--race-jitter=off")
    assert probed.report["unfinished"]
    assert probed.report["not_started"] == ["test_it.py::test_never"]
    assert main(["merge", str(project.report_path), "-o", "merged.json", "--check"]) == 1
    assert "1 test never started: test_it.py::test_never" in capsys.readouterr().out


def test_a_survey_alone_is_no_probe_and_a_blocked_thread_ends_no_run(project):
    source = module("""
        @pytest.mark.raceprobe(2)
        def test_surveyed():
            thread = threading.Thread(target=int)
            thread.start()
            thread.join()

        @pytest.mark.raceprobe(5, timeout=0.5, explain=0, max_pause="10ms")
        def test_hangs_once():
            done = threading.Event()
            worker = threading.Thread(target=done.wait)
            worker.start()
            if call() != 3:
                done.set()
            worker.join()
    """)
    probed = project.run(source, "--race-seed=1")
    assert probed["test_surveyed"]["unpaused"] == 1
    assert "1 test not probed" in probed.out
    assert (probed["test_hangs_once"]["trials"], probed["test_hangs_once"]["failures"]) == (5, 1)


def test_another_failure_that_comes_while_explaining_is_reported(project):
    source = module("""
        @pytest.mark.xfail(raises=AssertionError)
        @pytest.mark.raceprobe(3, explain="5s", max_pause="10ms")
        def test_it():
            number = call()
            assert number != 3
            {}["key"] if number == 4 else None
    """)
    probed = project.run(source)
    other = probed.entry["findings"][-1]
    assert (other["summary"].split()[0], other["count"], other["uncounted"]) == ("KeyError", 0, 1)
    assert (probed.entry["outcome"], probed.entry["failures"]) == ("failed", 1)


def test_a_teardown_error_in_a_new_interpreter_fails_the_run(project):
    source = """
        import pytest

        @pytest.fixture(scope="module")
        def opened():
            yield
            raise OSError("left open")

        def test_it(opened): ...
    """
    probed = project.run(source, "--race-trials=1", "--race-interpreters=2")
    assert probed.result.ret == 1
    assert "left open" in probed.out


def test_idle_threads_are_no_concurrency_but_streams_are(project):
    source = """
        import sys, threading, types
        import pytest

        threading.Thread(target=threading.Event().wait, daemon=True).start()

        def test_idle(): ...

        @pytest.fixture(scope="module")
        def cuda():
            sys.modules["torch.cuda"] = types.SimpleNamespace(
                _initialized=True, is_current_stream_capturing=lambda: True
            )

        @pytest.mark.raceprobe(duration=0.5)
        def test_streams(cuda): ...
    """
    probed = project.run(source, "--race-budget=10m", "--race-max-pause=1ms")
    assert (probed["test_idle"]["trials"], probed["test_idle"]["stopped_by"]) == (10, "trials")
    assert probed["test_streams"]["stopped_by"] == "time"


def test_a_server_that_any_signal_would_stop_and_a_hidden_childs_child(project):
    project.write("def work():\n    return 1", "job.py")
    source = """
        import os, subprocess, sys
        import pytest
        from pytest_raceprobe import Pause

        SERVER = '''
        import select, signal, socket, sys
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        print(flush=True)
        while woken not in select.select([woken, sys.stdin], [], [])[0] and sys.stdin.readline():
            print("here", flush=True)
        '''

        @pytest.fixture(scope="module")
        def server():
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as process:
                process.stdout.readline()
                yield process

        @pytest.mark.raceprobe(3, jitter="off")
        def test_server(server):
            server.stdin.write(b"\\n")
            assert server.stdout.readline() == b"here\\n"

        @pytest.mark.raceprobe(1, pauses=[Pause(actor="*", at="job::work::return 1", ms=1)])
        @pytest.mark.parametrize("start", [
            "os.execv(c[0], c)",
            "os.execve(c[0], c, dict(os.environ))",
            "os.waitpid(os.posix_spawn(c[0], c, os.environ), 0)",
            "os.system(shlex.join(c))",
        ])
        def test_grandchild(start):
            command = [sys.executable, "-c", "import job; job.work()"]
            child = f"import os, shlex; c = {command!r}; {start}"
            subprocess.run([sys.executable, "-c", child], env=dict(os.environ), check=True)
    """
    project.run(source).result.assert_outcomes(passed=5)


def test_templates_fail_no_test_that_lists_its_children(project):
    source = """
        import multiprocessing
        import psutil, pytest

        def strangers():
            lines = [" ".join(one.cmdline()) for one in psutil.Process().children()]
            return [line for line in lines if "resource_tracker" not in line]

        def spawn():
            child = multiprocessing.get_context("spawn").Process(target=int)
            child.start()
            child.join()

        @pytest.mark.raceprobe(2, explain=0)
        def test_warm():
            spawn()

        def test_not_probed():
            assert strangers() == []

        @pytest.mark.raceprobe(3, explain=0)
        def test_probed():
            spawn()
            assert strangers() == []
    """
    probed = project.run(source)
    probed.result.assert_outcomes(passed=3)
    assert (probed["test_probed"]["trials"], probed["test_probed"]["notes"]) == (3, [])


def test_the_manual_lists_all_that_stays_patched(project):
    source = """
        import json, sys, threading, types
        import pytest

        @pytest.mark.raceprobe(3)
        def test_probed():
            threading.Thread(target=int).start()

        def test_later():
            modules = list(sys.modules.values())
            classes = [o for m in modules for o in vars(m).values() if type(o) is type]
            found = {
                value.__qualname__.rpartition(".")[2]
                for owner in (*modules, *classes)
                for value in list(vars(owner).values())
                if type(value) is types.FunctionType and "_raceprobe_around" in vars(value)
            }
            with open("patched.json", "w") as file:
                json.dump(sorted(found), file)
    """
    project.run(source).result.assert_outcomes(passed=2)
    limits = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    section = limits.partition("## What stays patched")[2].partition("\n## ")[0]
    patched = json.loads((project.path / "patched.json").read_text())
    assert patched
    assert set(patched) <= set(re.findall(r"(\w+)`", section))
