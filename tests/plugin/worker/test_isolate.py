"""With isolate, a crash or a deadlock in the body costs one trial."""

import pytest


def test_each_fault_costs_one_trial(project):
    run = project.run("""
        import ctypes, os, pathlib, resource, signal, sys, time
        import pytest
        from pytest_raceprobe.execution import native_frames

        native_frames._PROGRAM = "no-py-spy"
        pytestmark = pytest.mark.raceprobe(4, jitter="off", isolate=True, timeout=1.5)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        leaked = []

        def count(name):
            with open(f"{name}.count", "a") as file:
                file.write(".")
                return file.tell()

        @pytest.fixture(scope="module")
        def wide():
            count("setup")
            yield
            count("teardown")

        @pytest.fixture
        def strikes(request, wide):
            return count(request.node.name) == 2

        def test_segfault(strikes):
            if strikes:
                print("last words", flush=True)
                ctypes.string_at(0)

        def test_deadlock(strikes):
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            for _ in range(1 + strikes):
                libc.pthread_mutex_lock(mutex)

        def test_exit(strikes):
            if strikes:
                os._exit(0)

        def test_killed(strikes):
            if strikes:
                os.kill(os.getpid(), signal.SIGKILL)

        def test_error(strikes):
            assert not strikes

        def test_rank(ranks, strikes):
            ranks.spawn(lambda rank: strikes and rank and ctypes.string_at(0))

        def test_rank_hangs(ranks, strikes):
            ranks.spawn(lambda rank: strikes and rank and time.sleep(600))

        def test_fresh(tmp_path):
            assert not leaked and not list(tmp_path.iterdir())
            leaked.append((tmp_path / "file").touch())

        def test_skip():
            pytest.skip("not here")
    """)
    run.result.assert_outcomes(failed=7, passed=1, skipped=1)
    summaries = {
        "test_segfault": ("crash", "main died of SIGSEGV at test_it.py:28"),
        "test_deadlock": (
            "hang",
            "hang in main at test_it.py:33 on `libc.pthread_mutex_lock(mutex)`",
        ),
        "test_exit": ("crash", "main left early through os._exit(0) at test_it.py:37"),
        "test_killed": ("crash", "main died of SIGKILL at test_it.py:41"),
        "test_error": ("error", "AssertionError in main at test_it.py:44"),
        "test_rank": ("crash", "rank1 died of SIGSEGV at test_it.py:47"),
        "test_rank_hangs": (
            "hang",
            "hang in rank1 at test_it.py:50 on `ranks.spawn(lambda rank: strikes and rank and...`",
        ),
    }
    for name, expected in summaries.items():
        assert run[name]["strip"] == ".F..", name
        assert [(one["kind"], one["summary"]) for one in run[name]["findings"]] == [expected]
    assert "last words" in run["test_segfault"]["findings"][0]["output"]
    assert [(project.path / f"{n}.count").read_text() for n in ("setup", "teardown")] == ["."] * 2
    assert not list(project.path.glob("basetemp/test_fresh*/file"))


@pytest.mark.torch
@pytest.mark.slow
def test_cuda_that_the_fork_has_lost_is_explained(project):
    run = project.run("""
        import pytest, torch

        @pytest.mark.raceprobe(1, isolate=True, explain=0)
        def test_it(monkeypatch):
            monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
            torch.cuda.init()
    """)
    assert "a copy is forked too" in run.finding["notes"][0]
