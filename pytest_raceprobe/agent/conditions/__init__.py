"""What a trial sets or does besides pausing. Each module is named for its kind of condition."""

from __future__ import annotations

from pytest_raceprobe.agent.conditions import (
    hash_seed,
    port_taken,
    random_seed,
    short_read,
    wall_clock,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pytest_raceprobe.agent.session.participant import Participant


class Conditions:
    """In one process of one trial. `killed` needs the scheduler, so Provoker sets that up."""

    def __init__(self, probe: Participant) -> None:
        kinds = (
            random_seed.RandomSeed,
            hash_seed.HashSeed,
            port_taken.PortTaken,
            wall_clock.WallClock,
            short_read.ShortRead,
        )
        self._all = [kind(probe) for kind in kinds]

    def begin(self, *, is_fork: bool) -> None:
        for condition in self._all:
            condition.begin(is_fork=is_fork)

    def attach(self) -> None:
        for condition in self._all:
            condition.attach()

    def finish(self) -> None:
        for condition in self._all:
            condition.finish()
