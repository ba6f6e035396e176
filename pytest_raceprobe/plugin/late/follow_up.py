"""The part of a test's probing that needs other processes, and so waits for the session's end.

Another process sets the test's fixtures up for itself. While the session has its own up, the two
would meet at ports, files and databases, and the first to tear down would break the other.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.errors import describe
from pytest_raceprobe.model.seeds import Part
from pytest_raceprobe.plugin.earlier import suspects
from pytest_raceprobe.plugin.earlier.elsewhere import Elsewhere
from pytest_raceprobe.plugin.earlier.inquiry import Inquiry, not_tried
from pytest_raceprobe.plugin.late import hash_seeds
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.ranks import gpus
from pytest_raceprobe.report.model import Entry, Finding, Recheck
from pytest_raceprobe.report.text.progress import Progress
from pytest_raceprobe.system.clock import now

# Of a run's budget, the most that is kept for trying a test's replays in a new process.
_CHECK_SECONDS = 10.0
_KILLED = (
    "a process that ran this test again had to be stopped, and was killed before it had torn its "
    "fixtures down. What they had set up may still be there"
)


class FollowUp:
    """One test's. It's made before the test's own trials, and told their result with `add`."""

    def __init__(
        self,
        probed: Probed,
        blank: ProbeResult,
        elsewhere: Elsewhere,
        *,
        part: Part,
        seed: int,
        rechecks: Sequence[Finding],
        open_workspace: Callable[[], Workspace],
        command: Callable[[str], Sequence[str]],
        on_progress: Callable[[Callable[[], Progress]], None],
    ) -> None:
        self._probed, self._result, self._elsewhere = probed, blank, elsewhere
        self._seed, self._open_workspace = seed, open_workspace
        self._command, self._on_progress = command, on_progress
        item, settings = probed.item, probed.settings
        self._interpreters = hash_seeds.Interpreters(
            probed, blank, seed, part, elsewhere, open_workspace, command, on_progress
        )
        # One part of the trials is enough to recheck, and to run the earlier tests.
        rechecks = rechecks if part.number == 0 else ()
        self._to_recheck = list(filter(hash_seeds.needs_other_process, rechecks))
        self.rechecks_with_trials = [one for one in rechecks if one not in self._to_recheck]
        self._rechecked: list[Recheck] = []
        self._notes = hash_seeds.objections() if settings.interpreters > 1 else ()
        after = settings.replay.after if settings.replay else ()
        # Its command runs them first. Anything else, such as --lf or xdist, may not have.
        lacks_earlier = after and not collection.of(item.config).has_just_run(after)
        shares_out = settings.interpreters > 1 and not self._notes
        # In pytest, CUDA may have started before the lease, or would keep it for later tests.
        has_lease = self._has_lease = gpus.narrows_the_view(settings.gpus)
        self.has_all_trials = bool(
            hash_seeds.seed_in(settings.replay) or lacks_earlier or shares_out or has_lease
        )
        may_hunt = settings.target and settings.jitter != "pinned" and not self.has_all_trials
        self._seen = probed.sighting if may_hunt and part.number == 0 else None
        self.may_run_earlier_tests = bool(self._seen and suspects.ran_before(item, self._seen))
        self._inquiry: Inquiry | None = None
        self._is_done = False
        self._began: float | None = None
        self.budget_to_keep = 0.0
        self.interrupt: BaseException | None = None

    @property
    def needs_a_share(self) -> bool:
        """Whether the test's own trials must leave it a part of the test's time."""
        return self.may_run_earlier_tests or bool(self._to_recheck)

    def add(self, result: ProbeResult, budget_left: float | None) -> None:
        """Take the result of the trials in pytest's process, and what they left of their budget."""
        self._result, entry = result, result.entry
        if entry.trials and not entry.error and self._probed.settings.jitter != "pinned":
            doing = "explaining" if entry.findings else "running earlier tests"
            progress = Progress(entry.trials, entry.requested, entry.failures, None, doing=doing)
            self._inquiry = Inquiry(
                *(self._probed, entry, self._elsewhere),
                seen=self._seen,
                open_workspace=self._open_workspace,
                seed=self._seed,
                command=self._command,
                on_progress=lambda: self._on_progress(lambda: progress),
            )
        if self.has_all_trials or self._to_recheck:
            most = math.inf
        elif self._hunts:
            most = self._probed.settings.explain or Settings.explain
        else:
            most = _CHECK_SECONDS
        self.budget_to_keep = min(most, budget_left or 0.0)

    @property
    def _hunts(self) -> bool:
        return self.may_run_earlier_tests and bool(self._inquiry and self._inquiry.lacks_target)

    @property
    def may_change_outcome(self) -> bool:
        return self.has_all_trials or bool(self._to_recheck) or self._hunts

    @property
    def needs_processes(self) -> bool:
        return self.may_change_outcome or bool(self._inquiry and self._inquiry.unchecked)

    def run(self, budget: float | None) -> ProbeResult:
        """Return the test's whole result. After a Ctrl-C too, which is then left in `interrupt`."""
        killed, error = self._elsewhere.killed_with_fixtures_up, None
        self._began = now()
        duration = (self._probed.settings.duration or math.inf) - self._result.entry.seconds
        if self._has_lease:  # its interpreter counts that itself, from its first trial
            duration = math.inf
        deadline = self._began + min(duration, math.inf if budget is None else budget)
        try:
            self._run(deadline)
            self._is_done = True
        except KeyboardInterrupt as interrupt:
            self.interrupt = interrupt
        except Exception as unexpected:
            error = describe(unexpected)
        result = self.so_far()
        result = replace(result, entry=replace(result.entry, error=result.entry.error or error))
        if self._elsewhere.killed_with_fixtures_up > killed:
            return result.with_teardown_error(_KILLED)
        return result

    def _run(self, deadline: float) -> None:
        interpreters, has_more = self._interpreters, self.has_all_trials or self._hunts
        interpreters.deadline = (now() + deadline) / 2 if has_more else deadline
        for finding in self._to_recheck:
            self._rechecked += interpreters.recheck(finding)
        interpreters.deadline = deadline
        if self.has_all_trials:
            interpreters.run(self.rechecks_with_trials)
        elif self._inquiry is not None:
            self._inquiry.pursue(deadline - now())

    def so_far(self) -> ProbeResult:
        """Return what is to be reported if it gets no further."""
        result = self._interpreters.result() if self.has_all_trials else self._result
        entry = self._inquiry.entry if self._inquiry else result.entry
        if not self._is_done:
            entry = self._cut_short(entry)
        seen = self._probed.sighting
        if seen is None and (target := entry.target) and not target.reproduced:
            step = "run the tests that came before it: give --race-from its JUnit file too"
            entry = replace(entry, target=replace(target, next_steps=(*target.next_steps, step)))
        seconds = self._result.entry.seconds + (0.0 if self._began is None else now() - self._began)
        entry = replace(
            entry,
            notes=tuple(dict.fromkeys((*entry.notes, *self._notes, *(seen.notes if seen else ())))),
            rechecks=(*self._rechecked, *entry.rechecks),
            seconds=round(seconds, 3),
        )
        return replace(result, entry=entry)

    def _cut_short(self, entry: Entry) -> Entry:
        if self.may_change_outcome and not entry.findings:
            return replace(entry, stopped_by="interrupt")
        unchecked = self._inquiry.unchecked if self._inquiry else ()
        findings = [
            not_tried(one, "the run ended first") if one in unchecked else one
            for one in entry.findings
        ]
        return replace(entry, findings=tuple(findings))
