"""Runs pytest again for one test, in a new interpreter with a given hash seed."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace

import pytest

from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.plugin import AT_START
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.processes.child import Child, last_words
from pytest_raceprobe.processes.workspace import Workspace

_PROGRAM = "import sys; sys.path[:] = {path!r}; import pytest; sys.exit(pytest.main())"
_LOOK_SECONDS = 0.5
# Once it has answered or been told to stop, for it to clean up.
_EXIT_SECONDS = 15.0


def run(
    config: pytest.Config,
    workspace: Workspace,
    assignment: Assignment,
    seed: int,
    on_answer: Callable[[ProbeResult], None] = lambda result: None,
    meanwhile: Callable[[], None] = lambda: None,
) -> str | None:
    """Return what went wrong, if it gave no last answer. `seed` is its hash seed."""
    folder = assignment.folder
    # It imports and runs what it needs, so it must inherit nothing that other tests have left.
    variables, path = config.stash.get(AT_START, (dict(os.environ), sys.path))
    env = {**variables, **assignment.give(), environ.ONLY_TEST: assignment.nodeid}
    env[hash_seed.VARIABLE] = str(seed)
    child = Child.command(
        _command(config, folder, assignment.seed, path),
        log=f"{folder}/output",
        env=env,
        cwd=config.invocation_params.dir,
        process_group=0,  # so that a Ctrl-C comes to it once, from us
    ).kept_in(workspace)
    try:
        while not child.ends_within(_LOOK_SECONDS) and not _pass_on(assignment, on_answer):
            meanwhile()
    except BaseException:
        child.ask_to_stop()
        raise
    finally:
        status = child.stop(_EXIT_SECONDS)
        is_last = _pass_on(assignment, on_answer)
    if is_last:
        return None
    return (
        f"the interpreter with hash seed {seed} ended with status {status} "
        f"before it had run its trials\n\n{last_words(f'{folder}/output')}"
    )


def _pass_on(assignment: Assignment, on_answer: Callable[[ProbeResult], None]) -> bool:
    result, is_last = assignment.latest_answer()
    if result is not None:
        entry = result.entry if is_last else replace(result.entry, stopped_by="interrupt")
        on_answer(replace(result, entry=entry))
    return is_last


def _command(config: pytest.Config, folder: str, seed: int, path: list[str]) -> list[str]:
    """Return this run's command, less what would start workers or replace its files."""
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
    program = _PROGRAM.format(path=list(map(str, path)))
    return [sys.executable, *flags, "-c", program, *words[:end], *ours, *words[end:]]
