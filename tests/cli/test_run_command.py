import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from pytest_raceprobe.cli import main
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token

RUN = (sys.executable, "-m", "pytest_raceprobe", "run", "--race-json=report.json")


@pytest.fixture
def probe(project, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)

    def run(*words):
        result = project.pytester.run(*RUN, *words, timeout=180)
        [entry] = project.read_report()["tests"]
        return result, entry

    return run


def test_each_trial_gets_a_fresh_folder_and_a_free_port(project, probe):
    source = """
        import os, socket, sys

        folder, port = sys.argv[1].removeprefix("--out="), int(sys.argv[2])
        assert not os.listdir(folder)
        open(f"{folder}/file", "w").close()
        socket.create_server(("127.0.0.1", port)).close()
        print(folder, file=open("folders", "a"))
    """
    project.write(source, "repro.py")
    result, entry = probe("--race-trials=3", "--", "python", "repro.py", "--out={tmp}", "{port}")
    assert (result.ret, entry["outcome"], entry["trials"]) == (0, "passed", 3)
    folders = (project.path / "folders").read_text().split()
    assert len(set(folders)) == 3
    assert not any(map(os.path.exists, folders))


def test_an_error_an_exit_status_and_a_hang_each_fail_a_trial(project, probe, monkeypatch):
    source = """
        import os, threading

        open("count", "ab").write(b".")
        trial = os.path.getsize("count")
        print("caf\\xe9" if trial == 2 else "", flush=True)
        assert trial != 2, "\\u4e8c"
        if trial == 3:
            raise SystemExit(3)
        if trial == 4:
            threading.Event().wait()
    """
    project.write(source, "repro.py")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii:backslashreplace")
    options = ("--race-trials=5", "--race-jitter=off", "--race-timeout=2")
    result, entry = probe(*options, "--", "python", "repro.py")
    assert (result.ret, entry["strip"]) == (1, ".FFF.")
    summaries = "\n".join(finding["summary"] for finding in entry["findings"])
    assert "AssertionError in main at repro.py:6" in summaries
    assert "hang in main at repro.py:10" in summaries
    assert len(entry["findings"]) == 3


def test_a_token_is_replayed_in_a_script(project, probe):
    source = """
        import time

        began = time.monotonic()
        assert time.monotonic() - began < 0.03
    """
    project.write(source, "repro.py")
    at = "repro::<module>::assert time.monotonic() - began < 0.03"
    token = Token("python repro.py", Schedule((Pause(actor="main", at=at, ms=40),))).encode()
    options = (f"--race-replay={token}", "--race-trials=3", "--race-timing=fail")
    result, entry = probe(*options, "--", "python", "repro.py")
    assert (result.ret, entry["provoked"]) == (1, {"trials": 3, "failures": 3})


def test_sigterm_keeps_the_counts(project):
    script = "echo >> count; [ $(wc -l < count) -lt 3 ] || { touch stuck; sleep 600; }"
    command = [*RUN, "--race-timeout=2m", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        deadline = time.monotonic() + 60
        while not os.path.exists("stuck") and time.monotonic() < deadline:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert b"interrupted after 2 of 300 trials" in process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert project.read_report()["tests"][0]["trials"] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a command to probe"),
        (["--", "repro.py"], "write `python repro.py`"),
        (["--race-trials=0", "--", "true"], "--race-trials must be"),
        (["--race-focus=nonesuch", "--", "true"], "'nonesuch', which can't be imported"),
    ],
)
def test_bad_usage_exits_2(words, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


def test_a_pytest_that_a_trial_runs_again_runs_the_test_once(project):
    source = """
        import json, os, subprocess, sys
        import pytest

        @pytest.mark.raceprobe(jitter="off")
        def test_it():
            print(os.environ.get("LOCAL_RANK"), file=open("ranks", "a"))
            if "LOCAL_RANK" not in os.environ:
                env = {**os.environ, "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
                subprocess.run(sys.orig_argv, env=env, check=True)
                assert json.load(open("report.json"))["unfinished"]
    """
    assert project.run(source, "--race-trials=2").entry["outcome"] == "passed"
    assert (project.path / "ranks").read_text().split() == ["None", "1"] * 2


def refusal(project, monkeypatch, *options):
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "0")
        patch.setenv("WORLD_SIZE", "2")
        probed = project.run(None, *options)
    assert probed.result.ret == pytest.ExitCode.USAGE_ERROR
    [command] = [line for line in probed.result.errlines if line.startswith("  raceprobe run ")]
    return shlex.split(command)


def test_a_pytest_that_is_a_rank_refuses_to_probe(project, monkeypatch):
    project.write("import pytest\n@pytest.mark.raceprobe(7)\ndef test_it(): open('ran', 'w')")
    words = refusal(project, monkeypatch, "--race-jitter", "off", "-k", "it")
    ours, theirs = words[: words.index("--")], words[words.index("--") + 1 :]
    assert ours[-3:] == ["--race-jitter", "off", "--race-trials=7"]
    assert theirs[:2] == ["torchrun", "--nproc-per-node=2"]
    assert theirs[-2:] == ["-k", "it"]
    assert not (project.path / "ran").exists()


@pytest.mark.torch
@pytest.mark.slow
def test_the_command_that_the_refusal_prints_probes_torchrun(project, probe, monkeypatch):
    project.write("""
        import os

        def test_it():
            assert os.environ["RANK"] == "0", "the second rank"
    """)
    result, entry = probe(*refusal(project, monkeypatch, "--race-trials=1", "--race-explain=0")[2:])
    assert (result.ret, entry["failures"]) == (1, 1)
    assert entry["findings"][0]["summary"] == "AssertionError in rank1 at test_it.py:4"


def test_github_obeys_nothing_that_the_command_prints(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    project.write("print('::warning::mine\\nsee ##[error]mine'); raise SystemExit(1)", "noisy.py")
    command = [*RUN, "--race-trials=1", "--race-explain=0", "--", sys.executable, "noisy.py"]
    out = subprocess.run(command, capture_output=True, text=True).stdout
    assert "mine" in out
    assert "##[" not in out
    assert [line[:7] for line in map(str.strip, out.split("\n")) if line[:2] == "::"] == ["::error"]
