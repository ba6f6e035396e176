"""Starts pytest again for one job, in a new interpreter."""

import os
import subprocess
import sys
from collections.abc import Mapping

import pytest

from pytest_raceprobe.plugin import AT_START
from pytest_raceprobe.processes.child import Child
from pytest_raceprobe.processes.workspace import Workspace

_PROGRAM = "import sys; sys.path[:] = {path!r}; import pytest; sys.exit(pytest.main())"


def start(
    config: pytest.Config, workspace: Workspace, job: Mapping[str, str], log: str, seed: int
) -> Child:
    """`job` has the variables that tell it what to do, and `seed` is the run's."""
    # It imports and runs what it needs, so it must inherit nothing that other tests have left.
    variables, path = config.stash.get(AT_START, (dict(os.environ), sys.path))
    return Child.command(
        _command(config, seed, path),
        log=log,
        env={**variables, **job},
        cwd=config.invocation_params.dir,
        process_group=0,  # so that a Ctrl-C comes to it once, from us
    ).kept_in(workspace)


def _command(config: pytest.Config, seed: int, path: list[str]) -> list[str]:
    """Return this run's command, less what would start workers or measure coverage."""
    words = list(map(str, config.invocation_params.args))
    ours = [f"--race-seed={seed}"]
    # xdist clears the option in a worker.
    if config.getoption("dist", "no") != "no" or hasattr(config, "workerinput"):
        ours.append("-n0")
    if config.getoption("cov_source", None):
        ours.append("--no-cov")
    end = words.index("--") if "--" in words else len(words)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    program = _PROGRAM.format(path=list(map(str, path)))
    return [sys.executable, *flags, "-c", program, *words[:end], *ours, *words[end:]]
