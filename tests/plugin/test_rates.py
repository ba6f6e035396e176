"""A run that is made for its rates: their table, and warm="all"."""

import json
import sys

SPAWNING = """
    import multiprocessing, sys

    def child():
        sys.exit({})

    def test_spawns():
        process = multiprocessing.get_context("spawn").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
"""


def test_the_run_ends_with_every_tests_rate_the_worst_first(project):
    source = """
        import itertools, pytest

        @pytest.mark.parametrize(("every", "calls"), [(n, itertools.count(1)) for n in (99, 10, 2)],
                                 ids=["never", "seldom", "often"])
        def test_it(every, calls):
            assert next(calls) % every
    """
    run = project.run(source, "--race-trials=20", "--race-jitter=off")
    run.result.stdout.fnmatch_lines(
        [
            "Failure rates, the worst first:",
            "  failed  rate  95% interval    test",
            "  10/20   50%   27.2% to 72.8%  test_it.py::test_it[[]often]",
            "  2/20    10%   1.2% to 31.7%   test_it.py::test_it[[]seldom]",
            "  0/20    0%    0% to 16.8%     test_it.py::test_it[[]never]",
            "",
            "seed *",
        ],
        consecutive=True,
    )


def test_warm_natural_trials_are_marked_and_compared_only_with_their_like(project):
    source = SPAWNING.format(0) + "\n    def test_alone(): ..."
    options = ("--race-trials=4", "--race-jitter=off")
    project.run(source, *options)
    project.report_path.rename("cold.json")
    files = ("--race-markdown=out.md", "--race-html=out.html", "--junitxml=out.xml")
    run = project.run(None, *options, *files, "--race-warm-all", "--race-baseline=cold.json", "-v")
    assert (run["test_spawns"]["warm_natural"], run["test_alone"]["warm_natural"]) == (3, 0)
    run.result.stdout.fnmatch_lines_random(
        [
            "  0/4 *::test_spawns  (children started warm)",
            '  0/4 *::test_alone  (run cold, despite warm="all": the test itself starts no spawn*',
            "  natural rates not compared: children were started cold, now warm",
        ]
    )
    for name in ("out.md", "out.html", "out.xml"):
        text = (project.path / name).read_text()
        assert "children started warm" in text
        assert "run cold, despite warm=" in text
    project.report_path.rename("warm.json")
    command = (sys.executable, "-m", "pytest_raceprobe", "compare", "warm.json", "warm.json")
    assert "not compared" not in project.pytester.run(*command).stdout.str()
    assert json.loads((project.path / "warm.json").read_text())["format"] == 1


def test_a_natural_failure_that_comes_only_warm_is_not_the_tests(project):
    source = SPAWNING.format('b"spawn_main" not in open("/proc/self/cmdline", "rb").read()')
    run = project.run(source, "--race-trials=8", "--race-jitter=off", "--race-warm-all")
    run.result.assert_outcomes(passed=1)
    assert (run.entry["trials"], run.entry["warm_natural"]) == (8, 0)
    assert run.entry["why_cold"] == "a failure came only with warm children"


def test_warm_for_all_and_for_none_is_refused(project):
    run = project.run("def test_it(): ...", "--race-warm-all", "--race-no-warm")
    assert "--race-warm-all and --race-no-warm contradict each other" in run.out


def test_a_failure_deep_in_a_streak_of_passes_is_told_as_if_it_were_the_first(project):
    source = """
        import itertools, multiprocessing, random, threading
        import pytest
        from pytest_raceprobe.agent.session import state

        calls, epochs, draws = itertools.count(1), set(), set()

        def work(call):
            if call == 5:  # which the test doesn't mind
                thread = threading.Thread(target=lambda: 1 / 0)
                thread.start()
                thread.join()
            if call == 30:
                raise KeyError(call)

        @pytest.fixture(scope="module")
        def pool():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                yield pool

        @pytest.mark.raceprobe(40, jitter="off")
        def test_it(pool):
            epochs.add(state.probe.epoch)
            draws.add(random.random())
            pool.apply(work, (next(calls),))

        def test_afterwards():
            assert state.probe is None
            assert len(epochs) < 10
            assert len(draws) >= 40
    """
    run = project.run(source)
    run.result.assert_outcomes(failed=1, passed=1)
    assert (run.entry["trials"], run.entry["failures"]) == (40, 1)
    assert run.finding["summary"].startswith("KeyError")
    assert "ZeroDivisionError" not in str(run.finding["notes"])
    assert min(span["start_ms"] for span in run.finding["timeline"]) >= 0


def test_a_hang_deep_in_a_streak_has_the_stacks_of_a_fixtures_processes(project):
    source = """
        import itertools, multiprocessing, threading
        import pytest

        calls = itertools.count(1)

        def work(call):
            if call == 20:
                threading.Event().wait()

        @pytest.fixture(scope="module")
        def pool():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                yield pool

        @pytest.mark.raceprobe(25, jitter="off", timeout=2)
        def test_it(pool):
            pool.apply(work, (next(calls),))
    """
    run = project.run(source)
    assert (run.entry["trials"], run.entry["failures"], run.finding["kind"]) == (25, 1, "hang")
    assert "work" in [one["function"] for stack in run.finding["stacks"] for one in stack["frames"]]


def test_multiprocessings_own_lines_are_recorded_only_after_the_tests(project):
    source = """
        import multiprocessing

        def test_it():
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start()
            child.join()
    """

    def sites(trials):
        options = (f"--race-trials={trials}", "--race-max-pause=5ms", "--race-seed=1")
        return project.run(source, *options).entry["sites"]["seen"]

    assert sites(10) < 20 < sites(60)
