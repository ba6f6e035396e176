"""The strategies of the search. No one of them finds most races."""

from pytest_raceprobe.search.strategies.build_on import BuildOn
from pytest_raceprobe.search.strategies.give_way import GiveWay
from pytest_raceprobe.search.strategies.kills import Kills
from pytest_raceprobe.search.strategies.lockstep import Lockstep
from pytest_raceprobe.search.strategies.native import Native
from pytest_raceprobe.search.strategies.outlast import Outlast
from pytest_raceprobe.search.strategies.overdue import Overdue
from pytest_raceprobe.search.strategies.overtake import Overtake
from pytest_raceprobe.search.strategies.ports import Ports
from pytest_raceprobe.search.strategies.reverse import Reverse
from pytest_raceprobe.search.strategies.shuffle import Shuffle
from pytest_raceprobe.search.strategies.sleeps import Sleeps
from pytest_raceprobe.search.strategies.starve import Starve
from pytest_raceprobe.search.strategies.streams import Streams
from pytest_raceprobe.search.strategies.survey import Survey
from pytest_raceprobe.search.strategies.timeouts import Timeouts
from pytest_raceprobe.search.strategies.woken_first import WokenFirst
from pytest_raceprobe.search.strategy import Strategy

# Only when --race-faults names them.
FAULTS: tuple[type[Strategy], ...] = (Ports, Kills)
STRATEGIES: tuple[type[Strategy], ...] = (
    Reverse,
    BuildOn,
    WokenFirst,
    Shuffle,
    Timeouts,
    GiveWay,
    Starve,
    Lockstep,
    Outlast,
    Overdue,
    Sleeps,
    Survey,
    Native,
    Streams,
    Overtake,
)
