"""What was found reaches the report, whichever process dies."""

import json
import resource
import signal

import pytest
from plugin_support import by_name, counts, module

from pytest_raceprobe.plugin.output.partial_report import PartialReport
from pytest_raceprobe.report import files
from pytest_raceprobe.report.model import Entry, Report

HEADER = Report(1, "2026-01-31T02:00:00Z")
DIES = """
    import resource, signal

    def die():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.{name})

    def test_passes(): ...

    def test_flakes():
        assert call() != 3
"""
OPTIONS = ("--race-trials=10", "--race-jitter=off")


def test_a_killed_run_leaves_its_finished_tests_and_the_failures_of_the_last(project):
    source = f"""{DIES.format(name="SIGKILL")}
    def test_dies():
        n = call()
        assert n not in (2, 4)
        if n == 5:
            die()
    """
    probed = project.run(module(source), *OPTIONS)
    assert probed.result.ret == -signal.SIGKILL
    assert by_name(probed) == {
        "test_passes": ("passed", 0, 10),
        "test_flakes": ("failed", 1, 10),
        "test_dies": ("failed", 2, 4),
    }
    assert probed["test_dies"]["stopped_by"] == "interrupt"
    assert probed.report["unfinished"]
    assert files.read_report(project.report_path).environment["cpus"] >= 1


def test_a_crash_in_a_wide_fixtures_teardown_keeps_the_test_before_it(project):
    source = f"""{DIES.format(name="SIGSEGV")}
    @pytest.fixture(scope="module", autouse=True)
    def wide():
        yield
        die()

    def test_last(): ...
    """
    probed = project.run(module(source), *OPTIONS)
    assert probed.result.ret == -signal.SIGSEGV
    assert [entry["trials"] for entry in probed.report["tests"]] == [10, 10, 10]


def test_a_crashed_workers_findings_reach_the_report(project):
    pytest.importorskip("xdist")
    source = """
    def test_it():
        n = call()
        assert n != 2
        if n == 3:
            raise KeyError(n)
        if n == 4:
            os._exit(1)
    """
    probed = project.run(module(source), *OPTIONS, "-n1", plugins=["xdist"])
    assert (*counts(probed.entry), probed.entry["missing"]) == ("failed", 2, 3, 7)
    errors = {finding["summary"].split()[0] for finding in probed.entry["findings"]}
    assert errors == {"AssertionError", "KeyError"}
    assert not probed.report.get("unfinished")


def nodeids(path):
    return [entry.nodeid for entry in files.read_report(path).tests]


def test_the_file_is_a_report_after_each_test_and_earlier_tests_are_not_written_again(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("an earlier, longer file " * 1000)
    partial = PartialReport(path, HEADER)
    assert nodeids(path) == []
    steps = [(0, "a" * 500), (0, "a"), (1, "é" * 900), (1, "b"), (2, "c")]
    held = {}
    for key, name in steps:
        partial.put(key, Entry(name))
        held[key] = name
        assert nodeids(path) == list(held.values())
    path.write_text(path.read_text().replace('"a"', '"z"'))
    partial.put(3, Entry("d"))
    assert nodeids(path) == ["z", "b", "c", "d"]


def test_a_file_that_cannot_grow_stays_a_report(tmp_path):
    path = tmp_path / "report.json"
    partial = PartialReport(path, HEADER)
    partial.put(0, Entry("a"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]))
    try:
        partial.put(1, Entry("b"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert nodeids(path) == ["a"]
    partial.put(2, Entry("c"))
    assert nodeids(path) == ["a", "c"]


def test_a_stream_gets_one_report(project):
    probed = project.run("def test_it(): ...", *OPTIONS, "--race-json=/dev/stderr")
    assert len(json.loads(probed.result.stderr.str())["tests"]) == 1
