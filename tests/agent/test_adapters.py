"""A package outside ours can teach the agent a library, and can't break a test by it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_raceprobe.agent

MANUAL = (Path(__file__).parents[2] / "docs/reference/adapters.md").read_text()
EXAMPLE = dict(re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", MANUAL, re.S))


def test_only_adapters_know_the_libraries():
    agent = Path(pytest_raceprobe.agent.__file__).parent
    others = [path for path in agent.rglob("*.py") if "adapters" not in path.parts]
    assert len(others) > 30
    assert [path for path in others if re.search("torch|asyncio|trio", path.read_text())] == []


def test_the_manuals_adapter_finds_a_lost_update_between_two_processes(project, monkeypatch):
    pytest.importorskip("hatchling")
    for name in ("pyproject.toml", "raceprobe_sqlite.py"):
        project.write(EXAMPLE[name], f"adapter/{name}")
    assert (EXAMPLE["pyproject.toml"] + EXAMPLE["raceprobe_sqlite.py"]).count("\n") < 40
    site = project.path / "site-packages"
    options = ["--quiet", "--no-index", "--no-build-isolation", f"--target={site}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "./adapter"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    project.write(EXAMPLE["test_deposits.py"], "test_deposits.py")
    probed = project.run(None, "--race-trials=40", "--race-stop-after=1", "--race-seed=1")
    order = probed.finding["order"]
    statements = {re.search("SELECT|UPDATE", one["text"])[0] for one in order}
    assert statements == {"SELECT", "UPDATE"}, probed.out
    assert len({one["actor"] for one in order}) == 2
    assert probed.finding["resource"] == "table account"


@pytest.fixture
def offer(project, monkeypatch):
    def offer(source):
        project.write(source, "site/an_adapter.py")
        project.write("Name: an-adapter\nVersion: 1", "site/an_adapter-1.dist-info/METADATA")
        points = "[raceprobe.adapters]\nlibrary = an_adapter:install"
        project.write(points, "site/an_adapter-1.dist-info/entry_points.txt")
        project.write("def add(one, other):\n    return one + other", "site/library.py")
        monkeypatch.setenv("PYTHONPATH", str(project.path / "site"), prepend=os.pathsep)

    return offer


USES_LIBRARY = """
    import threading
    import pytest
    import library

    def test_it():
        thread = threading.Thread(target=library.add, args=(1, 1))
        thread.start()
        thread.join()
        assert library.add(1, 2) == 3
        with pytest.raises(TypeError):
            library.add(1, "")
"""


@pytest.mark.parametrize(
    "body",
    [
        "1 / 0",
        "host.primitive('library', 'add', lambda call: 1 / 0)",
        "host.wrap('library', 'add', lambda add, *args: 1 / 0)",
        "host.wrap('library', 'add', lambda add, *args: add(*args) / 0)",
    ],
)
def test_an_adapter_that_raises_is_named_and_fails_no_test(project, offer, body):
    offer(f"def install(host):\n    {body}")
    probed = project.run(USES_LIBRARY, "--race-trials=6")
    probed.result.assert_outcomes(passed=1)
    [note] = probed.entry["notes"]
    assert "library" in note
    assert "ZeroDivisionError" in note


@pytest.mark.parametrize("method", ["primitive", "wrap"])
def test_a_target_that_the_library_lacks_is_reported(project, offer, method):
    offer(f"def install(host):\n    host.{method}('library', 'Client.send', print)")
    probed = project.run(USES_LIBRARY, "--race-trials=6")
    probed.result.assert_outcomes(passed=1)
    assert "library.Client.send" in probed.out


def test_no_built_in_target_is_missing_on_this_python(project):
    source = """
        import asyncio, concurrent.futures.process, contextlib, multiprocessing.pool, queue
        import selectors, shutil, socket, subprocess, threading
        for name in ("trio", "torch.distributed", "numpy"):
            with contextlib.suppress(ImportError):
                __import__(name)

        def test_it():
            asyncio.run(asyncio.to_thread(int))
    """
    assert project.run(source, "--race-trials=6").entry["notes"] == []
