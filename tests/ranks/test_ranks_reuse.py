"""reuse=True: ranks that are kept from trial to trial."""

import pytest


def test_kept_ranks_last_until_a_failure_and_follow_the_trials_surroundings(project):
    run = project.run("""
        import os, signal, time
        import pytest
        from pytest_raceprobe.execution import native_frames

        native_frames._PROGRAM = "no-py-spy"
        seen = {}

        def work(rank, fault):
            print("out", fault)
            if rank == 1 and fault:
                {"error": lambda: 1 / 0, "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
                 "hang": lambda: time.sleep(600)}[fault]()
            return os.getpid(), os.getcwd(), os.environ["FOLDER"]

        @pytest.mark.raceprobe(11, jitter="off", timeout=1.5)
        @pytest.mark.ranks(2, reuse=True, start_method=["fork", "spawn", "forkserver"])
        def test_kept(ranks, tmp_path, monkeypatch):
            monkeypatch.chdir(tmp_path)
            monkeypatch.setenv("FOLDER", str(tmp_path))
            pids = seen.setdefault(ranks.start_method, [])
            pids.append(None)
            last = "hang" if ranks.start_method == "fork" else "error"
            faults = {3: "error", 6: "crash", 9: last}
            result = ranks.spawn(work, args=(faults.get(len(pids)),))[0]
            pids[-1], *folders = result.value
            assert folders == [str(tmp_path)] * 2
            assert (result.stdout, result.exitcode) == ("out None\\n", 0)

        def test_rebuilt_only_after_failures():
            for pids in seen.values():
                assert [pids.index(pid) for pid in pids if pid] == [0, 0, 3, 3, 6, 6, 9, 9]
                assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    """)
    run.result.assert_outcomes(failed=3, passed=1)
    assert [(entry["failures"], entry["notes"]) for entry in run.report["tests"]] == [(3, [])] * 3
    kinds = {finding["kind"] for finding in run["test_kept[fork]"]["findings"]}
    assert kinds == {"error", "crash", "hang"}


def test_pauses_reach_kept_ranks_and_barriers_are_refused(project):
    run = project.run("""
        import time
        import pytest
        from pytest_raceprobe import Pause, jitter

        def timed(rank):
            began = time.monotonic()
            jitter("here")
            return time.monotonic() - began

        @pytest.mark.raceprobe(4, pauses=[Pause(actor="rank1", at="here", ms=50)])
        @pytest.mark.ranks(2, reuse=True, start_method=["fork", "forkserver"])
        def test_paused(ranks):
            assert ranks.spawn(timed)[1].value >= 0.05

        @pytest.mark.raceprobe(3, jitter="off", isolate=True)
        @pytest.mark.ranks(2, reuse=True)
        def test_isolated(ranks):
            ranks.spawn(timed)

        @pytest.mark.raceprobe(5)
        @pytest.mark.ranks(2, reuse=True, start_method="fork")
        @pytest.mark.parametrize("kind", ["Barrier", "Value", "Queue"])
        def test_refused(ranks, kind):
            shared = getattr(ranks.context, kind)(*{"Barrier": [2], "Value": ["i"]}.get(kind, []))
            ranks.spawn(lambda rank: shared)
    """)
    run.result.assert_outcomes(passed=3, failed=3)
    assert run["test_isolated"]["notes"] == []
    for kind in ("Barrier", "Value", "Queue"):
        assert "drop reuse" in run[f"test_refused[{kind}]"]["error"]
        assert run[f"test_refused[{kind}]"]["trials"] == 0


@pytest.mark.ranks(2, reuse=True)
def test_a_new_size_or_a_failure_that_the_test_caught_starts_new_ranks(ranks):
    def pid(rank, divisor=1):
        import os

        return os.getpid() // divisor

    first = ranks.spawn(pid)[0].value
    assert ranks.spawn(pid)[0].value == first
    assert ranks.spawn(pid, args=(0,), check=False)[0].exitcode == 1
    second = ranks.spawn(pid)[0].value
    assert len({first, second, ranks.spawn(pid, world_size=3)[0].value}) == 3


@pytest.mark.torch
def test_the_group_is_kept_and_is_rebuilt_after_a_failure(project):
    run = project.run("""
        import itertools
        import pytest, torch, torch.distributed as dist

        trials = itertools.count(1)

        def work(rank, trial):
            assert trial % 10 or rank == 0
            tensor = torch.ones(1)
            dist.all_reduce(tensor)
            return tensor.item()

        @pytest.mark.raceprobe(35, jitter="off")
        @pytest.mark.ranks(2, backend="gloo", reuse=True, start_method="fork")
        def test_kept(ranks):
            assert ranks.spawn(work, args=(next(trials),))[0].value == 2
    """)
    assert run.finding["count"] == 3
    assert run.finding["summary"] == "AssertionError in rank1 at test_it.py:7"
