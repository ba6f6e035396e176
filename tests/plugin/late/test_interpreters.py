"""--race-interpreters: the test's own process under other hash seeds."""

import pytest


@pytest.mark.slow
def test_the_seed_of_the_tests_own_process_is_found_and_replayed(project):
    source = "def test_it(): assert [*{*'ab'}][0] == 'a'"
    finding = project.run(
        source, "-x", "--race-interpreters=30", "--race-trials=30", "--race-seed=1"
    ).finding
    [condition] = finding["conditions"]
    assert (condition["kind"], list(condition["value"])) == ("hash_seed", ["main"])
    replay = finding["replay"]
    assert (finding["order"], replay["failures"], replay["trials"]) == ([], 8, 8)
    assert replay["control"]["trials"] - replay["control"]["failures"] >= 8
    (project.path / "before.json").write_text(project.report_path.read_text())

    assert project.run(None, f"--race-replay={finding['replay']['token']}").entry["failures"] == 20
    [recheck] = project.run(None, "--race-trials=1", "--race-baseline=before.json").entry[
        "rechecks"
    ]
    assert recheck["failures"] == 20


SHARED = """
    import os
    import pytest

    @pytest.mark.raceprobe(7, interpreters=3)
    def test_shared():
        assert not [name for name in os.environ if "HASH" in name or "ASSIGNMENT" in name]
        with open("hashes", "a") as file:
            print(hash("a"), file=file)

    @pytest.mark.raceprobe(4, interpreters=2)
    def test_skipped():
        pytest.skip("not today")

    @pytest.mark.raceprobe(4, interpreters=2)
    def test_dies():
        os._exit(0)
"""


@pytest.mark.slow
def test_trials_are_shared_and_a_lost_interpreter_is_no_pass(project):
    run = project.run(SHARED)
    run.result.assert_outcomes(passed=1, skipped=1, failed=1)
    hashes = (project.path / "hashes").read_text().split()
    assert (run["test_shared"]["trials"], len(hashes), len(set(hashes))) == (7, 7, 3)
    assert "ended with status 0 before it had run its trials" in run["test_dies"]["error"]


def test_the_users_seed_is_respected(project, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "3")
    source = "def test_it(): print(hash('a'), file=open('hashes', 'a'))"
    entry = project.run(source, "--race-trials=4", "--race-interpreters=2").entry
    assert len(set((project.path / "hashes").read_text().split())) == 1
    assert any("PYTHONHASHSEED is set" in note for note in entry["notes"])
