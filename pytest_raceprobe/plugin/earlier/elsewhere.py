"""Probes a test in a process that has run no tests but the chosen ones.

That process is a fork of the session, taken before its first test, or else a new interpreter. It
may be started only once the session's fixtures are down, since it sets up its own.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pytest

from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.experiment.budget import OutOfTime
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.compat import xdist
from pytest_raceprobe.plugin.kept import registry
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.ranks.resources import tell
from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.select.collection import Absent
from pytest_raceprobe.plugin.worker import (
    assignment,
    file_guard,
    file_journal,
    mailbox,
    new_interpreter,
    origin,
)
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.plugin.worker.supervising import Process, supervise
from pytest_raceprobe.plugin.worker.watch import Left
from pytest_raceprobe.processes.child import last_words
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.ranks import gpus
from pytest_raceprobe.report.model import Entry, Finding
from pytest_raceprobe.system.clock import now

_KEY = pytest.StashKey["Elsewhere"]()
_HASH_SEED = hash_seed.VARIABLE
_SESSION_HOOKS = ("pytest_sessionstart", "pytest_sessionfinish", "pytest_unconfigure")


class StoppedIn(OutOfTime):
    """The time ran out in the earlier test that this names, if it names any."""


@dataclass(frozen=True)
class Visit:
    """What came of an assignment."""

    entry: Entry  # with an error, if the process ended before its last answer
    left: Left
    absent: Absent
    result: ProbeResult | None  # its latest answer
    is_complete: bool

    @property
    def found(self) -> Finding | None:
        """The target, if a trial had it."""
        return next((one for one in self.entry.findings if one.is_target and one.count), None)


class Elsewhere:
    """A plugin that keeps copies of the session from before its first test."""

    def __init__(self, config: pytest.Config, carry_out: Callable[..., None]) -> None:
        self._config, self._carry_out = config, carry_out
        self._collection = collection.of(config)
        self._uncollected: origin.Origin | None = None  # from before the collection
        self._collected: origin.Origin | None = None
        self._pid = os.getpid()
        # The same for every interpreter, or a test might be blamed for what a seed does.
        is_users = hash_seed.is_users(os.environ)
        self._hash_seed = int(os.environ[hash_seed.VARIABLE]) if is_users else hash_seed.draw()
        self.killed_with_fixtures_up = 0  # how many processes

    @property
    def forks(self) -> bool:
        """Whether a process that needn't be fresh has every test module imported."""
        return self._collected is not None

    def _has_session_hooks(self) -> bool:
        """Whether the project's own code starts or ends the session. A fork doesn't repeat that."""
        hooks = (getattr(self._config.hook, name) for name in _SESSION_HOOKS)
        functions = (one.function for hook in hooks for one in hook.get_hookimpls())
        return any(map(internals.is_projects_own, functions))

    def _fork(self, session: pytest.Session, *, is_collected: bool) -> origin.Origin | None:
        if not origin.can_fork(may_share_children=self._has_session_hooks()):
            return None
        return origin.Origin(self._config, lambda: self._carry_out(session, is_collected))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config = self._config
        runs_tests = config.getoption("dist", "no") == "no" and not config.getoption("collectonly")
        if runs_tests and not state.was_started_by_a_trial() and self._has_session_hooks():
            self._uncollected = self._fork(session, is_collected=False)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        tests = self._collection
        if not tests.has_begun and tests.may_need_others:
            self.keep_copy(item.session)
        try:
            return (yield)
        finally:
            tests.has_begun.append(item)

    def keep_copy(self, session: pytest.Session) -> None:
        """Before the session's first test."""
        self._collected = self._fork(session, is_collected=True)

    def close(self) -> None:
        # The later copy holds the line to the earlier one open.
        for copy in (self._collected, self._uncollected):
            if copy is not None and self._pid == os.getpid():
                copy.close()
        self._collected = self._uncollected = None

    def run(
        self,
        job: Assignment,
        workspace: Workspace,
        meanwhile: Callable[[Assignment], None],
        *,
        afresh: bool,
        hash_seed: int | None = None,
    ) -> Visit:
        """Carry a job out. With `afresh`, the process imports no test modules but the job's.

        `meanwhile` is given the job in its folder, and may raise OutOfTime.
        """
        selected = {one.nodeid for one in self._collection.selected}.intersection(job.earlier)
        is_new = hash_seed is not None or gpus.narrows_the_view(job.settings.gpus)
        seed = self._hash_seed if hash_seed is None else hash_seed
        job = replace(job, selected=frozenset(selected))
        with _in_a_folder(job, workspace) as job, self._with_its_gpus(job) as (job, leased):
            process: Process
            if copy := None if is_new else self._copy_for(job, afresh=afresh):
                process, who = copy.start(job), "its process"
            else:
                variables = {_HASH_SEED: str(seed), **leased, **job.give()}
                process = new_interpreter.start(
                    self._config, workspace, variables, job.output, job.seed
                )
                who = f"the interpreter with hash seed {seed}"
            try:
                status = supervise(job, process, lambda: meanwhile(job), self._count_killed)
            except OutOfTime:
                raise StoppedIn(job.left().running) from None
            return _visit(job, f"{who} ended with status {status}")

    @contextlib.contextmanager
    def _with_its_gpus(self, job: Assignment) -> Iterator[tuple[Assignment, dict[str, str]]]:
        """Lease before the process starts, since its first import may start CUDA.

        Yield the job with the time back that it waited, and the lease's variables.
        """
        if not gpus.narrows_the_view(job.settings.gpus):
            yield job, {}
            return
        began = now()
        with gpus.lease(job.settings.gpus, partial(tell, self._config)):
            variables = {name: to for name, to in gpus.lease_variables().items() if to}
            yield replace(job, deadline=job.deadline + now() - began), variables

    def _count_killed(self) -> None:
        self.killed_with_fixtures_up += 1

    def _copy_for(self, job: Assignment, *, afresh: bool) -> origin.Origin | None:
        """Choose the copy to fork, or None for a new interpreter."""
        if not afresh:
            return self._collected or self._uncollected
        if self._uncollected is None and self._has_session_hooks():
            # Better to miss what an import does than to start such a session twice.
            return self._collected if job.selected.issuperset(job.earlier) else None
        return self._uncollected


