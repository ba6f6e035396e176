"""Tells the first cause of a failure from what the other actors made of it."""

import re
from collections.abc import Collection, Sequence

from pytest_raceprobe.diagnose.evidence import Frames, Incident
from pytest_raceprobe.system import source

# The words of Python, gloo and NCCL for a peer that has gone. Words alone decide nothing.
_PEER_GONE = re.compile(
    r"connection (closed|reset)|closed by peer|broken ?pipe|EOFError|BrokenBarrierError"
    r"|socket closed|Read error \[|remote process exit|ChildFailedError|ncclRemoteError",
    re.IGNORECASE,
)
_GROUP_TIMEOUT = re.compile(
    r"Timed out waiting \d+ms|Watchdog caught collective operation timeout|Operation timed out!"
)
# Where an error comes of talking to another actor, and not of reading a file.
_CHANNELS = (
    *("multiprocessing", "threading", "socket", "ssl", "asyncio", "concurrent"),
    *("torch.distributed", "torch.multiprocessing", "torch.nn.parallel", "torch.autograd"),
)
# Native code raises these, so the innermost frame is whoever called it.
_FROM_NATIVE_CHANNELS = (
    *("BrokenPipeError", "ConnectionResetError", "ConnectionAbortedError", "ConnectionError"),
    "RuntimeError",
    *("DistError", "DistBackendError", "DistNetworkError", "DistStoreError"),
)
# A rank's sys.exit(0) counts as returning, but its os._exit(0) doesn't.
_CLEAN_EXITS = ("os._exit(0)", "sys.exit(0)", "sys.exit(None)")


def is_echo(text: str) -> bool:
    """Whether an exception's name and message could be about a peer that has gone."""
    return bool(_PEER_GONE.search(text))


def is_group_timeout(text: str) -> bool:
    return bool(_GROUP_TIMEOUT.search(text))


def may_be_echo(incident: Incident) -> bool:
    return is_echo(f"{incident.name} {incident.message}")


def lost_its_peer(name: str, message: str, frames: Frames) -> bool:
    """Whether a channel to another actor raised it.

    The peer closes its end as its own exception unwinds, so such an error may be recorded before
    its cause. Any other error, whatever its words, can only echo what happened before it.
    """
    if not is_echo(f"{name} {message}"):
        return False
    module = f"{source.module_name(frames[-1][0])}." if frames else ""
    return name in _FROM_NATIVE_CHANNELS or module.startswith(tuple(f"{c}." for c in _CHANNELS))


def first_cause(
    suspects: Sequence[Incident], own: Incident | None, rank_pids: Collection[int]
) -> Incident | None:
    """`own` is the test's own failure, or None if the trial hung or a thread's error failed it."""
    # What children do once the test has failed is its clean-up's doing.
    suspects = [one for one in suspects if own is None or one.time <= own.time]
    errors = [one for one in suspects if one.origin in ("process", "thread")]
    crashes = [one for one in suspects if one.origin == "crash"]
    exits = [one for one in suspects if one.origin == "exit"]
    noticed = [
        one.time
        for one in (*errors, *filter(None, [own]))
        if may_be_echo(one) or is_group_timeout(one.message)
    ]
    # An exit with status 0 is just how that process ends, unless another then missed it.
    exits = [
        one
        for one in exits
        if one.name not in _CLEAN_EXITS
        or (one.name == _CLEAN_EXITS[0] and one.pid in rank_pids)
        or (own is None or any(one.time <= time for time in noticed))
    ]

    def is_secondary(error: Incident) -> bool:
        if is_group_timeout(error.message) or lost_its_peer(
            error.name, error.message, error.frames
        ):
            return True
        # When a crash struck isn't known.
        return may_be_echo(error) and bool(crashes or any(one.time <= error.time for one in exits))

    # One that leaves with a failing status explains what follows, as an exception would.
    clear = [one for one in errors if not is_secondary(one)]
    clear += [one for one in exits if one.name not in _CLEAN_EXITS and one.time]
    ranked = [
        # C++ aborts when a peer has gone, so an abort may be an echo too.
        *(one for one in crashes if one.name != "SIGABRT"),
        *sorted(clear, key=lambda one: one.time),
        *exits,
        *crashes,
        *sorted(errors, key=may_be_echo),
        *(one for one in suspects if one.origin == "status"),
        *filter(None, [own]),
    ]
    return ranked[0] if ranked else None
