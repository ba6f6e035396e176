import argparse
import io
import json
from contextlib import redirect_stdout

import pytest
from report_samples import entry, report

from pytest_raceprobe.cli.reports import add_commands
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report.files import read_report, write_json


@pytest.fixture
def raceprobe(tmp_path, monkeypatch, capfd):
    """Runs a command line in an empty folder; returns its exit status and standard output."""
    monkeypatch.chdir(tmp_path)
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())

    def run(command_line):
        args = parser.parse_args(command_line.split())
        return args.handler(args), capfd.readouterr().out

    return run


def write_shards(*rates, day=1):
    for index, natural in enumerate(rates, 1):
        test = entry(natural, requested=150, planned=300)
        shard = report(test, shard=(index, 2), day=day, seed=day)
        write_json(shard, f"runs/night{day}/shard{index}.json")


def test_merge_writes_the_joined_run_and_fails_only_when_asked(raceprobe):
    write_shards("0/150", "3/150")
    status, out = raceprobe("merge runs/night1/shard1.json runs/night1/shard2.json -o all.json")
    assert (status, read_report("all.json").tests[0].natural.trials) == (0, 300)
    assert out.splitlines() == [
        "FAILED test_a.py::test_a - 3 of 300 trials failed",
        "Merged 2 of 2 shards into all.json: 1 of 1 test failed",
    ]
    assert raceprobe("merge runs -o all.json --check")[0] == 1


def test_merge_can_be_repeated_with_its_output_among_the_shards(raceprobe):
    write_shards("0/150", "0/150")
    assert [raceprobe("merge runs -o runs/all.json --check")[0] for _ in range(2)] == [0, 0]


def test_merge_says_what_is_missing(raceprobe):
    write_shards("0/150")
    status, out = raceprobe("merge runs -o all.json --check")
    assert status == 1
    assert "150 trials missing" in out
    assert "Merged 1 of 2 shards" in out


def test_merge_refuses_a_shard_twice_and_writes_nothing(raceprobe, tmp_path):
    write_shards("0/150", "0/150")
    with pytest.raises(UsageError, match="shard 1/2 is given twice"):
        raceprobe("merge runs runs/night1/shard1.json -o all.json")
    assert not (tmp_path / "all.json").exists()


def test_merge_to_standard_output_prints_only_json(raceprobe):
    write_shards("0/150", "3/150")
    assert json.loads(raceprobe("merge runs -o /dev/stdout")[1])["tests"][0]["failures"] == 3


def test_report_merges_each_nights_shards_into_a_trend(raceprobe, tmp_path):
    write_shards("0/150", "0/150", day=1)
    write_shards("1/150", "2/150", day=2)
    (tmp_path / "runs" / "._night1.json").write_bytes(b"\x00\x05\x16\x07")
    status, out = raceprobe("report runs")
    assert status == 0
    assert "new flake" in out
    assert "natural, oldest first: 0/300 3/300" in out


def test_report_writes_both_files_with_a_baseline(raceprobe, tmp_path):
    write_json(report(entry("30/300")), "old.json")
    write_json(report(entry("0/300")), "new.json")
    command = "report new.json --baseline old.json"
    assert raceprobe(f"{command} --html out/r.html --markdown out/r.md") == (0, "")
    assert "1 better" in (tmp_path / "out" / "r.html").read_text()
    assert "1 better" in (tmp_path / "out" / "r.md").read_text()
    assert "1 better" in raceprobe(command)[1]


def test_an_ascii_terminal_gets_other_characters_spelled_out(raceprobe):
    write_json(report(entry("0/9", nodeid="test_é")), "run.json")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as terminal:
        raceprobe("report run.json")
    assert terminal.buffer.getvalue().startswith(rb"test_\xe9: no failures")


def test_report_names_a_folder_without_reports(raceprobe):
    with pytest.raises(UsageError, match=r"\. holds no \*\.json report"):
        raceprobe("report .")


@pytest.mark.parametrize(
    ("before", "after", "status", "verdict"),
    [
        ("30/300", "0/300", 0, "better"),
        ("2/300", "1/300", 0, "undecided"),
        ("0/300", "30/300", 1, "worse"),
    ],
)
def test_compare_exits_1_only_for_worse(raceprobe, before, after, status, verdict):
    write_json(report(entry(before)), "before.json")
    write_json(report(entry(after)), "after.json")
    found, out = raceprobe("compare before.json after.json")
    assert (found, out.splitlines()[0]) == (status, f"test_a.py::test_a: {verdict}")


def test_a_run_that_died_never_looks_green(raceprobe, tmp_path):
    for index in (1, 2):
        write_json(report(entry("0/9"), shard=(index, 2), unfinished=index == 2), f"{index}.json")
    status, said = raceprobe("merge . -o merged --check")
    assert status == 1
    raceprobe("report merged --html=page --markdown=text")
    written = [(tmp_path / name).read_text() for name in ("page", "text")]
    assert all("pytest died" in text for text in (said, raceprobe("report merged")[1], *written))
