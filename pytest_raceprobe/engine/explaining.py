"""Explains a test's findings, and confirms each cause on fresh runs. None of them enters a rate."""

import random
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_raceprobe.agent.shared_state import now
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.diagnose.timers import outlasted_timer
from pytest_raceprobe.engine.tally import Group, Tally
from pytest_raceprobe.execution.executor import Executor, Subject
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plan import NATURAL, Hold, Plan
from pytest_raceprobe.report.model import BlamedPause, Counts, Finding, Replay
from pytest_raceprobe.search.atlas import Atlas
from pytest_raceprobe.search.confirm import confirm, with_reserve
from pytest_raceprobe.search.explain import Cause, Explainer
from pytest_raceprobe.search.lab import Run, rounded
from pytest_raceprobe.settings import PINNED_TRIALS, Settings

# 100 ms, less the error of measuring it: time.sleep(0.1) is the commonest timer of all.
_TIMING_MS = 90.0
# A correct test must stay green, so this much is spent even when `explain` is 0.
_TRIAGE_SECONDS = 20.0
_RELIABLE = 0.8
_MOST_PINNED = 16


def pinned_plan(token: Token) -> Plan:
    return Plan(pinned=token.pauses, switch_interval=token.switch_interval, one_cpu=token.one_cpu)


