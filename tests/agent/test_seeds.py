"""Failures that follow a random draw or a hash seed, and tests that must see no difference."""

import importlib.util
import json

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token


def kinds(finding):
    return [condition["kind"] for condition in finding["conditions"]]


def replayed(project, finding, *args, **how):
    token = finding["replay"]["token"]
    test = Token.decode(token).test
    entry = project.run(None, test, f"--race-replay={token}", *args, **how).entry
    return entry["failures"], entry["trials"]


DRAWS = """
    import multiprocessing, pathlib, random, threading

    def test_in_a_thread():
        drawn = []
        thread = threading.Thread(target=lambda: drawn.append(random.randrange(8)))
        thread.start()
        thread.join()
        assert drawn[0]

    def draw():
        assert random.randrange(4)

    def test_in_a_fork():
        child = multiprocessing.get_context("fork").Process(target=draw)
        child.start()
        child.join()
        assert child.exitcode == 0

    def test_first_trial():
        has_run = pathlib.Path("has run").exists()
        pathlib.Path("has run").touch()
        assert random.randrange(8) and has_run

    def test_order():
        random.random()
        total = [0]

        def add():
            seen = total[0]
            total[0] = seen + 1

        threads = [threading.Thread(target=add) for _ in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert total[0] == 2
"""


def test_a_draw_is_the_cause_only_where_it_decides(project):
    run = project.run(DRAWS, "--race-trials=300", "--race-stop-after=1", "--race-seed=1")
    for name in ("test_in_a_thread", "test_in_a_fork", "test_first_trial"):
        [finding] = run[name]["findings"]
        assert (kinds(finding), finding["order"]) == (["random_seed"], []), run.out
    assert "seed the generator in the test" in run.out
    [finding] = run["test_order"]["findings"]
    assert (kinds(finding), bool(finding["order"])) == ([], True)
    assert not Token.decode(finding["replay"]["token"]).schedule.conditions
    assert replayed(project, run["test_in_a_fork"]["findings"][0]) == (20, 20)


UNHARMED = """
    import multiprocessing, os, random, subprocess, sys
    import pytest

    random.seed(7)
    EXPECTED = random.Random(7)
    FIRST, SECOND = EXPECTED.random(), EXPECTED.random()
    drawn = []

    @pytest.mark.raceprobe(20)
    def test_only_the_first_trial_is_left_alone():
        drawn.append(random.random())
        assert drawn[0] == FIRST
        assert len(set(drawn)) == len(drawn)
        assert not {"numpy", "torch"} & set(sys.modules)

    def test_the_next_test_draws_as_after_one_run():
        assert random.random() == SECOND

    def draw_as_seeded_at_import():
        assert random.random() == FIRST
        assert not [name for name in os.environ if "HASH" in name]

    @pytest.mark.raceprobe(3)
    def test_a_childs_own_seed_wins():
        child = multiprocessing.get_context("spawn").Process(target=draw_as_seeded_at_import)
        child.start()
        child.join()
        assert child.exitcode == 0

    @pytest.mark.raceprobe(2)
    @pytest.mark.parametrize("flags", [[], ["-I"], ["-W", "error", "-Su"]])
    def test_a_command_sees_no_hash_seed(flags):
        program = "import os; assert not [name for name in os.environ if 'HASH' in name]"
        subprocess.run([sys.executable, *flags, "-c", program], check=True)

    @pytest.mark.raceprobe(2)
    def test_a_commands_own_hash_seed_wins():
        program = "import os, sys; assert os.environ['PYTHONHASHSEED'] == '0'; "
        program += "assert not sys.flags.hash_randomization"
        env = {**os.environ, "PYTHONHASHSEED": "0"}
        subprocess.run([sys.executable, "-c", program], check=True, env=env)
"""


def test_a_test_that_seeds_itself_sees_no_difference(project):
    project.run(UNHARMED).result.assert_outcomes(passed=7)


