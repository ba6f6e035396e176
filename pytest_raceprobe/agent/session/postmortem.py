"""Records the exception that ends a thread or a process, and has a crash's stacks written."""

from __future__ import annotations

import faulthandler
from _signal import SIGURG  # type: ignore[import-not-found]
from _thread import get_ident
from fcntl import F_DUPFD_CLOEXEC, fcntl

from pytest_raceprobe.agent.session import state
from pytest_raceprobe.agent.session.shared_state import DUMP_REQUESTS
from pytest_raceprobe.model.records import Exited, Raised
from pytest_raceprobe.system.clock import trace_time
from pytest_raceprobe.system.source import PACKAGE_DIR, filename_of, real_file
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    Frames = list[tuple[str, int, str]]

# Ignored by default, so it's safe to send to a process that has no agent.
STACK_SIGNAL: int = SIGURG
_TEXT_LIMIT = 20_000
# Far above the descriptors that a program gets back after it has closed all of its own.
_HIGH_FD = 700
_dump_fd: int | None = None
# Ids of the exception last recorded, and of the one that the parent was handling as it forked.
accounted = [0, 0]


def out_of_the_way(fd: int) -> int:
    """Give a descriptor a high number in place of its own, and return that."""
    try:
        high: int = fcntl(fd, F_DUPFD_CLOEXEC, _HIGH_FD)
    except OSError:
        return fd  # the limit on open files is lower than that
    os.close(fd)
    return high


def dump_to(path: str, *, crashes: bool) -> None:
    """faulthandler writes from the signal handler itself, so it needs no GIL."""
    global _dump_fd
    high = out_of_the_way(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    faulthandler.register(STACK_SIGNAL, high, all_threads=True)
    if crashes:
        faulthandler.enable(high, all_threads=True)
    _close_dump()
    _dump_fd = high


def stop_dumping() -> None:
    faulthandler.unregister(STACK_SIGNAL)
    _close_dump()


def _close_dump() -> None:
    global _dump_fd
    fd, _dump_fd = _dump_fd, None
    try:
        if fd is not None:
            os.close(fd)
    except OSError:
        return  # the program has closed it already


def error_frames(error: BaseException) -> Frames:
    frames = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        frames.append((real_file(filename_of(code)), entry.tb_lineno or 0, code.co_name))
        entry = entry.tb_next
    return frames + _remote_frames(error)


def _remote_frames(error: BaseException) -> Frames:
    """Read the frames of a worker's exception that was raised again, with its traceback as text."""
    if type(error.__cause__).__name__.endswith("RemoteTraceback"):
        text = str(error.__cause__)
    else:
        text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        if not text.startswith(("Caught ", "On WorkerInfo")):
            return []
    frames = []
    for line in text.rpartition("Traceback (most recent call last):")[2].splitlines():
        file, _, rest = line.removeprefix('  File "').partition('", line ')
        number, _, function = rest.partition(", in ")
        if number.isdecimal() and function:
            frames.append((real_file(file), int(number), function))
    return frames


def clip(text: str, limit: int = _TEXT_LIMIT) -> str:
    if len(text) <= limit:
        return text
    mark = f"\n[... {len(text) - limit:,} characters cut ...]\n"
    return text[: limit // 2] + mark + text[-limit // 2 :]


def error_message(error: BaseException) -> str:
    try:
        return clip(str(error), 2000)
    except Exception:
        return "<its __str__ raised an exception>"


def format_error(error: BaseException) -> str:
    import traceback

    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_code.co_filename.startswith(PACKAGE_DIR):
        entry = entry.tb_next
    return clip("".join(traceback.format_exception(type(error), error, entry)))


def record_error(error: BaseException, origin: str) -> None:
    probe = state.probe
    if probe is None or not probe.is_current() or get_ident() in probe.outsiders:
        return
    when, accounted[0] = trace_time(), id(error)
    if isinstance(error, SystemExit) and error.code and isinstance(error.__context__, Exception):
        error = error.__context__  # as some launchers end a worker that raised
    with probe.unobserved() as actor:
        frames = error_frames(error)
        if isinstance(error, SystemExit):
            if origin == "process":
                probe.log.write(Exited(actor, f"sys.exit({error.code!r})", frames, when))
            return
        kind = type(error).__name__
        # To import `traceback` is to call eval, after which Python forgets to die of SIGINT.
        text = kind if isinstance(error, KeyboardInterrupt) else format_error(error)
        probe.log.write(Raised(actor, origin, kind, error_message(error), frames, text, when))
        if origin == "thread":
            probe.thread_errors.append(f"Exception in thread {actor}\n\n{text}")
        if probe.catalog.tell("dump"):
            probe.shared.counters[DUMP_REQUESTS] += 1  # the peers' side of it, while they live
