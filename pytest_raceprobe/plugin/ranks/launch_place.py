"""Whether this pytest is one of a launcher's copies, and which."""

import os
import sys
from dataclasses import dataclass

import pytest

from pytest_raceprobe.agent.session import state

# In a stand-in that is a new interpreter: the name of the leader's socket.
STAND_IN = "RACEPROBE_STAND_IN"
_KEY = pytest.StashKey["LaunchPlace | None"]()
# Together these tell one launch from any other on this host.
_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


@dataclass(frozen=True)
class LaunchPlace:
    """This pytest among the copies."""

    rank: int
    size: int
    launch: str
    is_stand_in: bool

    @property
    def leads(self) -> bool:
        return self.rank == 0 and not self.is_stand_in


def of(config: pytest.Config) -> LaunchPlace | None:
    """Return this pytest's place, or None where the copies can't run in lockstep.

    They can't on several hosts, under xdist, or without Linux's abstract sockets.
    """
    if _KEY not in config.stash:
        config.stash[_KEY] = _read(config)  # once, since tests change these variables
    return config.stash[_KEY]


def is_silent(config: pytest.Config) -> bool:
    place = of(config)
    return place is not None and not place.leads


def _read(config: pytest.Config) -> LaunchPlace | None:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    is_nested = state.was_started_by_a_trial()
    has_workers = config.getoption("dist", "no") != "no" or hasattr(config, "workerinput")
    if is_nested or has_workers or not (rank.isdecimal() and size.isdecimal() and int(size) > 1):
        return None
    if "MASTER_PORT" not in os.environ or os.environ.get("LOCAL_WORLD_SIZE", size) != size:
        return None
    if sys.platform != "linux":
        return None
    given = os.environ.pop(STAND_IN, None)
    launch = given or "|".join(os.environ.get(name, "") for name in _LAUNCH)
    return LaunchPlace(int(rank), int(size), launch, given is not None)
