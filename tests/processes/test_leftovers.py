"""What a trial leaves running is reported and ended; what a wider fixture runs is left alone."""

import os

import psutil
import pytest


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


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_the_files_of_llvms_openmp_do_not_pile_up(project):
    run = project.run("""
        import os, pathlib
        import pytest

        def register(rank):
            path = f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
            pathlib.Path(path).touch()
            with open("made", "a") as file:
                file.write(f"{path}\\n")

        @pytest.mark.raceprobe(2, jitter="off")
        def test_probed(ranks): ranks.spawn(register)

        def test_plain(ranks): ranks.spawn(register)
    """)
    run.result.assert_outcomes(passed=2)
    made = (project.path / "made").read_text().split()
    assert (len(made), list(filter(os.path.exists, made))) == (6, [])
