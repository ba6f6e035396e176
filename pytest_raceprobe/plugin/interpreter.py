"""Runs pytest again for one test, in a new interpreter with a given hash seed."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace

import pytest

from pytest_raceprobe.agent import environ
from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.execution import processes
from pytest_raceprobe.execution.own_psutil import psutil
from pytest_raceprobe.execution.workspace import Workspace
from pytest_raceprobe.plugin.assignment import Assignment
from pytest_raceprobe.plugin.result import ProbeResult

_PROGRAM = "import sys; sys.path[:] = {path!r}; import pytest; sys.exit(pytest.main())"
_LOOK_SECONDS = 0.5
# Once it has answered or been told to stop, for it to clean up.
_EXIT_SECONDS = 15.0
_OUTPUT_LINES = 15


def run(
    config: pytest.Config,
    workspace: Workspace,
    assignment: Assignment,
    seeds: tuple[int, int],
    on_answer: Callable[[ProbeResult], None],
) -> str | None:
    """Returns what went wrong, if it gave no last answer. `seeds` are the run's and the hash's."""
    folder = assignment.folder
    env = {**os.environ, **assignment.give(), environ.ONLY_TEST: assignment.nodeid}
    env[hash_seed.VARIABLE] = str(seeds[1])
    # A file, since a child that the test leaves behind would hold a pipe open.
    with open(f"{folder}/output", "w+", errors="replace") as output:
        process = subprocess.Popen(
            _command(config, folder, seeds[0]),
            env=env,
            cwd=config.invocation_params.dir,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,  # so that a Ctrl-C comes to it once, from us
        )
        workspace.keep_rank(process.pid)
        is_last = False
        try:
            while process.returncode is None and not is_last:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_LOOK_SECONDS)
                is_last = _pass_on(assignment, on_answer)
        except BaseException:
            process.terminate()
            raise
        finally:
            _end(process)
            workspace.release_rank(process.pid)
            is_last = _pass_on(assignment, on_answer)
        if is_last:
            return None
        output.seek(0)
        said = "\n".join(output.read().strip().splitlines()[-_OUTPUT_LINES:])
    return (
        f"the interpreter with hash seed {seeds[1]} ended with status {process.returncode} "
        f"before it had run its trials\n\n{said}"
    )


def _pass_on(assignment: Assignment, on_answer: Callable[[ProbeResult], None]) -> bool:
    result, is_last = assignment.latest_answer()
    if result is not None:
        entry = result.entry if is_last else replace(result.entry, stopped_by="interrupt")
        on_answer(replace(result, entry=entry))
    return is_last


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
    finally:
        if process.poll() is None:
            processes.kill([psutil.Process(process.pid)])
            process.wait()


def _command(config: pytest.Config, folder: str, seed: int) -> list[str]:
    """This run's own, but for what would start workers or replace its files."""
    words = list(map(str, config.invocation_params.args))
    ours = [f"--race-seed={seed}", f"--basetemp={folder}/tmp"]
    for option, word in (
        ("numprocesses", "-n0"),
        ("xmlpath", f"--junitxml={folder}/junit.xml"),
        ("cov_source", "--no-cov"),
    ):
        ours += [word] if config.getoption(option, None) else []
    if hasattr(config, "workerinput"):  # xdist clears the option in a worker
        ours.append("-n0")
    end = words.index("--") if "--" in words else len(words)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    program = _PROGRAM.format(path=list(map(str, sys.path)))
    return [sys.executable, *flags, "-c", program, *words[:end], *ours, *words[end:]]
