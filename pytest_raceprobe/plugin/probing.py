"""Probes one item, from its settings to its ProbeResult."""

import contextlib
import inspect
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import pytest

from pytest_raceprobe.agent.session.postmortem import clip
from pytest_raceprobe.config.settings import RunSettings, Settings, locate_focus
from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.engine import real
from pytest_raceprobe.engine.plan import Allowance, Plan
from pytest_raceprobe.engine.session import ProbeSession, Request
from pytest_raceprobe.errors import UsageError, describe
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.execution.subject import Copyable, Subject
from pytest_raceprobe.model.seeds import Part
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.compat import reruns
from pytest_raceprobe.plugin.compat.hypothesis_support import unbiased_hypothesis
from pytest_raceprobe.plugin.compat.lightning import NOTE as RELAUNCH_NOTE
from pytest_raceprobe.plugin.compat.lightning import Relaunch
from pytest_raceprobe.plugin.compat.torchrun import copies, stand_in
from pytest_raceprobe.plugin.compat.torchrun.leader import Leader
from pytest_raceprobe.plugin.copies.copying import ItemCopying
from pytest_raceprobe.plugin.earlier import elsewhere
from pytest_raceprobe.plugin.kept import rebuilding
from pytest_raceprobe.plugin.kept.older_processes import OlderProcesses
from pytest_raceprobe.plugin.late.follow_up import FollowUp
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.ranks import parameters
from pytest_raceprobe.plugin.ranks.resources import RankResources, uses_ranks
from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.trial.recorder import TrialTimeout
from pytest_raceprobe.plugin.trial.trials import ItemTrials
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report.model import Entry, Finding
from pytest_raceprobe.report.text.progress import Progress
from pytest_raceprobe.system import source
from pytest_raceprobe.system.clock import now

# Of a test's time, where the tests that ran before its failure may have to be run too.
SHARE_ALONE = 0.6


@dataclass(frozen=True)
class RunContext:
    """What the run gives the probing of one item."""

    run: RunSettings
    open_workspace: Callable[[], Workspace]
    budget: float | None
    rechecks: Sequence[Finding]
    on_progress: Callable[[Callable[[], Progress]], None]
    on_wedged: Callable[[ProbeResult], NoReturn]
    is_assigned: bool = False  # this interpreter was started for it
    leads: Collection[tuple[str, int]] = ()  # absolute files and lines at which to search first
    plan: Plan | None = None
    share_for_trials: float = 1.0  # below 1, another process will go on to the earlier tests


class _Time:
    """Keeps a part of one test's budget back from its own trials."""

    def __init__(self, context: RunContext, share: float) -> None:
        self._context, self._share, self._budget = context, share, context.budget
        self._began = now()

    def left(self) -> float | None:
        return None if self._budget is None else max(0.0, self._began + self._budget - now())

    def for_trials(self) -> RunContext:
        budget = self._budget and self._share * self._budget
        plan = self._context.plan and replace(self._context.plan, allow=self._allow)
        return replace(self._context, budget=budget, plan=plan)

    def _allow(self, trials: int, cost: float) -> Allowance:
        assert self._context.plan is not None
        allowance = self._context.plan.allow(trials, cost)
        self._budget = allowance.seconds
        return allowance._replace(seconds=self._share * allowance.seconds)


