import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from pytest_raceprobe import cli
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.processes.by_id import has_pid
from pytest_raceprobe.report import files
from pytest_raceprobe.report.model import Counts, Entry, Finding, Report

RACY = """
    import threading

    def test_reads_too_early():
        box, go = {}, threading.Event()

        def read():
            go.wait()
            box["seen"] = box.get("value")

        reader = threading.Thread(target=read)
        reader.start()
        go.set()
        box["value"] = 1
        reader.join()
        assert box["seen"] == 1
"""
EXPLAINED = {"cause", "order", "resource", "conditions", "pauses", "shortest_ms", "explanation"}
EXPLAINED |= {"replay", "timeline"}


@pytest.fixture
def explain(project, monkeypatch, capsys):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-praceprobe")

    def explain(*arguments):
        capsys.readouterr()
        return cli.main(["explain", *map(str, arguments)]), "".join(capsys.readouterr())

    return explain


@pytest.mark.slow
def test_it_adds_the_cause_and_changes_nothing_else(project, explain, monkeypatch):
    project.write(RACY, "sub/test_it.py")
    project.write("[pytest]\nrace_html = page.html", "tox.ini")
    monkeypatch.chdir("sub")
    before = project.run(None, "--race-trials=60", "--race-explain=0", "--race-seed=1")
    assert before.finding["replay"] is None
    assert before.finding["cause"].startswith("unconfirmed")
    page = (project.path / "page.html").read_text()

    status, out = explain(project.report_path, "-k", "TOO_EARLY", "-o", "out.json")
    assert (status, project.read_report()) == (0, before.report)
    after = json.loads((project.path / "sub" / "out.json").read_text())
    [finding] = after["tests"][0]["findings"]
    assert finding["replay"]["failures"] > 0, out
    assert 'box["value"] = 1' in [step["text"] for step in finding["order"]]
    assert finding["replay"]["command"] in out
    assert "Explained 1 of 1 finding" in out
    finding.update({name: before.finding[name] for name in EXPLAINED})
    assert after == before.report
    assert (project.path / "page.html").read_text() == page
    assert explain("out.json") == (0, "No finding lacks a confirmed replay.\n")

    fixed = RACY.replace("go.set()", "box.update(value=1), go.set()")
    project.write(f"\n    # the lines move{fixed}", "sub/test_it.py")
    assert explain(project.report_path)[0] == 0
    [finding] = project.read_report()["tests"][0]["findings"]
    assert "didn't bring it back" in finding["explanation"]


def test_what_cannot_be_run_is_told_and_the_report_is_left_alone(project, explain):
    def report(nodeid, **more):
        finding = replace(Finding("1", "error", 1, "it broke", schedule="rp1.cut"), **more)
        entry = Entry(nodeid, "failed", provoked=Counts(5, 1), findings=(finding,))
        files.write_json(Report(1, "2026-01-31T02:00:00Z", tests=(entry,)), project.report_path)
        written = project.report_path.read_bytes()
        result = explain(project.report_path)
        assert project.report_path.read_bytes() == written
        return result

    status, out = report("test_it.py::test_it")
    assert (status, "its file isn't here" in out) == (2, True)
    project.write("def test_it(): ...")
    status, out = report("test_it.py::test_it")
    assert (status, "cut short or damaged" in out) == (2, True)
    status, out = report("touch x", schedule_command="raceprobe run --race-replay=T -- touch x")
    assert "raceprobe run --race-replay=rp1.cut --race-explain=60 -- touch x" in out
    assert not (project.path / "x").exists()
    status, out = report("test_it.py::test_it", schedule=None)
    assert (status, "Explained 0 of 1 finding" in out) == (0, True)
    assert explain("absent.json")[0] == explain(project.report_path, "--race-explain=0")[0] == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_its_pytest_and_its_folder_end_with_it(project, tmp_path, number):
    os.mkfifo(project.path / "running")
    project.write("""
        import os, time

        def test_it():
            with open("running", "w") as file:
                file.write(str(os.getpid()))
            time.sleep(600)
    """)
    finding = Finding("1", "error", 1, "it broke", schedule=Token("test_it.py::test_it").encode())
    entry = Entry("test_it.py::test_it", provoked=Counts(1, 1), findings=(finding,))
    files.write_json(Report(1, "2026-01-31T02:00:00Z", tests=(entry,)), "races.json")
    command = [sys.executable, "-m", "pytest_raceprobe", "explain", "races.json"]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as explaining:
        pid = int((project.path / "running").read_text())
        explaining.send_signal(number)
    deadline = time.monotonic() + 60
    while has_pid(pid) or list(tmp_path.glob("raceprobe-*")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
