"""What runs inside a rank."""

import atexit
import contextlib
import ctypes
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from pytest_raceprobe.agent import probe
from pytest_raceprobe.agent.session import postmortem, state
from pytest_raceprobe.processes import environment
from pytest_raceprobe.processes.warm import fork_safety
from pytest_raceprobe.ranks import group
from pytest_raceprobe.ranks.frames import FrameCopy, copy_frames
from pytest_raceprobe.ranks.shipping import Compiled, ModuleFinder, Parcel
from pytest_raceprobe.system.clock import now

# A rank says HELLO once it has loaded the test, and READY once it has its group.
HELLO, READY, GO, QUIT = b"hello", b"ready", b"go", b"quit"
_UNBUFFERED = 2  # _IONBF
# pytest's outcomes say that they are builtins, to read well in a traceback.
_VERDICTS = {
    "builtins.Skipped": "skip",
    "_pytest.outcomes.Skipped": "skip",
    "unittest.case.SkipTest": "skip",
    "_pytest.outcomes.XFailed": "xfail",
}


class Job(NamedTuple):
    """The call that every rank makes."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Setup(NamedTuple):
    """What a rank is told as it starts."""

    rank: int
    world_size: int
    start_method: str
    env: Mapping[str, str]
    modules: Mapping[str, Compiled]
    group: group.Rendezvous | None
    is_kept: bool = False
    copies_frames: bool = False  # of its exception, for --pdb


class RankRaised(NamedTuple):
    """An exception that ended a rank's work."""

    name: str
    message: str
    text: str
    pickled: bytes | None
    verdict: str | None  # "skip" or "xfail", if it was no failure
    last_frame: list[tuple[str, int, str]]
    frames: Sequence[FrameCopy] = ()


class RankReport(NamedTuple):
    """How a rank's work ended. The pickled return value follows it."""

    raised: RankRaised | None
    thread_errors: list[str]
    seconds: float


def run_rank(
    setup: Setup, channel: Connection, out: Connection, err: Connection, parcel: Parcel
) -> None:
    os.setpgid(0, 0)  # so that its own children can be ended with it
    _redirect(out, err)
    _take_environment(setup.env)
    began = now()
    try:
        initializer, job = _load(setup, parcel)
        _prepare(setup, channel, initializer)
    except BaseException as error:
        _report(setup, channel, began, None, error)
        _leave(channel, error)
    if setup.is_kept:
        job = None
        _serve(setup, channel)
    elif (failure := _work(setup, channel, lambda: job)) is not None:
        _leave(channel, failure)
    # Not gloo's, to save 20 ms: a forked rank's os._exit runs no destructors for it to upset.
    if setup.group and setup.group.backend != "gloo" and setup.start_method != "spawn":
        group.leave_group()


def run_script(channel_fd: int, path: str) -> None:
    """For ranks.python, when the script needs a group or an initializer first."""
    with Connection(channel_fd) as channel:
        setup, parcel = pickle.loads(channel.recv_bytes())
        _prepare(setup, channel, _load(setup, parcel)[0])
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    sys.argv, sys.path[0] = [path], os.path.dirname(path)
    namespace = sys.modules["__main__"].__dict__
    namespace["__file__"] = path
    exec(code, namespace)


def _redirect(out: Connection, err: Connection) -> None:
    """The descriptors too, which is where C++ writes."""
    for number, name, pipe in ((1, "stdout", out), (2, "stderr", err)):
        os.dup2(pipe.fileno(), number)
        pipe.close()
        stream = open(  # noqa: SIM115 - it lasts as long as the process
            number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    # C's own buffer would be lost to a kill, a crash, or a forked rank's os._exit.
    with contextlib.suppress(ValueError):  # this libc has another name for the stream
        libc = ctypes.pythonapi
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _UNBUFFERED, ctypes.c_size_t(0))


def _take_environment(env: Mapping[str, str]) -> None:
    """A forkserver's children have the environment of the day it started."""
    environment.apply(environment.changes_to(env))
    if state.probe is not None:
        state.probe.mark_environment()