class Probing:
    """All the trials of one item, and the result that they come to."""

    def __init__(self, probed: Probed, context: RunContext) -> None:
        self._probed, self._context = probed, context
        item, settings, run = probed.item, probed.settings, context.run
        shard = Part(run.shard[0] - 1, run.shard[1]) if run.shard else Part()
        self._part = shard.split(Part(probed.share, probed.shares))
        self._use(settings)
        self.interrupt: BaseException | None = None
        self._is_brief = context.share_for_trials < 1
        self._loop: ProbeSession
        self.follow_up: FollowUp | None = None  # if its result isn't whole yet
        entry = Entry(
            item.nodeid,
            settings=settings.for_report(),
            requested=self._part.size(settings.trials),
            planned=settings.trials,
        )
        self._entry = entry
        self.blank = ProbeResult(
            entry,
            probed.key,
            probed.share,
            probed.shares,
            shard.size(settings.trials),
            item.location,
            list(item.keywords),
            time.time(),
        )

    def run(self) -> ProbeResult:
        try:
            return self._probe()
        except Exception as error:
            entry = replace(self._entry, error=describe(error))
        # What its marker names may be absent for the very reason that the test is skipped.
        if (reason := internals.marked_skip_reason(self._probed.item)) is not None:
            entry = replace(entry, error=None, skipped=reason)
        return replace(self.blank, entry=entry, phase="setup")

    def so_far(self) -> ProbeResult:
        return self._wrap(self._loop.so_far())

    def _probe(self) -> ProbeResult:
        if self._probed.error is not None:
            raise UsageError(self._probed.error)
        if (peers := copies.of(self._probed.item.config)) is not None:
            return self._probe_in_lockstep(peers)
        if self._context.is_assigned:
            return self._wrap(self._probe_alone())
        return self._probe_among_others()

    def _probe_among_others(self) -> ProbeResult:
        """Run the trials that belong in this session, and leave the rest to a follow-up."""
        context, probed = self._context, self._probed
        follow_up = FollowUp(
            *(probed, self.blank, elsewhere.of(probed.item.config)),
            part=self._part,
            seed=context.run.seed,
            rechecks=context.rechecks,
            open_workspace=context.open_workspace,
            command=partial(replay_command, probed.item),
            on_progress=context.on_progress,
        )
        share = SHARE_ALONE if follow_up.needs_a_share else 1.0
        time_kept, result = _Time(context, share), self.blank
        if follow_up.has_all_trials:
            collection.of(probed.item.config).had_no_trial.add(probed.item)
        else:
            self._is_brief = follow_up.may_run_earlier_tests
            self._context = replace(time_kept.for_trials(), rechecks=follow_up.rechecks_with_trials)
            if share < 1 and (duration := probed.settings.duration):
                self._use(replace(probed.settings, duration=share * duration))
            result = self._wrap(self._probe_alone())
        follow_up.add(result, time_kept.left())
        if not follow_up.needs_processes:
            return follow_up.run(None)
        self.follow_up = follow_up if self.interrupt is None else None
        return follow_up.so_far()

    def _probe_alone(self) -> Entry:
        item, settings = self._probed.item, self._probed.settings
        older = OlderProcesses(item, self.trials, may_rebuild=settings.isolate is not True)
        is_aimed = self._context.is_assigned or settings.jitter == "pinned"
        copying = ItemCopying(
            item, self.trials, older, is_aimed=is_aimed or settings.isolate is True
        )
        relaunch = Relaunch(item)
        with contextlib.closing(older), relaunch.watching():
            entry = self._run_trials(older, older.may_be_echo, copying)
            self._entry = older.complete(entry, is_paused=settings.jitter != "off")
        if relaunch.needs_fork and self.interrupt is None:
            self._use(replace(settings, isolate=True))
            entry = self._probe_alone()
            self._entry = replace(entry, notes=(*entry.notes, RELAUNCH_NOTE))
        return self._entry

    def _probe_in_lockstep(self, peers: copies.Copies) -> ProbeResult:
        item = self._probed.item
        lease = self.trials.resources  # the leader takes one, for all the ranks
        # Stand-ins are apart already.
        self._use(replace(self._probed.settings, isolate=False, gpus=0))
        trials = self.trials
        if peers.place.is_stand_in:
            with unbiased_hypothesis(item):
                stand_in.serve(peers.place, item, trials)
        own = stand_in.StandIn(peers.place, item, trials, peers.hang_up)
        if not peers.place.leads:
            with unbiased_hypothesis(item):
                return peers.follow(item.nodeid, own)
        peers.meet(item.nodeid)
        leader = None
        try:
            leader = Leader(peers, own, trials, lease, self._context.open_workspace())
            self._entry = self._run_trials(leader, leader.may_be_echo, None)
        except Exception as error:
            self._entry = replace(self._entry, error=describe(error))
        if leader is not None and (trouble := leader.finish(tidily=self.interrupt is None)):
            self._entry = replace(self._entry, error=self._entry.error or trouble)
        result = self._wrap(self._entry)
        peers.ask(copies.RESULT, result.to_text())
        return result

    def _use(self, settings: Settings) -> None:
        probed = self._probed = replace(self._probed, settings=settings)
        require_gpu = self._context.run.require_gpu
        resources = RankResources(probed.item, settings.gpus, require_gpu=require_gpu)
        self.trials = ItemTrials(probed, resources)

    def _run_trials(
        self,
        body: Callable[[Trial], Result],
        may_be_echo: Callable[[Outcome], bool],
        copyable: Copyable | None,
    ) -> Entry:
        """`copyable` is None if `body` has other processes run the test."""
        context = self._context
        item, settings = self._probed.item, self._probed.settings
        subject = Subject(
            body,
            _own_files(item),
            locate_focus(settings.focus),
            str(item.config.rootpath),
            copyable is not None,
            TrialTimeout,
            may_be_echo,
            copyable,
        )
        request = Request(
            item.nodeid,
            context.run.seed,
            self._part,
            context.budget,
            context.rechecks,
            partial(replay_command, item),
            context.on_progress,
            internals.has_own_wide_fixtures(item),
            (*context.leads, *(seen.leads if (seen := self._probed.sighting) else ())),
            plan=context.plan,
            is_brief=self._is_brief,
            share_for_trials=context.share_for_trials,
        )
        loop = self._loop = real.trial_loop(
            context.open_workspace(),
            subject,
            settings,
            request,
            lambda entry: context.on_wedged(self._wrap(entry)),
        )
        with contextlib.closing(self.trials), unbiased_hypothesis(item):
            self._entry = loop.run()
            self.interrupt = loop.interrupt
        return self._entry

    def _wrap(self, entry: Entry) -> ProbeResult:
        item, traces, launcher = (
            self._probed.item,
            self.trials.traces,
            self.trials.resources.launcher,
        )
        if not self._context.is_assigned and reruns.are_asked_for(item):
            entry = replace(entry, notes=(*entry.notes, reruns.NOTE))
        if uses_ranks(item) or launcher is not None:
            ranks = launcher.settings if launcher else parameters.rank_settings(item)
            names = ("world_size", "start_method", "backend", "reuse")
            entry = replace(
                entry, settings={**entry.settings, **{n: getattr(ranks, n) for n in names}}
            )
        result = replace(
            self.blank,
            entry=entry,
            phase=traces.phase,
            skipped_at=traces.skipped_at,
            sections=[(title, clip(text)) for title, text in traces.sections],
            properties=traces.properties,
        )
        return rebuilding.with_troubles(result, item)


def replay_command(item: pytest.Item, token: str) -> list[str]:
    after = Token.decode(token).after
    tests = {one.nodeid: one for one in collection.of(item.config).items} if after else {}
    # A file among them is only to be imported, which the replay sees to by itself.
    earlier = [tests[nodeid] for nodeid in after if nodeid in tests]
    words = ["pytest", *map(_as_argument, (*earlier, item)), f"--race-replay={token}"]
    if (peers := copies.of(item.config)) is not None:
        return ["torchrun", f"--nproc-per-node={peers.place.size}", "-m", *words]
    return words


def _as_argument(item: pytest.Item) -> str:
    folder = item.config.invocation_params.dir
    path = os.path.relpath(item.path, folder) if item.path.is_relative_to(folder) else item.path
    name = item.nodeid.partition("::")[2]
    return f"{path}::{name}" if name else str(path)


def _own_files(item: pytest.Item) -> list[str]:
    """Even if they are installed. A test inherited from a base class may be in another file."""
    code = getattr(inspect.unwrap(getattr(item, "function", None) or print), "__code__", None)
    files = [str(item.path), *([source.real_file(code.co_filename)] if code else [])]
    return [file for file in dict.fromkeys(files) if not source.is_harness(file)]
