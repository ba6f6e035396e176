import importlib.util

import pytest
from plugin_support import by_name, module

LAYERS = module("""
    @pytest.mark.raceprobe
    def test_bare(): ...

    @pytest.mark.raceprobe(3, timing="warn")
    class TestOuter:
        def test_inherits(self): ...

        @pytest.mark.raceprobe(4)
        def test_closest(self): ...

    def test_unmarked(): ...
""")


def trials_and_timing(entry):
    return entry["trials"], entry["settings"]["timing"]


def test_a_marker_beats_the_ini_file_which_probes_no_unmarked_test(project):
    project.pytester.makeini(
        "[pytest]\nrace_trials = 2\nrace_timing = fail\nrace_jitter = off\nrace_focus =\n"
        "race_budget = 1h\nrace_duration = 1h\nrace_seed = 11"
    )
    probed = project.run(LAYERS, "--strict-config", "--strict-markers")
    probed.result.assert_outcomes(passed=4)
    assert probed.report["seed"] == 11
    assert by_name(probed, trials_and_timing) == {
        "test_bare": (2, "fail"),
        "test_inherits": (3, "warn"),
        "test_closest": (4, "warn"),
    }


def test_a_pin_is_never_ignored_beside_another_marker(project):
    probed = project.run(
        module("""
        from pytest_raceprobe import Pause

        PAUSE = Pause(actor="main", at="test_it::work::int()", ms=1)
        PIN = pytest.mark.raceprobe(2, pauses=[PAUSE])

        def work():
            int()

        @PIN
        @pytest.mark.raceprobe(timeout=5, max_rate="5%")
        def test_above():
            work()

        @PIN
        @PIN
        def test_two(): ...
        """)
    )
    settings = probed["test_above"]["settings"]
    assert (settings["jitter"], settings["timeout"], settings["max_rate"]) == ("pinned", 5, None)
    assert (probed["test_above"]["outcome"], probed["test_above"]["trials"]) == ("passed", 2)
    assert "two raceprobe markers of this test have pauses=" in probed["test_two"]["error"]


def test_an_option_beats_a_marker_and_trials_probes_every_test(project):
    probed = project.run(LAYERS, "--race-trials=5", "--race-timing=FAIL", "--race-jitter=off")
    assert list(by_name(probed, trials_and_timing).values()) == [(5, "fail")] * 4


def test_the_other_options_probe_no_unmarked_test(project):
    probed = project.run(LAYERS, "--race-jitter=off", "--race-stop-after=1", "--race-seed=1")
    assert by_name(probed, lambda entry: entry["trials"]) == {
        "test_bare": 300,
        "test_inherits": 3,
        "test_closest": 4,
    }


@pytest.mark.parametrize("table", ["tool.pytest.ini_options", "tool.pytest"])
def test_pyproject_takes_numbers_booleans_and_lists(project, monkeypatch, table):
    if table == "tool.pytest" and pytest.version_tuple < (9,):
        pytest.skip("native TOML came with pytest 9")
    (project.path / "tox.ini").unlink()
    project.pytester.makepyprojecttoml(f"""
        [{table}]
        race_trials = 2
        race_max_rate = 0.5
        race_isolate = false
        race_focus = ["json", "queue"]
        race_html = "out/page.html"
    """)
    project.write(LAYERS, "sub/test_it.py")
    monkeypatch.chdir("sub")
    entry = project.run(None, "-k", "bare").entry
    assert entry["trials"] == 2
    assert [entry["settings"][name] for name in ("max_rate", "isolate", "focus")] == [
        0.5,
        False,
        ["json", "queue"],
    ]
    assert (project.path / "out" / "page.html").exists()


REPEATED = module("""
    @pytest.mark.repeat(6)
    def test_repeated():
        assert call() != 2
""")


def test_repeat_is_plain_repetition_without_pytest_repeat(project):
    probed = project.run(REPEATED, "--strict-markers")
    probed.result.assert_outcomes(failed=1)
    assert (probed.entry["natural"]["trials"], probed.entry["failures"]) == (6, 1)


@pytest.mark.skipif(not importlib.util.find_spec("pytest_repeat"), reason="needs pytest-repeat")
def test_repeat_stays_pytest_repeats_own(project):
    probed = project.run(REPEATED, plugins=["repeat"])
    probed.result.assert_outcomes(passed=6)
    assert probed.report["tests"] == []
