"""Goes after one failure: marks it, has faults tried for it, and says how that went."""

from dataclasses import replace

from pytest_raceprobe.config.settings import DEFAULT_TRIALS, Settings
from pytest_raceprobe.diagnose import likeness
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.model.attempt import Purpose, RunLabel
from pytest_raceprobe.model.target import AsSeen, SameFinding
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Entry, Target

# The faults that harm no correct test, each with the condition that it sets.
_UNASKED = {"ports": "port_taken", "clock": "wall_clock", "reads": "short_read"}


class TargetSearch:
    """The target of one test, which may have none."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.target = settings, settings.target
        has_faults = settings.jitter == "auto" and not isinstance(self.target, SameFinding | None)
        self._unasked = [name for name in _UNASKED if has_faults and name not in settings.faults]
        self.faults = (*settings.faults, *self._unasked)
        self._struck: set[str] = set()
        self.has_tried_lateness = False

    def marked(self, outcome: Outcome, label: RunLabel) -> Outcome:
        """Mark the target, and take back any other failure that came of going after it."""
        if self.target is None:
            return outcome
        struck = {fault.kind for fault in outcome.evidence.trace.faults}
        self._struck |= struck
        if outcome.finding is None:
            return outcome
        if likeness.is_target(outcome, self.target):
            return replace(outcome, finding=replace(outcome.finding, is_target=True))
        is_stray = any(_UNASKED[name] in struck for name in self._unasked)
        return outcome.as_passed() if is_stray and label.purpose is not Purpose.RECHECK else outcome

    def told(self, entry: Entry) -> Entry:
        """Add whether the target came. If it didn't: what was tried, and what to try next."""
        if self.target is None:
            return entry
        if any(finding.is_target for finding in entry.findings):
            return replace(entry, target=Target(self.target.text, reproduced=True))
        target = Target(self.target.text, False, self._tried(entry), self._next_steps(entry))
        return replace(entry, target=target)

    def _tried(self, entry: Entry) -> tuple[str, ...]:
        if not entry.trials:
            return ()
        settings = self._settings
        trials = words.count(entry.natural.trials, "natural trial")
        if entry.provoked.trials:
            longest = words.milliseconds(1000 * settings.max_pause)
            how = "pinned pauses" if settings.jitter == "pinned" else f"pauses of up to {longest}"
            trials += f", and {entry.provoked.trials} with {how}"
        tried = [trials]
        if settings.jitter == "auto":
            struck = [name for name, kind in _UNASKED.items() if kind in self._struck]
            idle = [name for name in _UNASKED if name not in struck]
            tried += [f"the faults: {', '.join(struck)}"] if struck else []
            tried += [f"faults that found nothing to strike: {', '.join(idle)}"] if idle else []
        tried += ["lateness beyond max_pause, at its timers"] if self.has_tried_lateness else []
        return tuple(tried)

    def _next_steps(self, entry: Entry) -> tuple[str, ...]:
        settings, target = self._settings, self.target
        steps = []
        if isinstance(target, AsSeen) and target.name:
            steps += ["if the code has changed since that run, check out the commit that failed"]
            if any(one.summary.startswith(f"{target.name} ") for one in entry.findings):
                steps += [f"to take any {target.name} for it, add --race-match={target.name}"]
        if settings.jitter != "auto":
            return (*steps, "search for it: --race-jitter=auto, with no pinned pauses")
        steps.append(f"search for longer: --race-trials={10 * max(entry.trials, DEFAULT_TRIALS)}")
        if settings.interpreters == 1:
            steps.append("try other orders of sets: --race-interpreters=30")
        return tuple(steps)
