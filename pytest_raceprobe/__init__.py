"""Find, measure and replay races in multi-process, threaded and torch.distributed tests.

PYTEST_DONT_REWRITE: the agent is imported before pytest in a process under test, and pytest would
warn that it's too late to rewrite this package.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pytest_raceprobe.agent.accesses.calls import Call
    from pytest_raceprobe.agent.accesses.resources import Use
    from pytest_raceprobe.agent.host import Host
    from pytest_raceprobe.agent.session.state import jitter
    from pytest_raceprobe.agent.timing.timekeeping import TimedWait
    from pytest_raceprobe.model.pause import Pause
    from pytest_raceprobe.model.trace import Access, Verb
    from pytest_raceprobe.ranks.api import Ranks
    from pytest_raceprobe.ranks.group import device
    from pytest_raceprobe.ranks.results import RankFailure, RankResult

__all__ = [
    "Access",
    "Call",
    "Host",
    "Pause",
    "RankFailure",
    "RankResult",
    "Ranks",
    "TimedWait",
    "Use",
    "Verb",
    "device",
    "jitter",
]

# Loaded on first use: every process under test imports this package for the agent alone.
_HOMES = {
    "Access": "model.trace",
    "Call": "agent.accesses.calls",
    "Host": "agent.host",
    "Pause": "model.pause",
    "RankFailure": "ranks.results",
    "RankResult": "ranks.results",
    "Ranks": "ranks.api",
    "TimedWait": "agent.timing.timekeeping",
    "Use": "agent.accesses.resources",
    "Verb": "model.trace",
    "device": "ranks.group",
    "jitter": "agent.session.state",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