def _load(setup: Setup, parcel: Parcel) -> tuple[Any, Any]:
    ModuleFinder(setup.modules).install()
    group.limit_threads()
    if setup.start_method == "forkserver":
        fork_safety.reseed()
    if setup.group is not None:
        group.load_torch()
    initializer, job = parcel.open()
    return initializer, job


def _prepare(setup: Setup, channel: Connection, initializer: Callable[..., object] | None) -> None:
    channel.send_bytes(HELLO)
    if initializer is not None:
        initializer(*([setup.rank] if _needs_argument(initializer) else []))
    group.set_device()
    if setup.group is not None:
        group.join_group(setup.group, setup.rank, setup.world_size)
        if setup.start_method == "spawn":
            atexit.register(group.leave_group)  # after the test's own threads and exit handlers
        # A rank that finished and left while a peer was still connecting would fail that peer.
        channel.send_bytes(READY)
        channel.recv_bytes()


def _needs_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:
        pass  # a builtin with no signature
    return False


def _serve(setup: Setup, channel: Connection) -> None:
    joined = None
    while (message := channel.recv_bytes()) != QUIT:
        address, call = pickle.loads(message)
        if address != joined:
            probe.join(address)
        joined = None if call else address
        if not call:
            continue
        folder, changes, packed = call
        environment.apply(changes)
        os.chdir(folder)
        if (failure := _work(setup, channel, lambda: pickle.loads(packed))) is not None:  # noqa: B023
            _leave(channel, failure)


def _work(setup: Setup, channel: Connection, load: Callable[[], Job]) -> BaseException | None:
    began, pid = now(), os.getpid()
    try:
        function, args, kwargs = load()
        arguments = (setup.rank, *args)
        current = state.probe
        value = (
            current.work(function, arguments, kwargs) if current else function(*arguments, **kwargs)
        )
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
        if os.getpid() != pid:
            raise SystemExit
        packed = _pack_value(value)
    except BaseException as error:
        if os.getpid() != pid:
            raise  # a child that the function forked has come back here, and isn't the rank
        is_return = isinstance(error, SystemExit) and not error.code
        if is_return:
            postmortem.record_error(error, "process")
        _report(setup, channel, began, None, None if is_return else error, leave=setup.is_kept)
        return None if is_return else error
    del value
    _report(setup, channel, began, packed, None, leave=setup.is_kept)
    return None


def _pack_value(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise TypeError(
            f"the rank returned a {type(value).__name__}, which can't be pickled ({error}). "
            "Return plain data, or None"
        ) from None


def _describe(error: BaseException) -> RankRaised:
    name = type(error).__name__
    kinds = (f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__)
    verdict = next((_VERDICTS[kind] for kind in kinds if kind in _VERDICTS), None)
    if verdict is None:
        postmortem.record_error(error, "process")
    pickled = None
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    return RankRaised(
        name,
        postmortem.error_message(error),
        postmortem.format_error(error),
        pickled,
        verdict,
        postmortem.error_frames(error)[-1:],
    )


def _report(
    setup: Setup,
    channel: Connection,
    began: float,
    packed: bytes | None,
    error: BaseException | None,
    *,
    leave: bool = False,
) -> None:
    raised = None if error is None else _describe(error)
    if error is not None and raised is not None and setup.copies_frames:
        raised = raised._replace(frames=copy_frames(error))
    report = RankReport(raised, state.probe.thread_errors if state.probe else [], now() - began)
    if leave:
        probe.leave()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    channel.send_bytes(pickle.dumps(report))
    channel.send_bytes(packed or b"")


def _leave(channel: Connection, error: BaseException) -> None:
    """Only when told to: the peers' stacks are taken first, and they are spared an echo."""
    with contextlib.suppress(EOFError, OSError):
        channel.recv_bytes()
    raise SystemExit(error.code if isinstance(error, SystemExit) else 1)