@pytest.mark.torch
@pytest.mark.slow
def test_numpy_and_torch_draw_the_same_in_a_replay(project):
    source = """
        import numpy.random, pytest, torch

        def draw():
            with open("drawn", "a") as file:
                print(numpy.random.rand(), torch.rand(1).item(), file=file)

        @pytest.mark.ranks(2, backend=None)
        def test_it(ranks):
            draw()
            ranks.spawn(lambda rank: draw())
    """
    token = Token("test_it.py::test_it", Schedule(conditions={"random_seed": 5})).encode()
    project.run(source, f"--race-replay={token}", "--race-trials=2").result.assert_outcomes(1)
    lines = (project.path / "drawn").read_text().splitlines()
    assert sorted(lines[:3]) == sorted(lines[3:])
    assert len(set(" ".join(lines).split())) == 6


def test_isolated_trials_keep_a_seed_that_was_set_at_import(project):
    pytest.importorskip("numpy")
    source = """
        import numpy.random

        numpy.random.seed(0)

        def test_it():
            assert numpy.random.rand() == numpy.random.RandomState(0).rand()
    """
    project.run(source, "--race-trials=3", "--race-isolate").result.assert_outcomes(passed=1)


@pytest.mark.skipif(not importlib.util.find_spec("pytest_randomly"), reason="needs pytest-randomly")
def test_beside_pytest_randomly(project):
    source = """
        import random

        def test_it():
            with open("drawn", "a") as file:
                print(number := random.randrange(10**9), file=file)
            assert number % 8
    """
    finding = project.run(source, "--race-trials=200", plugins=["randomly"]).finding
    assert kinds(finding) == ["random_seed"]
    assert replayed(project, finding, plugins=["randomly"]) == (20, 20)
    (project.path / "drawn").unlink()
    project.run(None, "--race-trials=5", "--randomly-seed=1", plugins=["randomly"])
    assert len(set((project.path / "drawn").read_text().split())) == 1


SET_ORDER = """
    import multiprocessing, subprocess, sys

    def first(queue):
        queue.put(next(iter({"a", "b", "c", "d"})))

    def test_spawn():
        context = multiprocessing.get_context("spawn")
        queue = context.SimpleQueue()
        children = [context.Process(target=first, args=(queue,)) for _ in range(2)]
        [child.start() for child in children]
        [child.join() for child in children]
        assert queue.get() != queue.get()

    def test_command():
        subprocess.run([sys.executable, "-c", "assert [*{*'abcd'}][0] != 'a'"], check=True)
"""


@pytest.mark.slow
def test_childrens_hash_seeds_are_the_cause_and_the_replay_sets_them(project):
    run = project.run(SET_ORDER, "--race-trials=300", "--race-stop-after=1")
    for test, names in [("spawn", ["main/first", "main/first#2"]), ("command", ["main/python"])]:
        [finding] = run[f"test_{test}"]["findings"]
        assert (kinds(finding), finding["order"]) == (["hash_seed"], []), run.out
        assert list(finding["conditions"][0]["value"]) == names
        assert replayed(project, finding, "--race-trials=4") == (4, 4)
    assert "walk sorted(" in run.out


def test_the_users_hash_seed_is_respected_with_a_note(project, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "3")
    source = """
        import subprocess, sys

        def test_it():
            printed = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"])
            assert int(printed) == hash("a")
    """
    run = project.run(source, "--race-trials=3", "--race-debug=debug.jsonl")
    assert run.entry["outcome"] == "passed"
    assert "PYTHONHASHSEED is set" in run.entry["notes"][0]
    runs = map(json.loads, (project.path / "debug.jsonl").read_text().splitlines())
    seeds = [list(one["seeds"]) for one in runs if one["trial"]]
    assert seeds == [[], ["random_seed"], ["random_seed"]]


@pytest.mark.parametrize(
    "conditions",
    [{"random_seed": "1"}, {"random_seed": 2**32}, {"hash_seed": {"a": -1}}, {"weather": 1}],
)
def test_a_token_with_a_bad_condition_is_refused(conditions):
    with pytest.raises(UsageError, match="damaged"):
        Token.decode(Token("test", Schedule(conditions=conditions)).encode())
