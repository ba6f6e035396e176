import pytest
from plugin_support import by_name, module

BAD_MARKERS = {
    "raceprobe(trails=5)": "has no argument 'trails'. Did you mean 'trials'?",
    "raceprobe(0)": "raceprobe(trials=...) must be a whole number, 1 or more, not 0",
    "raceprobe(5, 'off')": "as its only positional argument",
    "raceprobe(duration='soon')": 'must be a time above zero, such as 30, "90s"',
    "raceprobe(jitter='on')": "must be 'auto', 'random' or 'off', not 'on'",
    "raceprobe(max_rate=5)": 'such as 0.02 or "2%", not 5',
    "raceprobe(focus='threadng')": "'threadng', which can't be imported",
    "raceprobe(focus='sys')": "no Python source",
    "raceprobe(pauses=['here'])": "Pause(actor=..., at=..., ms=...)",
    "repeat(0)": "repeat(n) must be a whole number",
    "ranks(start_method='frok')": "must be 'forkserver', 'fork' or 'spawn', not 'frok'",
    "ranks(wolrd_size=2)": "Did you mean 'world_size'?",
}


def test_a_bad_marker_fails_its_own_test_before_any_trial(project):
    tests = [
        f"@pytest.mark.{marker}\ndef test_{number}(): log('ran')\n"
        for number, marker in enumerate(BAD_MARKERS)
    ]
    tests.append("@pytest.mark.raceprobe('1_0', duration='2 min', max_rate='1%', focus='json, os')")
    tests.append("def test_good(): ...")
    tests.append("@pytest.mark.skipif(True, reason='absent')")
    tests.append("@pytest.mark.raceprobe(focus='absent.module')\ndef test_skipped(): ...")
    probed = project.run(module("\n".join(tests)))
    outcomes = probed.result.parseoutcomes()
    assert outcomes.pop("errors") + outcomes.pop("failed", 0) == len(BAD_MARKERS)
    assert (outcomes["passed"], outcomes["skipped"]) == (1, 1)
    assert not (project.path / "ran").exists()
    assert [message for message in BAD_MARKERS.values() if message not in probed.out] == []
    assert "pytest_raceprobe/" not in probed.out
    assert probed["test_good"]["trials"] == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--race-trials=0"], "--race-trials must be a whole number, 1 or more, not '0'"),
        (["--race-json=test_it.py/r.json"], "--race-json: can't write"),
        (["--race-baseline=test_it.py"], "test_it.py is not whole, valid JSON"),
    ],
)
def test_a_bad_option_ends_the_run_before_any_test(project, options, message):
    probed = project.run(module("@pytest.mark.raceprobe\ndef test_it(): log('ran')"), *options)
    assert probed.result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in probed.out
    assert "Traceback" not in probed.out
    assert not (project.path / "ran").exists()


def test_a_missing_torch_and_an_unpicklable_argument_are_named_once(project):
    project.write("import sys\nsys.modules['torch'] = None", "conftest.py")
    source = module("""
        @pytest.mark.ranks(backend="GLOO")
        def test_backend(): ...

        @pytest.mark.ranks(start_method="spawn")
        def test_argument(ranks):
            ranks.spawn(print, args=(threading.Lock(),))
    """)
    probed = project.run(source, "--race-trials=50")
    assert list(by_name(probed).values()) == [("failed", 0, 0)] * 2
    assert "torch" in probed["test_backend"]["error"]
    assert "install" in probed["test_backend"]["error"]
    assert "lock" in probed["test_argument"]["error"]
    assert "Traceback" not in probed.out


def test_a_report_that_fails_late_fails_the_run_and_spares_the_others(project):
    source = "import os\ndef test_it(): os.remove('report.json'), os.mkdir('report.json')"
    project.write(source)
    result = project.pytester.run(*project.command("--race-trials=1", "--race-markdown=out.md"))
    assert result.ret == 1
    assert "report.json is a directory" in result.stderr.str()
    assert "test_it" in (project.path / "out.md").read_text()
