import importlib.util
import json
from importlib import resources
from xml.etree import ElementTree

import jsonschema
from plugin_support import logged, module

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token

SCHEMA = json.loads(resources.files("pytest_raceprobe.report").joinpath("schema.json").read_text())


def test_every_file_of_a_real_run_holds_hostile_text_and_no_variable(project, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2-secret")
    source = module(r"""
        HOSTILE = "<script>x</script>]]> \x00\x1b[31m \udc80 | ``` \u202e é"

        @pytest.mark.parametrize("name", ["<b>|é"])
        def test_hostile(name, record_property):
            record_property("mine", 5)
            os.write(1, b"\xff\x07")
            if call() == 1:
                raise ValueError(HOSTILE)

        def test_skips():
            pytest.skip(HOSTILE)

        @pytest.mark.raceprobe(timeout=0.5)
        def test_hangs():
            if call() == 1:
                threading.Event().wait()
    """)
    (project.path / "summary.md").write_text("earlier step")
    options = ("--race-html=new/page.html", "--race-markdown=summary.md", "--junitxml=junit.xml")
    probed = project.run(source, "--race-trials=3", "--race-jitter=off", *options)
    probed.result.assert_outcomes(failed=2, skipped=1)
    jsonschema.validate(probed.report, SCHEMA)
    assert probed.report["environment"]["cpus"] >= 1
    page, summary = ((project.path / name).read_text() for name in ("new/page.html", "summary.md"))
    assert "test_hostile" in page
    assert "<script>x" not in page
    assert summary.startswith("earlier step\n\n")
    assert "test_hostile" in summary
    assert "hunter2" not in page + summary + project.report_path.read_text()
    cases = list(ElementTree.parse(project.path / "junit.xml").iter("testcase"))
    assert len(cases) == 3
    properties = {one.get("name"): one.get("value") for one in cases[0].iter("property")}
    assert {"mine": "5", "raceprobe_trials": "3", "raceprobe_failures": "1"}.items() <= (
        properties.items()
    )
    assert cases[0].find("failure").get("message").startswith("1 of 3 trials failed: ValueError")
    assert "\n" not in cases[0].find("failure").get("message")


def test_a_baselines_replays_run_first_and_say_whether_they_still_fail(project):
    source = module("""
        @pytest.mark.raceprobe(10, jitter="off")
        def test_it():
            from pytest_raceprobe.agent.session import state

            jitter("window")
            was_paused = state.probe.shared.spent() > 0
            log("runs", was_paused)
            assert not was_paused or os.path.exists("fixed")
    """)
    baseline = project.run(source).report
    token = Token(
        "test_it.py::test_it", Schedule((Pause(actor="main", at="window", ms=6),))
    ).encode()
    finding = {"id": "1", "kind": "error", "count": 1, "summary": "it broke"}
    baseline["tests"][0]["findings"] = [finding | {"replay": {"token": token}}]
    (project.path / "before.json").write_text(json.dumps(baseline))
    (project.path / "runs").unlink()
    probed = project.run(None, "--race-baseline=before.json")
    # Two have no pause: they show that the test can pass in a copy, and when it's traced.
    assert logged(project, "runs")[:22] == ["True", "False", "False", *["True"] * 19]
    assert probed.entry["trials"] == 10
    assert probed.result.ret == 1
    probed.result.stdout.fnmatch_lines(
        ["*baseline  still fails (20/20): it broke", "Against the baseline:", "*: still fails"]
    )
    jsonschema.validate(probed.report, SCHEMA)
    (project.path / "fixed").touch()
    workers = ["-n2"] if importlib.util.find_spec("xdist") else []
    probed = project.run(None, "--race-baseline=before.json", *workers, plugins=["xdist"])
    assert "fixed: it broke" in probed.out
    assert probed.result.ret == 0
