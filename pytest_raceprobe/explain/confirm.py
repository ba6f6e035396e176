"""The one gate through which a cause has to pass. The passes only propose.

A proposed schedule is run afresh, by turns with a control that differs in just what is claimed.
The runs that chose it don't count, since they were chosen for having failed.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from pytest_raceprobe.experiment.budget import OutOfTime
from pytest_raceprobe.experiment.compare import ALPHA, Answer, Arm, compare, next_arm
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.model.attempt import Attempt, Purpose
from pytest_raceprobe.model.schedule import Schedule

# A replay's rate is measured in so many runs. More than the least are made only if they're quick.
LEAST_RUNS, MOST_RUNS, _MEASURING_SECONDS = 5, 20, 1.2
_RELIABLE = 0.85


@dataclass
class Confirmation:
    """A proposed schedule, and what fresh runs have shown of it."""

    schedule: Schedule
    attempt: Attempt  # one that failed, with as much recorded as could be
    replay: Arm
    control: Arm  # the test left alone
    alpha: float
    answer: Answer = Answer.UNDECIDED
    contrast: Arm | None = None  # what it was confirmed against, if it fails left alone too

    @property
    def is_confirmed(self) -> bool:
        return self.answer is Answer.MORE

    @property
    def is_reliable(self) -> bool:
        return self.replay.failures >= max(2, _RELIABLE * self.replay.trials)

    def is_unreliable(self) -> bool:
        """Whether it has passed too often to become reliable."""
        return self.replay.passes > 1 + self.replay.trials // 8

    @property
    def mostly_fails_left_alone(self) -> bool:
        return self.control.failures > max(2, self.control.passes)


class Gate:
    """For one finding. All its proposals together are wrongly confirmed in at most 2% of cases."""

    def __init__(self, experiments: Experiments) -> None:
        self._experiments, self._claims = experiments, 0
        self.proposals: list[Confirmation] = []

    def arm(self, schedule: Schedule, by: str, purpose: Purpose = Purpose.CONTROL) -> Arm:
        def fails() -> bool:
            self._experiments.begin(by, purpose)
            return self._experiments.shows(self._experiments.run(schedule))

        return Arm(fails)

    def _next_alpha(self) -> float:
        """1%, 1/3%, 1/6% and so on, which add up to 2%."""
        self._claims += 1
        return 2 * ALPHA / (self._claims * (self._claims + 1))

    def propose(
        self, schedule: Schedule, attempt: Attempt, control: Arm | None = None
    ) -> Confirmation:
        replay = self.arm(schedule, "confirm", Purpose.CONFIRM)
        control = control or self.arm(schedule.control(), "control")
        self.proposals.append(Confirmation(schedule, attempt, replay, control, self._next_alpha()))
        return self.proposals[-1]

    def test(self, result: Confirmation, unless: Callable[[], object] = lambda: False) -> None:
        """Compare it with the test left alone. This may be taken up again after `unless`."""
        budget = self._experiments.budget
        result.answer = compare(
            result.replay, result.control, budget, alpha=result.alpha, unless=unless
        )

    def test_against(self, result: Confirmation, contrast: Arm) -> None:
        """Compare it with a like run that should pass, for a test that fails left alone too."""

        def is_hopeless() -> bool:
            return result.is_unreliable() or contrast.failures > contrast.trials // 4

        budget, alpha = self._experiments.budget, self._next_alpha()
        if compare(result.replay, contrast, budget, alpha=alpha, unless=is_hopeless) is Answer.MORE:
            result.answer, result.contrast = Answer.MORE, contrast

    def measure(self, result: Confirmation, *, with_control: bool = True) -> None:
        """Make the further runs that tell a user how well a confirmed replay works."""
        quick, replay = self._experiments.budget.part(most=_MEASURING_SECONDS), result.replay
        spent = 2 * replay.trials * self._experiments.run_seconds
        with contextlib.suppress(OutOfTime):
            while not result.is_unreliable():
                arm = next_arm(replay, result.control) if with_control else replay
                is_half_a_pair = with_control and abs(replay.trials - result.control.trials) == 1
                limit = MOST_RUNS if quick.allows(spent) else LEAST_RUNS
                if arm.trials >= limit and not is_half_a_pair:
                    if not with_control or replay.trials <= result.control.trials:
                        return
                    arm = result.control
                arm.run()

    def best(self) -> Confirmation | None:
        """Return the proposal with the most to show for itself."""

        def worth(result: Confirmation) -> tuple[bool, bool, float]:
            lead = result.replay.failures / (result.replay.trials + 1) - result.control.rate
            return result.is_confirmed, result.is_reliable, lead

        return max((one for one in self.proposals if one.replay.trials), key=worth, default=None)
