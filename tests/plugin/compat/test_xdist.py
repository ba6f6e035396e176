import json
import os
import re
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
from plugin_support import by_name, counts, logged, module

pytest.importorskip("xdist")

# Fails once in the whole run, whichever worker gets there first.
ONCE = """
    def once(name):
        try:
            os.mkdir(pathlib.Path(__file__).parent / name)
        except FileExistsError:
            return False
        return True

    WORKER = os.environ.get("PYTEST_XDIST_WORKER")
"""


def run(project, source, *args, workers=("-n2",)):
    text = source and module(ONCE + source)
    return project.run(text, *workers, "--race-jitter=off", *args, plugins=["xdist"])


MIXED = """
    @pytest.mark.raceprobe(21)
    def test_meets():
        log(WORKER)
        if os.environ["SPREADS"]:
            wait_for("gw0"), wait_for("gw1")

    @pytest.mark.parametrize("name", ["a (share 2)"])
    def test_plain(name): ...
"""


@pytest.mark.parametrize("mode", ["load", "worksteal", "loadgroup", "loadscope", "each"])
def test_every_mode_counts_exactly_and_shares_run_at_once(project, monkeypatch, mode):
    monkeypatch.setenv("SPREADS", "" if mode == "loadscope" else "yes")
    source = MIXED + "\n    def test_b(): ...\n    def test_c(): ..."
    probed = run(project, source, f"--dist={mode}")
    copies = 2 if mode == "each" else 1
    assert counts(probed.entry) == ("passed", 0, 21 * copies)
    assert sum(len(logged(project, path.name)) for path in project.path.glob("gw?")) == 21 * copies
    probed.result.assert_outcomes(passed=1 + 3 * copies)
    assert re.findall(r"\[ *(\d+)%\]", probed.out)[-1] == "100"


@pytest.mark.slow
def test_verdicts_come_from_the_merged_counts_and_lf_reruns_every_share(project):
    source = """
    pytestmark = pytest.mark.raceprobe(20)

    @pytest.mark.xfail(strict=True)
    def test_xfails_in_one_share():
        assert not once("xfail")

    @pytest.mark.raceprobe(40, max_rate="10%")
    def test_within_max_rate_as_a_whole():
        assert not any(once(f"rate {n}") for n in range(7))

    def test_fails(record_property):
        record_property("odd", {(1, 2): object()})
        assert call() % 10

    @pytest.mark.raceprobe(20, spread=False)
    def test_stays():
        log("stays", WORKER)

    @pytest.mark.raceprobe(trails=1)
    def test_misspelt(): ...

    @pytest.mark.skip
    def test_skipped(): ...
    """
    probed = run(project, source, "--junitxml=junit.xml")
    assert by_name(probed) == {
        "test_xfails_in_one_share": ("xfailed", 1, 20),
        "test_within_max_rate_as_a_whole": ("passed", 7, 40),
        "test_fails": ("failed", 2, 20),
        "test_stays": ("passed", 0, 20),
        "test_misspelt": ("failed", 0, 0),
        "test_skipped": ("skipped", 0, 0),
    }
    probed.result.assert_outcomes(passed=2, failed=1, xfailed=1, errors=1, skipped=1)
    assert len(set(logged(project, "stays"))) == 1
    cases = ElementTree.parse(project.path / "junit.xml").iter("testcase")
    assert sorted(case.get("name") for case in cases) == sorted(by_name(probed))
    again = run(project, None, "--lf", "test_it.py")
    assert by_name(again) == {"test_fails": ("failed", 2, 20), "test_misspelt": ("failed", 0, 0)}


@pytest.mark.parametrize(("mode", "done"), [("load", 10), ("loadfile", 0)])
def test_a_crashed_workers_share_is_missing(project, mode, done):
    source = """
    @pytest.mark.xfail
    @pytest.mark.raceprobe(20)
    def test_crashes():
        if once("crash"):
            os._exit(1)
    """
    probed = run(project, source, f"--dist={mode}")
    assert counts(probed.entry) == ("failed", 0, done)
    assert probed.entry["missing"] == 20 - done
    probed.result.assert_outcomes(failed=1)


def test_x_stops_the_workers(project):
    source = """
    @pytest.mark.parametrize("n", range(8))
    def test_it(n):
        log("ran")
        assert False
    """
    probed = run(project, source, "--race-trials=20", "-x")
    assert len(logged(project, "ran")) <= 2
    assert {entry["stopped_by"] for entry in probed.report["tests"]} == {"failures"}
    assert {entry["missing"] for entry in probed.report["tests"]} == {0}
    assert "INTERNALERROR" not in probed.out


@pytest.mark.slow
def test_exit_in_a_worker_turns_no_failure_green(project):
    source = """
    def test_it():
        assert call() > 1
        pytest.exit("bye", returncode=0)
    """
    probed = run(project, source, "--race-trials=20")
    assert probed.result.ret == pytest.ExitCode.INTERRUPTED
    assert counts(probed.entry) == ("failed", 2, 2)
    probed.result.assert_outcomes(failed=1)


