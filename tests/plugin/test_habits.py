"""What users do without thinking: --lf, --pdb and --help."""

import subprocess

RACE = """
    import threading

    def test_it():
        shelf, ready = [], threading.Event()

        def put():
            ready.set()
            shelf.append(1)

        writer = threading.Thread(target=put)
        writer.start()
        ready.wait()
        seen = list(shelf)
        writer.join()
        assert seen == [1]

    def test_other(): ...
"""


def plain_pytest(project, *options):
    """With no option of ours."""
    words = [word for word in project.command(*options) if not word.startswith("--race-")]
    return project.pytester.run(*words)


def test_last_failed_replays_a_finding_and_a_bare_baseline_proves_its_fix(project):
    project.run(RACE, "-ktest_it", "-x", "--race-trials=50", "--race-seed=1")
    again = plain_pytest(project, "--lf")
    again.assert_outcomes(failed=1)
    again.stdout.fnmatch_lines(["*1 of 1 trial failed*", "*assert seen == [[]1]*"])

    project.write(RACE.replace("ready.set()", "shelf.append(1) or ready.set(); return"))
    project.report_path.rename("before.json")
    again = plain_pytest(project, "--lf")
    again.assert_outcomes(passed=1)
    again.stdout.fnmatch_lines(["*note*--lf: its replay *"])
    assert (project.path / ".pytest_cache/v/raceprobe/findings").read_text() == "{}"

    project.write("[pytest]\nrace_trials = 8", "tox.ini")
    proof = project.run(None, "--race-baseline=before.json")
    assert (proof.entry["trials"], proof.entry["rechecks"][0]["verdict"]) == (8, "fixed")


RANKS = """
    import threading
    import pytest
    from pytest_raceprobe import RankFailure

    STEPS = []

    def check(total, lock):
        STEPS.append("checked")
        assert total == 40

    def work(rank):
        check(40 + rank, threading.Lock())

    def test_expects_it(ranks):
        with pytest.raises(RankFailure):
            ranks.spawn(work)

    def test_fails(ranks):
        ranks.spawn(work)
"""


def test_pdb_stops_in_the_failing_ranks_frame(project):
    project.write("import pytest\npytestmark = pytest.mark.ranks(start_method='fork')", "marks.py")
    project.write(f"{RANKS}\n    from marks import pytestmark")
    typed = "p total, STEPS\np lock\nlonglist\nup\np f'rank is {rank}'\ncontinue\n"
    shown = subprocess.run(
        project.command("--pdb"), input=typed, capture_output=True, text=True, timeout=120
    ).stdout
    assert shown.count("entering PDB") == 1
    session = shown.partition("entering PDB")[2]
    assert "test_it.py(9)check()" in session
    assert "(41, ['checked'])" in session
    assert "<not copied from the rank: <unlocked _thread.lock" in session
    assert "def check(total, lock):" in session
    assert "rank is 1" in session
    assert "1 failed, 1 passed" in session


def test_help_begins_with_four_options(project):
    lines = plain_pytest(project, "--help").outlines
    start = lines.index("raceprobe, start here:")
    first = [line.split()[0] for line in lines[start : lines.index("", start)] if line[2:4] == "--"]
    assert first == [
        "--race-trials=N",
        "--race-on-failure=TIME",
        "--race-from=PATH",
        "--race-replay=TOKEN",
    ]
    assert not any(line.startswith("  --race-") for line in lines[:start])
