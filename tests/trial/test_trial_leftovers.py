"""What a trial leaves running is reported and ended; what a wider fixture runs is left alone."""

import psutil


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_leftovers(project):
    run = project.run("""
        import concurrent.futures, functools, multiprocessing, os, subprocess, threading, time
        import pytest

        pytestmark = pytest.mark.raceprobe(3, jitter="off")

        def note(pid):
            with open("pids", "a") as file:
                print(pid, file=file)

        def test_process():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            note(child.pid)

        def test_orphan():
            note(int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)))

        def test_grandchild(ranks):
            ranks.spawn(lambda rank: note(subprocess.Popen(["sleep", "600"]).pid))

        def test_thread():
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()

        def test_those_were_ended_with_their_trials():
            import psutil
            for pid in map(int, open("pids").read().split()):
                assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"

        @pytest.fixture(scope="module")
        def server():
            with subprocess.Popen(["sleep", "600"]) as process:
                yield process
                process.kill()

        def test_fixture(server, ranks):
            with pytest.raises(Exception):
                ranks.spawn(lambda rank: 1 / 0)
            assert server.poll() is None

        @functools.cache
        def pool():
            return concurrent.futures.ProcessPoolExecutor(1)

        def test_pool_made_on_first_use():
            note(pool().submit(os.getpid).result())
    """)
    run.result.assert_outcomes(passed=7)
    for name in ("test_process", "test_orphan", "test_grandchild"):
        assert "processes left running by a trial, and ended" in " ".join(run[name]["notes"])
    assert "main/sleep" in " ".join(run["test_thread"]["notes"])
    assert run["test_fixture"]["notes"] == []
    assert not any(is_running(int(pid)) for pid in (project.path / "pids").read_text().split())