STUCK_IN_THE_FOURTH = """
    def test_it():
        n = call()
        assert n != 2
        if n == 3:
            time.sleep(float(os.environ.get("THIRD_TAKES", 0)))
        if n == 4:
            log(WORKER)
            wait_for(os.environ.get("STUCK_UNTIL", "never"))
"""


def interrupt(project, workers, send):
    project.write(module(ONCE + STUCK_IN_THE_FOURTH))
    options = ("--race-trials=20", "--race-jitter=off", "--race-timeout=2m", "--junitxml=end.xml")
    with subprocess.Popen(
        project.command(*workers, *options, plugins=["xdist"]),
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        deadline = time.monotonic() + 60
        while len(list(project.path.rglob("gw?"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        send(process.pid)
        out = process.communicate(timeout=60)[0]
    [entry] = project.read_report()["tests"]
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    return entry, out


@pytest.mark.parametrize(
    "send",
    [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGTERM)],
    ids=["Ctrl-C", "SIGTERM"],
)
def test_a_signal_keeps_the_workers_counts(project, send):
    entry, out = interrupt(project, ["-n2"], send)
    assert (*counts(entry), entry["stopped_by"]) == ("failed", 2, 6, "interrupt")
    assert "2 of 6 trials failed" in out


SERVER = """
import socket
import execnet.script.socketserver as server

listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
server.execmodel = __import__("execnet").gateway_base.get_execmodel("thread")
server.startserver(listener, loop=False)
"""


@pytest.fixture
def one_remote_one_local(project):
    """Options for two workers. The first has a copy of the tests, and a folder of its own."""
    (project.path / "remote").mkdir()
    command = [sys.executable, "-c", SERVER]
    env = {**os.environ, "THIRD_TAKES": "1.1", "STUCK_UNTIL": str(project.path / "end.xml")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd="remote", env=env) as server:
        remote = f"--tx=socket=127.0.0.1:{int(server.stdout.readline())}"
        copy = ("--rsyncdir=.", "--rsyncignore=remote", project.path / "test_it.py")
        yield ("-d", remote, "--tx=popen", *copy)
        server.kill()


def test_a_remote_worker_sends_its_counts_and_writes_no_report(project, one_remote_one_local):
    source = """
    def test_it():
        log(WORKER)
        assert call() % 5
    """
    options = ("--race-trials=20", "--race-markdown=out.md")
    probed = run(project, source, *options, workers=one_remote_one_local)
    assert counts(probed.entry) == ("failed", 4, 20)
    assert [path.parent for path in project.path.rglob("out.md")] == [project.path]
    [remote] = (project.path / "remote").rglob("gw0")
    assert len(remote.read_text().splitlines()) == 10


@pytest.mark.slow
def test_a_signal_keeps_what_a_remote_worker_last_sent(project, one_remote_one_local):
    entry, _ = interrupt(project, one_remote_one_local, lambda pid: os.kill(pid, signal.SIGTERM))
    assert counts(entry) == ("failed", 2, 6)


@pytest.mark.slow
def test_shards_with_and_without_workers_merge_into_the_whole(project):
    # With one actor, which trials are natural would follow their times.
    project.write(
        """
        import threading

        def test_it():
            thread = threading.Thread()
            thread.start()
            thread.join()
        """
    )
    common = ("--race-trials=23", "--race-seed=30000000007", "--race-max-pause=1ms")
    whole = project.run(None, *common).entry
    for shard, workers in (("1/2", ["-n2"]), ("2/2", [])):
        project.run(None, *common, f"--race-shard={shard}", *workers, plugins=["xdist"])
        project.report_path.rename(f"shard-{shard[0]}.json")
    merge = ("merge", "shard-2.json", "shard-1.json", "-o", "all.json", "--check")
    assert project.pytester.run(sys.executable, "-m", "pytest_raceprobe", *merge).ret == 0
    [merged] = json.loads((project.path / "all.json").read_text())["tests"]
    assert counts(merged) == ("passed", 0, 23)
    assert merged["strip"] == whole["strip"]


def test_the_report_keeps_the_order_of_collection(project):
    project.write(
        """
        import pathlib

        def pytest_runtest_logreport(report):
            if report.nodeid.endswith("test_second") and report.when == "call":
                pathlib.Path("reported").touch()
        """,
        "conftest.py",
    )
    source = """
    def test_first():
        wait_for("reported")

    def test_second(): ...
    """
    probed = run(project, source, "--race-trials=1", "--race-no-spread", "--dist=loadgroup")
    assert list(by_name(probed)) == ["test_first", "test_second"]


@pytest.mark.parametrize("worker", [None, "gw0"])
def test_execnet_is_a_library_unless_it_runs_the_tests(monkeypatch, worker):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    if worker:
        monkeypatch.setenv("PYTEST_XDIST_WORKER", worker)
    asks = "print(source.is_harness('/venv/site-packages/execnet/gateway_base.py'))"
    command = [sys.executable, "-c", f"from pytest_raceprobe.system import source; {asks}"]
    assert subprocess.check_output(command, text=True).strip() == str(bool(worker))
