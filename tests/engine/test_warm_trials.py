"""The engine's rules for warm starts, in real runs."""

import json
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="warm starts need a subreaper")

# posix.getpid, because a module that calls os.getpid is never shared.
LIBRARY = "import posix, time; IMPORTED_BY = posix.getpid(); time.sleep(0.1)"
CHILDREN = """
    import multiprocessing, os
    import slow_library

    def is_warm():
        return slow_library.IMPORTED_BY != os.getpid()

    def run(target, *args):
        child = multiprocessing.get_context("spawn").Process(target=target, args=args)
        child.start()
        child.join()
        return child.exitcode

    def fail_if_warm():
        assert not is_warm()

    def fail_if(flag):
        assert not flag
"""
TESTS = """
    import pytest
    from children import *

    @pytest.mark.raceprobe(6, explain=0)
    def test_only_warm():
        assert run(fail_if_warm) == 0

    def call():
        with open("calls", "a") as file:
            return file.write(".") and file.tell()

    @pytest.mark.raceprobe(4, explain=0)
    def test_real():
        assert run(fail_if, call() > 2) == 0

    @pytest.mark.raceprobe(3)
    def test_other_flags(monkeypatch, tmp_path):
        monkeypatch.setenv("OMP_NUM_THREADS", str(call()))
        assert run(fail_if_warm) == 0

    @pytest.mark.raceprobe(3, warm=False)
    def test_off():
        assert run(fail_if_warm) == 0

    @pytest.mark.raceprobe(3)
    @pytest.mark.ranks(1, start_method="spawn")
    def test_our_ranks():
        fail_if_warm()
"""


def run_logged(project, source, *args):
    project.write(LIBRARY, "slow_library.py")
    project.write(CHILDREN, "children.py")
    run = project.run(source, "-v", "--race-seed=1", "--race-debug=debug.jsonl", *args)
    runs = {}
    for line in map(json.loads, (project.path / "debug.jsonl").read_text().splitlines()):
        runs.setdefault(line["test"].partition("::")[2], []).append(line)
    return run, runs


@pytest.mark.slow
def test_only_what_also_fails_cold_is_reported(project):
    run, runs = run_logged(project, TESTS)
    run.result.assert_outcomes(passed=4, failed=1)
    assert not any(one["warm"] for test in runs.values() for one in test if one["by"] == "natural")

    assert (run["test_only_warm"]["trials"], run["test_only_warm"]["findings"]) == (6, [])
    assert "showed only when children were started warm" in run.out
    warm = [one["warm"] for one in runs["test_only_warm"] if one["trial"]]
    assert warm[:4] == [0, 1, 1, 1]
    assert not any(warm[4:])

    failed = [(one["by"], one["warm"]) for one in runs["test_real"] if one["finding"]]
    assert (run["test_real"]["failures"], failed[0][1], failed[2:]) == (
        2,
        1,
        [("without shortcuts", 0)],
    )

    assert "a child was started cold: its OMP_NUM_THREADS, read at import" in run.out
    for name in ("test_other_flags", "test_off", "test_our_ranks"):
        assert not any(one["warm"] or one["finding"] for one in runs[name])


def test_forkserver_children_start_warm_and_leave_the_programs_server_alone(project):
    source = """
        import multiprocessing, os, pytest
        from multiprocessing import forkserver
        from children import is_warm

        def note(server):
            with open("notes", "a") as file:
                print(is_warm(), os.getppid() == server.value, file=file)

        @pytest.mark.raceprobe(3, jitter="random")
        def test_it():
            forkserver.ensure_running()
            context = multiprocessing.get_context("forkserver")
            server = context.RawValue("i", forkserver._forkserver._forkserver_pid)
            child = context.Process(target=note, args=(server,))
            child.start()
            child.join()
            assert child.exitcode == 0
    """
    run, runs = run_logged(project, source)
    run.result.assert_outcomes(passed=1)
    warm = [one["warm"] for one in runs["test_it"]]
    assert warm[:2] == [0, 1]
    notes = (project.path / "notes").read_text().splitlines()
    assert notes == ["True False" if one else "False True" for one in warm]


@pytest.mark.torch
@pytest.mark.slow
def test_warm_ranks_of_mp_spawn_draw_their_own_numbers(project):
    source = """
        import random, numpy.random, pytest, torch

        def draw(rank, path):
            drawn = (random.random(), numpy.random.rand(), torch.rand(1).double().item())
            with open(path, "a") as file:
                file.write("".join(f"{number}\\n" for number in drawn))

        @pytest.mark.raceprobe(3, jitter="random")
        def test_it():
            torch.multiprocessing.spawn(draw, ("drawn",), nprocs=2)
    """
    run, runs = run_logged(project, source)
    run.result.assert_outcomes(passed=1)
    assert [one["warm"] for one in runs["test_it"]] == [0, 2, 2]
    assert len(set((project.path / "drawn").read_text().split())) == 18


def test_forked_children_are_spared_what_torch_loads_late(project):
    (project.path / "torch").mkdir()
    for name in ("__init__", "late", "configured", "unwarmed"):
        project.write("import posix; IMPORTED_BY = posix.getpid()", f"torch/{name}.py")
    source = """
        import importlib, multiprocessing, os, pytest, torch

        def note(name):
            is_shared = importlib.import_module(f"torch.{name}").IMPORTED_BY != os.getpid()
            with open(name, "a") as file:
                print(is_shared, file=file)

        def run(name):
            child = multiprocessing.get_context("fork").Process(target=note, args=(name,))
            child.start()
            child.join()

        @pytest.mark.raceprobe(2)
        def test_late():
            run("late")

        @pytest.mark.raceprobe(2)
        def test_configured(monkeypatch):
            monkeypatch.setenv("TORCH_LOGS", "all")
            run("configured")

        @pytest.mark.raceprobe(2, warm=False)
        def test_unwarmed():
            run("unwarmed")
    """
    run, _ = run_logged(project, source)
    run.result.assert_outcomes(passed=3)
    assert (project.path / "late").read_text().split()[:2] == ["False", "True"]
    for name in ("configured", "unwarmed"):
        assert "True" not in (project.path / name).read_text()


@pytest.mark.parametrize(("fails", "repeated"), [(False, 0), (True, 2)])
def test_warm_children_repeat_the_first_hash_seeds_only_if_those_failed(project, fails, repeated):
    source = f"""
        import pytest
        from children import *

        @pytest.mark.raceprobe(2, explain=0)
        def test_it():
            assert [run(fail_if, {fails}), run(fail_if, False)] == [0, 0]
    """
    cold, warm = run_logged(project, source)[1]["test_it"][:2]
    assert (cold["warm"], warm["warm"]) == (0, 2)
    first, later = (set(one["seeds"]["hash_seed"].values()) for one in (cold, warm))
    assert len(first & later) == repeated