@dataclass(frozen=True)
class Inquest:
    subject: Subject
    settings: Settings
    supervisor: Executor
    atlas: Atlas
    tally: Tally
    run: Callable[[Plan], Outcome]
    command: Callable[[str], Sequence[str]]  # the words that replay a token
    seed: int

    def hold(self, seconds: float, hard_deadline: float) -> float:
        """Spend up to `seconds` on the findings that are new. Returns what's left of them."""
        waiting = [group for group in self.tally.groups.values() if not group.explained]
        waiting.sort(key=lambda group: (group.may_be_timing, -group.count))
        for position, group in enumerate(waiting):
            group.explained = True
            if group.same_as is not None:
                continue
            share = max(0.0, seconds) / (len(waiting) - position)
            began = now()
            cause = self._find(group, share)
            seconds -= now() - began
            if cause is not None and self.settings.explain:
                self._confirm(group, cause, hard_deadline)
        return seconds

    def _conclude(self, group: Group, explanation: str) -> None:
        if self.settings.explain:
            group.finding = replace(group.finding, explanation=explanation)

    def _find(self, group: Group, seconds: float) -> Cause | None:
        if group.natural and group.natural >= _RELIABLE * self.tally.natural >= 2:
            self._conclude(group, "it fails as often without pauses: run it again to see it")
            return None
        own_deadline = now() + seconds
        if group.may_be_timing and self.settings.max_pause * 1000 >= _TIMING_MS:
            seconds = max(seconds, _TRIAGE_SECONDS)
        if seconds <= 0:
            self._conclude(group, "no time was left to search for its cause: raise `explain`")
            return None
        deadline = now() + seconds
        if group.natural and not self._needs_pauses(group, deadline):
            self._conclude(group, "it fails as often without pauses: run it again to see it")
            return None
        if not self.atlas.surveys:
            self.run(Plan(survey=True))
        if group.natural and not self.atlas.is_concurrent:
            self._conclude(
                group, "it fails without pauses, and no second actor was seen to race with"
            )
            return None

        def run(plan: Plan) -> Run:
            nonlocal deadline
            outcome = self.run(plan)
            is_hit = outcome.finding is not None and outcome.finding.id == group.finding.id
            paused_ms = outcome.evidence.paused_seconds * 1000
            actors = frozenset(pause.site.actor for pause in outcome.evidence.pauses)
            result = Run(is_hit, outcome.finding is not None, outcome.seconds, paused_ms, actors)
            if result.fails_when_short:  # so it's no timing finding, and needs no extra time
                deadline = own_deadline
            return result

        rng = random.Random(self.seed)
        max_ms = self.settings.max_pause * 1000
        explainer = Explainer(run, lambda: deadline - now(), self.atlas, rng, max_ms)
        near = [
            (frame.file, frame.line) for stack in group.finding.stacks for frame in stack.frames
        ]
        cause = explainer.explain(group.samples, [*near, *group.near])
        if cause is None:
            self._conclude(group, "no plan of pauses was found that makes it fail reliably")
        elif group.may_be_timing and not cause.fails_when_short:
            group.timer = self._timer(cause)
        return cause

    def _needs_pauses(self, group: Group, deadline: float) -> bool:
        """Too few natural trials may have run to tell, as under -x."""
        if group.natural < self.tally.natural:
            return True
        return any(now() > deadline or not self.run(NATURAL).finding for _ in range(4))

    def _timer(self, cause: Cause) -> str | None:
        if cause.shortest_ms is None or cause.shortest_ms < _TIMING_MS:
            return None
        for _ in range(3):
            outcome = self.run(replace(cause.plan, survey=True, watch=True))
            if outcome.finding is not None:
                locator, own = self.supervisor.locator, self.subject.own_files
                return outlasted_timer(outcome.evidence, cause.shortest_ms / 1000, locator, own)
        return None

    def _token(self, group: Group, plan: Plan) -> Token:
        return Token(
            self.subject.name,
            tuple(map(self._pin, plan.holds)),
            plan.switch_interval,
            plan.one_cpu,
            timeout=rounded(self.supervisor.limit.seconds) if group.hung else None,
            isolate=self.settings.isolate,
        )

    def _confirm(self, group: Group, cause: Cause, hard_deadline: float) -> None:
        """With the pauses as they are printed, so that what's confirmed is what the user runs."""

        def run_pair(plan: Plan) -> tuple[Finding | None, Finding | None]:
            paused = self.run(pinned_plan(self._token(group, plan)))
            return paused.finding, self.run(NATURAL).finding

        plans = [replace(cause.plan, holds=cause.plan.holds[:_MOST_PINNED])]
        if cause.reliable and not group.is_timing:
            plans = with_reserve(plans[0], self.settings.max_pause * 1000)
        # A timing finding fails nothing, and each of its runs is long.
        wanted = PINNED_TRIALS if not group.is_timing or self.settings.timing == "fail" else 5
        record = confirm(plans, run_pair, wanted, lambda: now() < hard_deadline)
        pairs, failures, control = record.pairs, record.failures, record.control
        holds, symptoms, token = record.plan.holds, record.symptoms, self._token(group, record.plan)
        text = token.encode()
        pinned = f"pauses={list(token.pauses)!r}" if token.pauses else ""
        if pinned and token.timeout and self.supervisor.limit.fixed is None:
            pinned += f", timeout={token.timeout:g}"
        replay = Replay(
            text, pairs, failures, Counts(pairs, control), shlex.join(self.command(text)), pinned
        )
        group.finding = replace(group.finding, replay=replay)
        if failures - control < max(2, pairs // 5):
            why = "it fails about as often without pauses" if control else "it seldom fails again"
            self._conclude(group, f"no plan of pauses makes it fail reliably: {why}")
            return
        own = next((one for one in symptoms if one.id == group.finding.id), group.finding)
        group.finding = replace(
            group.finding,
            pauses=tuple(map(self._blame, holds, token.pauses)),
            shortest_ms=cause.shortest_ms and round(cause.shortest_ms, 1),
            timeline=own.timeline,
        )
        remarks = [_describe_knobs(cause.plan)]
        if failures < _RELIABLE * pairs:
            remarks.append("no plan was found that fails reliably; this one came nearest")
        self._conclude(group, "; ".join(filter(None, remarks)))
        if not control:
            failing_line = group.finding.summary.rpartition(" at ")[2]
            group.story = (failing_line, frozenset(map(self.atlas.own_line, holds)))
            self._join_twins(group, [one.id for one in symptoms])

    def _join_twins(self, group: Group, symptoms: Sequence[str]) -> None:
        """One bug may fail in two ways. They're one finding if the same pauses cause both, or
        if both strike one line, and for a delay in one line, of the test's own code."""
        blamed = {pause.at for pause in group.finding.pauses}
        for other in self.tally.groups.values():
            if other is group or other.same_as is not None or other.is_timing != group.is_timing:
                continue
            same_pauses = blamed == {pause.at for pause in other.finding.pauses}
            if blamed and (same_pauses or group.story == other.story):
                group.same_as = other.finding.id
            elif not other.explained and not other.natural and symptoms.count(other.finding.id) > 1:
                other.same_as = group.finding.id

    def _pin(self, hold: Hold) -> Pause:
        at = self.atlas.functions[hold.place[:2]].spell(hold.place)
        is_once = hold.visit == 1 and self.atlas.most_visits.get(hold.place) == 1
        ms = rounded(hold.ms)
        return Pause(
            actor=hold.actor,
            at=at,
            ms=int(ms) if ms.is_integer() else ms,
            visit=None if is_once else hold.visit,
            on=hold.on,
        )

    def _blame(self, hold: Hold, pause: Pause) -> BlamedPause:
        function = self.atlas.functions[hold.place[:2]]
        blamed = BlamedPause(pause.actor, pause.at, pause.ms, visit=pause.visit, on=pause.on)
        if not function.file:
            return blamed
        file = self.supervisor.locator.short(function.file)
        line = hold.place.line or max(function.lines, default=0)
        return replace(blamed, file=file, line=line, text=function.text(hold.place))


def _describe_knobs(plan: Plan) -> str:
    knobs = ["one CPU"] if plan.one_cpu else []
    if plan.switch_interval:
        knobs.append(f"a thread switch interval of {plan.switch_interval:g} s")
    return f"it shows with {' and '.join(knobs)}" if knobs else ""
