"""The strategies of the search. No one of them finds most races."""

from pytest_raceprobe.search.strategies.blind.give_way import GiveWay
from pytest_raceprobe.search.strategies.blind.outlast import Outlast
from pytest_raceprobe.search.strategies.blind.round_robin import RoundRobin
from pytest_raceprobe.search.strategies.blind.sleeps import Sleeps
from pytest_raceprobe.search.strategies.blind.starve import Starve
from pytest_raceprobe.search.strategies.blind.streams import Streams
from pytest_raceprobe.search.strategies.directed.build_on import BuildOn
from pytest_raceprobe.search.strategies.directed.late import Late
from pytest_raceprobe.search.strategies.directed.native import Native
from pytest_raceprobe.search.strategies.directed.outlive import Outlive
from pytest_raceprobe.search.strategies.directed.overdue import Overdue
from pytest_raceprobe.search.strategies.directed.overtake import Overtake
from pytest_raceprobe.search.strategies.directed.reverse import Reverse
from pytest_raceprobe.search.strategies.directed.shuffle import Shuffle
from pytest_raceprobe.search.strategies.directed.straggler import Straggler
from pytest_raceprobe.search.strategies.directed.woken_first import WokenFirst
from pytest_raceprobe.search.strategies.faults.kills import Kills
from pytest_raceprobe.search.strategies.faults.ports import Ports
from pytest_raceprobe.search.strategies.faults.reads import Reads
from pytest_raceprobe.search.strategies.faults.turning import Turning
from pytest_raceprobe.search.strategies.survey import Survey
from pytest_raceprobe.search.strategy import Strategy

# Only when --race-faults names them.
FAULTS: tuple[type[Strategy], ...] = (Ports, Kills, Turning, Reads)
STRATEGIES: tuple[type[Strategy], ...] = (
    Reverse,
    Late,
    BuildOn,
    WokenFirst,
    Shuffle,
    GiveWay,
    Starve,
    RoundRobin,
    Outlast,
    Overdue,
    Sleeps,
    Survey,
    Native,
    Streams,
    Overtake,
    Straggler,
    Outlive,
)
