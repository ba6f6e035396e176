"""Reports that earlier releases wrote in real runs."""

import json
import shlex
from pathlib import Path

import pytest

from pytest_raceprobe.cli import main
from pytest_raceprobe.report import codec, files
from pytest_raceprobe.report.formats import FORMATS

RELEASED = Path(__file__).parents[1] / "released" / "7e01217" / "report.json"
OLD = json.loads(RELEASED.read_bytes())
CDE53DC = RELEASED.parents[1] / "cde53dc"
REPLAYS = {
    test["nodeid"].partition("::")[2]: test["findings"][0]["replay"]
    for test in json.loads((CDE53DC / "report.json").read_bytes())["tests"]
}


def as_far_as(new, old):
    """`new` without the keys that `old` lacks."""
    if isinstance(old, dict):
        return {key: as_far_as(new[key], item) for key, item in old.items()}
    if isinstance(old, list):
        return [as_far_as(*pair) for pair in zip(new, old, strict=True)]
    return pytest.approx(new) if isinstance(old, float) else new


@pytest.mark.parametrize("release", ["7e01217", "a214170", "cde53dc"])
def test_it_opens_whole(release):
    path = RELEASED.parents[1] / release / "report.json"
    old = json.loads(path.read_bytes())
    assert as_far_as(codec.report_to_json(files.read_report(path)), old) == old


@pytest.mark.parametrize("name", [*FORMATS, None])
def test_it_renders_with_every_replay(name, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["report", str(RELEASED), *([f"--{name}={out}"] if name else [])]) == 0
    text = out.read_text() if name else capsys.readouterr().out
    for test in OLD["tests"]:
        [finding] = test["findings"]
        assert finding["summary"] in text
        assert finding["replay"]["command"] in text
    assert name == "json" or "main/store paused 68 ms before test_released.py:12" in text


def test_it_merges_and_compares(tmp_path, capsys):
    shards, merged = tmp_path / "shards", tmp_path / "merged.json"
    shards.mkdir()
    for index in (1, 2):
        shard = OLD | {"shard": {"index": index, "count": 2}}
        (shards / f"{index}.json").write_text(json.dumps(shard))
    assert main(["merge", str(shards), "-o", str(merged), "--check"]) == 1
    for new, old in zip(json.loads(merged.read_bytes())["tests"], OLD["tests"], strict=True):
        assert (new["trials"], new["failures"]) == (2 * old["trials"], 2 * old["failures"])
        assert new["findings"][0]["replay"] == old["findings"][0]["replay"]
    assert main(["compare", str(RELEASED), str(merged)]) == 0
    assert capsys.readouterr().out.endswith("3 earlier findings: 3 still fails\n")


@pytest.fixture
def unmarked():
    """The release's tests without their markers, so that a token or a pin must bring all."""
    lines = (CDE53DC / "racy_programs.py").read_text().splitlines(keepends=True)
    return "".join(one for one in lines if not one.startswith(("@probed", "@pytest.mark.racep")))


@pytest.mark.parametrize("name", REPLAYS)
def test_a_replay_command_of_cde53dc_still_fails_its_test(project, unmarked, name):
    project.write(unmarked, "test_released.py")
    arguments = shlex.split(REPLAYS[name]["command"])[1:]
    replayed = project.run(None, *arguments, "--race-stop-after=1")
    assert (replayed.result.ret, replayed[name]["failures"]) == (1, 1), replayed.out
    kind = {"test_hang": "hang", "test_timing": "timing"}.get(name, "error")
    assert [finding["kind"] for finding in replayed[name]["findings"]] == [kind]


def test_the_pins_of_cde53dc_still_fail_their_tests(project, unmarked):
    source = unmarked.replace("import jitter", "import Pause, jitter")
    pins = {name: replay["pinned"] for name, replay in REPLAYS.items() if replay["pinned"]}
    for name, pin in pins.items():
        mark = f"@pytest.mark.raceprobe(stop_after=1, explain=0, {pin})"
        source = source.replace(f"def {name}(", f"{mark}\ndef {name}(")
    project.write(source, "test_released.py")
    pinned = project.run(None, "test_released.py", "-k", " or ".join(pins))
    assert [entry["failures"] for entry in pinned.report["tests"]] == [1] * 5, pinned.out
