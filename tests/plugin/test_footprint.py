import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import pytest_raceprobe

ROOT = Path(__file__).parents[2]


def test_the_public_names():
    names = ["Access", "Call", "Host", "Pause", "RankFailure", "RankResult", "Ranks"]
    names += ["TimedWait", "Use", "Verb", "device", "jitter"]
    assert pytest_raceprobe.__all__ == names
    assert [getattr(pytest_raceprobe, name).__name__ for name in names] == names


def test_an_unused_plugin_changes_nothing_and_loads_next_to_nothing(project):
    project.write("""
        import sys
        import pytest

        @pytest.mark.xfail
        def test_xfails(): assert False

        def test_fails(): assert False

        def test_modules():
            assert not {"torch", "psutil", "cloudpickle", "jinja2", "msgspec"} & set(sys.modules)
            ours = {name.partition(".")[2] for name in sys.modules if "raceprobe" in name}
            assert ours <= {"", "plugin", "config", "config.options"}
    """)
    command = [word for word in project.command("-q", "-rA") if not word.startswith("--race-")]
    used, unused = (project.pytester.run(*command, *off) for off in ([], ["-pno:raceprobe"]))
    used.assert_outcomes(passed=1, failed=1, xfailed=1)
    assert used.outlines[:-1] == unused.outlines[:-1]


def test_a_probed_run_rewrites_the_tests_asserts_but_not_the_plugins(project):
    source = """
        import sys

        def test_it():
            assert "@pytest_ar" in globals()
            assert "@pytest_ar" not in vars(sys.modules["pytest_raceprobe.engine.session"])
    """
    project.run(source, "--race-trials=1").result.assert_outcomes(passed=1)


def test_a_projects_own_ranks_fixture_is_left_alone(project):
    probed = project.run(
        """
        import sys
        import pytest

        @pytest.fixture
        def ranks():
            return [1, 2]

        def test_it(ranks):
            assert ranks == [1, 2] and "torch" not in sys.modules
        """,
        "--race-trials=2",
    )
    probed.result.assert_outcomes(passed=1)
    assert "world_size" not in probed.entry["settings"]


def test_the_wheel_holds_every_file_of_the_package_and_needs_no_torch(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    package = ROOT / "pytest_raceprobe"
    files = {
        os.path.relpath(path, ROOT)
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        info = {Path(name).name: name for name in wheel.namelist() if ".dist-info/" in name}
        assert set(wheel.namelist()) - set(info.values()) == files
        needs = re.findall(r"Requires-Dist: (\w+)[^;\n]*\n", wheel.read(info["METADATA"]).decode())
        assert "[pytest11]" in wheel.read(info["entry_points.txt"]).decode()
    assert sorted(needs) == ["cloudpickle", "jinja2", "msgspec", "psutil", "pytest"]
