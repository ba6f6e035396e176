"""Probes one item, from its settings to its ProbeResult."""

import contextlib
import inspect
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import pytest

from pytest_raceprobe.agent.session.postmortem import clip
from pytest_raceprobe.config.settings import RunSettings, Settings, locate_focus
from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.engine import real
from pytest_raceprobe.engine.pace import Allowance, Plan
from pytest_raceprobe.engine.trial_loop import Request, TrialLoop
from pytest_raceprobe.errors import UsageError, describe
from pytest_raceprobe.execution.executor import Subject
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.model.seeds import Part
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.compat.hypothesis_support import unbiased_hypothesis
from pytest_raceprobe.plugin.compat.lightning import NOTE as RELAUNCH_NOTE
from pytest_raceprobe.plugin.compat.lightning import Relaunch
from pytest_raceprobe.plugin.compat.torchrun import copies, stand_in
from pytest_raceprobe.plugin.compat.torchrun.leader import Leader
from pytest_raceprobe.plugin.earlier import elsewhere
from pytest_raceprobe.plugin.earlier.inquiry import Inquiry
from pytest_raceprobe.plugin.kept.older_processes import OlderProcesses
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.ranks import parameters
from pytest_raceprobe.plugin.ranks.resources import RankResources, uses_ranks
from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.trial.recorder import TrialTimeout
from pytest_raceprobe.plugin.trial.trials import ItemTrials
from pytest_raceprobe.plugin.worker import hash_seeds
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report.model import Entry, Finding
from pytest_raceprobe.report.text.progress import Progress
from pytest_raceprobe.system import source
from pytest_raceprobe.system.clock import now

# Of a test's budget, where the tests that ran before its failure may have to be run too.
_SHARE_ALONE = 0.6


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

    def _allow(self, first_trial: float) -> Allowance:
        assert self._context.plan is not None
        self._budget, rounds = self._context.plan.allow(first_trial)
        return Allowance(self._share * self._budget, rounds)