@contextlib.contextmanager
def _in_a_folder(job: Assignment, workspace: Workspace) -> Iterator[Assignment]:
    """Give a job its folder, and afterwards undo what it has done to the project's files."""
    folder = tempfile.mkdtemp(dir=workspace.scratch(""))
    job = replace(job, folder=folder)
    mailbox.post(job.output, b"")
    try:
        yield job
    finally:
        file_journal.undo(folder)
        file_guard.remove_what_was_made(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _visit(job: Assignment, ending: str) -> Visit:
    result, is_last = job.latest_answer()
    entry = result.entry if result else Entry(job.nodeid)
    if not is_last:
        error = f"{ending} before it had run its trials\n\n{last_words(job.output)}"
        entry = replace(entry, error=error, stopped_by="failures")
    return Visit(entry, job.left(), job.absent(), result, is_last)


def install(config: pytest.Config, carry_out: Callable[[pytest.Session, bool], None]) -> None:
    """`carry_out` runs the environment's assignment in a fork, which may have collected."""
    elsewhere = config.stash[_KEY] = Elsewhere(config, carry_out)
    config.pluginmanager.register(elsewhere, "raceprobe-elsewhere")
    config.add_cleanup(elsewhere.close)


@contextlib.contextmanager
def starting_over(config: pytest.Config) -> Iterator[None]:
    """In a fork: take this run's plugins away, for the block to make an assignment's."""
    assigned = assignment.peek()
    assert assigned is not None
    with open(assigned.output, "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    internals.restart_capture(config)
    file_guard.of(assigned.folder).put_up()
    for name, plugin in config.pluginmanager.list_name_plugin():
        if name.startswith("raceprobe-") and plugin is not registry.of(config):
            config.pluginmanager.unregister(plugin)
    del config.stash[_KEY]
    config.option.race_seed = assigned.seed
    users_seed = os.environ.get(hash_seed.VARIABLE)
    with xdist.leaving_the_workers_place(config):
        yield
    os.environ.update({} if users_seed is None else {hash_seed.VARIABLE: users_seed})


def of(config: pytest.Config) -> Elsewhere:
    """Only a process with an assignment has none."""
    return config.stash[_KEY]
