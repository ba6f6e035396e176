"""A full disk, endless output and a container's pid 1 lose no run."""

import subprocess

import pytest

UNSHARE = ("unshare", "--map-root-user", "--mount", "--pid", "--fork", "--mount-proc")


@pytest.fixture
def in_container(project):
    """Runs pytest as pid 1, with a temporary folder of 8 MiB."""
    folder = project.path / "small"
    folder.mkdir()
    script = 'mount -t tmpfs -o size=8m small "$0" && TMPDIR="$0" exec "$@"'
    prefix = [*UNSHARE, "sh", "-c", script, str(folder)]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs leave to make namespaces")
    return lambda *args: project.pytester.run(*prefix, *project.command(*args), timeout=120)


FILL = """
    import contextlib, os, subprocess, sys, tempfile
    import pytest
    from pytest_raceprobe.agent.session import state
    from pytest_raceprobe.model.records import Unprobed

    def fill():
        with contextlib.suppress(OSError), open(tempfile.gettempdir() + "/big", "ab", 0) as file:
            while True:
                file.write(bytes(4096))
"""


def test_a_folder_that_fills_during_a_run_gives_a_message(project, in_container):
    source = """
    pytestmark = pytest.mark.raceprobe(3, jitter="off")

    def test_as_pid_1():
        assert os.getpid() == 1

    def test_a_child_outlives_its_log():
        if not (pid := os.fork()):
            fill()
            for _ in range(100):
                state.probe.log.write(Unprobed("ballast" * 600))
            os.unlink(tempfile.gettempdir() + "/big")
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0

    def test_stays_full():
        fill()
        subprocess.run([sys.executable, "-c", ""], check=True)
    """
    project.write(FILL + source)
    in_container().assert_outcomes(passed=2, failed=1)
    as_pid_1, outlives, stays_full = project.read_report()["tests"]
    assert as_pid_1["notes"] == []
    assert "the temporary folder was full" in outlives["notes"][0]
    assert "is full" in stays_full["error"]
    assert "TMPDIR" in stays_full["error"]


def test_a_folder_that_is_full_from_the_start_gives_a_message(project, in_container):
    project.write(FILL + "\n    fill()\n    def test_it(): pass")
    assert in_container("--race-trials=2").ret == 1
    assert "is full" in project.read_report()["tests"][0]["error"]


def test_a_childs_endless_output_is_cut(project):
    run = project.run("""
        import os, subprocess, time
        import pytest

        @pytest.fixture(autouse=True)
        def keep_output(request):
            yield
            [(_, _, text)] = request.node._report_sections
            open("captured", "w").write(text.replace(chr(0), ""))

        @pytest.mark.raceprobe(1, jitter="off", timeout=60)
        def test_it():
            subprocess.run("echo first; head -c 40000000 /dev/zero; echo last", shell=True)
            while os.fstat(1).st_blocks * 512 > 20_000_000:
                time.sleep(0.01)
    """)
    run.result.assert_outcomes(passed=1)
    kept = (project.path / "captured").read_text()
    assert kept == "first\n\n[... 38,951,435 bytes cut ...]\nlast\n"