class Probing:
    """All the trials of one item, and the result that they come to."""

    def __init__(self, probed: Probed, context: RunContext) -> None:
        self._probed, self._context = probed, context
        item, settings, run = probed.item, probed.settings, context.run
        shard = Part(run.shard[0] - 1, run.shard[1]) if run.shard else Part()
        self._part = shard.split(Part(probed.share, probed.shares))
        self._use(settings)
        self.interrupt: BaseException | None = None
        self._is_brief = False
        self._loop: TrialLoop | hash_seeds.Interpreters | Inquiry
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
        return self._probe_with_hash_seeds()

    def _probe_with_hash_seeds(self) -> ProbeResult:
        """Run in this process, or in new interpreters if a hash seed is needed."""
        context, settings = self._context, self._probed.settings
        others = self._loop = hash_seeds.Interpreters(
            self._probed,
            self.blank,
            context.run.seed,
            self._part,
            context.open_workspace,
            self._replay_command,
            context.on_progress,
        )
        here, rechecked = others.recheck(context.rechecks)
        notes = hash_seeds.objections() if settings.interpreters > 1 else ()
        after = settings.replay.after if settings.replay else ()
        # Its command runs them first. Anything else, such as --lf or xdist, may not have.
        lacks_earlier = after and not collection.of(self._probed.item.config).has_just_run(after)
        shares_out = settings.interpreters > 1 and not notes
        if hash_seeds.seed_in(settings.replay) or lacks_earlier or shares_out:
            result = others.run(context.budget, here)
            self.interrupt = others.interrupt
        else:
            self._context = replace(context, rechecks=here)
            result = self._wrap(self._probe_among_others())
        entry, seen = result.entry, self._probed.sighting
        if seen is None and (target := entry.target) and not target.reproduced:
            step = "run the tests that came before it: give --race-from its JUnit file too"
            entry = replace(entry, target=replace(target, next_steps=(*target.next_steps, step)))
        notes = tuple(dict.fromkeys((*entry.notes, *notes, *(seen.notes if seen else ()))))
        return replace(
            result, entry=replace(entry, notes=notes, rechecks=(*rechecked, *entry.rechecks))
        )

    def _probe_among_others(self) -> Entry:
        """Run the test's own trials, and see what other tests have to do with their result."""
        context, probed = self._context, self._probed
        # One part of the trials is enough to run the earlier tests, and it keeps time for that.
        seen = probed.sighting if self._part.number == 0 and probed.settings.target else None
        self._is_brief = bool(seen and seen.position and probed.settings.jitter != "pinned")
        share = _Time(context, _SHARE_ALONE if self._is_brief else 1.0)
        self._context = share.for_trials()
        entry = self._probe_alone()
        if (inquiry := self._inquire(entry, share.left())) is None:
            return entry
        try:
            inquiry.check_findings()
            if seen is not None:
                inquiry.look_for_target(seen)
            was_brief = entry.stopped_by == "trials" and entry.trials != entry.requested
            if self._is_brief and was_brief and not inquiry.entry.findings:
                inquiry.start_again(self._probe_in_full(share.left()))
                if self.interrupt is None:
                    inquiry.check_findings()
        except KeyboardInterrupt as interrupt:
            self.interrupt = interrupt
        entry = inquiry.so_far()
        is_cut_short = self.interrupt is not None and not entry.findings
        return replace(entry, stopped_by="interrupt") if is_cut_short else entry

    def _inquire(self, entry: Entry, seconds: float | None) -> Inquiry | None:
        context, others = self._context, elsewhere.of(self._probed.item.config)
        is_over = self.interrupt or entry.error or not entry.trials
        if others is None or is_over or self._probed.settings.jitter == "pinned":
            return None
        doing = "explaining" if entry.findings else "running earlier tests"
        progress = Progress(entry.trials, entry.requested, entry.failures, None, doing=doing)
        inquiry = self._loop = Inquiry(
            *(self._probed, entry, others),
            workspace=context.open_workspace(),
            seed=context.run.seed,
            budget=seconds,
            command=self._replay_command,
            on_progress=lambda: context.on_progress(lambda: progress),
        )
        return inquiry

    def _probe_in_full(self, seconds: float | None) -> Entry:
        self._is_brief = False
        self._context = replace(self._context, budget=seconds, plan=None, rechecks=())
        self._use(self._probed.settings)
        return self._probe_alone()

    def _probe_alone(self) -> Entry:
        item, settings = self._probed.item, self._probed.settings
        older = OlderProcesses(item, self.trials, may_rebuild=not settings.isolate)
        relaunch = Relaunch(item, is_isolated=settings.isolate)
        with contextlib.closing(older), relaunch.watching():
            entry = self._run_trials(older, older.may_be_echo, hosts_test=not settings.isolate)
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
            self._entry = self._run_trials(leader, leader.may_be_echo, hosts_test=False)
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
        *,
        hosts_test: bool,
    ) -> Entry:
        context = self._context
        item, settings = self._probed.item, self._probed.settings
        subject = Subject(
            body,
            _own_files(item),
            locate_focus(settings.focus),
            str(item.config.rootpath),
            hosts_test,
            TrialTimeout,
            may_be_echo=may_be_echo,
        )
        fixtures = internals.wide_fixtures(item).values()
        request = Request(
            item.nodeid,
            context.run.seed,
            self._part,
            context.budget,
            context.rechecks,
            self._replay_command,
            context.on_progress,
            any(
                not source.is_harness(one.func.__code__.co_filename)
                for one in fixtures
                if hasattr(one.func, "__code__")
            ),
            (*context.leads, *(seen.leads if (seen := self._probed.sighting) else ())),
            plan=context.plan,
            is_brief_if_alone=self._is_brief,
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

    def _replay_command(self, token: str) -> list[str]:
        item = self._probed.item
        after = Token.decode(token).after
        tests = {one.nodeid: one for one in collection.of(item.config).items} if after else {}
        earlier = [tests[nodeid] for nodeid in after]
        words = ["pytest", *map(_as_argument, (*earlier, item)), f"--race-replay={token}"]
        if (peers := copies.of(item.config)) is not None:
            return ["torchrun", f"--nproc-per-node={peers.place.size}", "-m", *words]
        return words

    def _wrap(self, entry: Entry) -> ProbeResult:
        item, traces, launcher = (
            self._probed.item,
            self.trials.traces,
            self.trials.resources.launcher,
        )
        if uses_ranks(item) or launcher is not None:
            ranks = launcher.settings if launcher else parameters.rank_settings(item)
            names = ("world_size", "start_method", "backend", "reuse")
            entry = replace(
                entry, settings={**entry.settings, **{n: getattr(ranks, n) for n in names}}
            )
        return replace(
            self.blank,
            entry=entry,
            phase=traces.phase,
            skipped_at=traces.skipped_at,
            sections=[(title, clip(text)) for title, text in traces.sections],
            properties=traces.properties,
        )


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
