"""What runs inside a rank."""

import atexit
import contextlib
import ctypes
import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from pytest_raceprobe.agent import probe
from pytest_raceprobe.agent.session import postmortem, state
from pytest_raceprobe.processes import environment
from pytest_raceprobe.processes.carrying import flat_warnings
from pytest_raceprobe.processes.carrying.flat_warnings import FlatWarning
from pytest_raceprobe.processes.warm import fork_safety, imports
from pytest_raceprobe.ranks import group, inside
from pytest_raceprobe.ranks.carried import Carried
from pytest_raceprobe.ranks.frames import FrameCopy, copy_frames
from pytest_raceprobe.ranks.shipping import Compiled, ModuleFinder, Parcel
from pytest_raceprobe.system.clock import now

# A rank says HELLO once it has loaded the test, and READY once it has its group.
HELLO, READY, GO, QUIT = b"hello", b"ready", b"go", b"quit"
_MOST_WARNINGS = 100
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
    carried: Carried | None = None  # None for a script, which starts as any other does
    keeps_default_start_method: bool = False
    import_log: str | None = None  # the file in which to note the parts of torch that it imports


class RankRaised(NamedTuple):
    """An exception that ended a rank's work."""

    name: str
    message: str
    text: str
    pickled: bytes | None
    verdict: str | None  # "skip" or "xfail", if it was no failure
    last_frame: list[tuple[str, int, str]]
    frames: Sequence[FrameCopy] = ()
    during: str = ""  # such as "the set-up of the fixture mesh"


class RankReport(NamedTuple):
    """How a rank's work ended. The pickled return value follows it."""

    raised: RankRaised | None
    thread_errors: list[str]
    seconds: float
    warned: Sequence[FlatWarning] = ()


def run_rank(
    setup: Setup, channel: Connection, out: Connection, err: Connection, parcel: Parcel
) -> None:
    os.setpgid(0, 0)  # so that its own children can be ended with it
    _redirect(out, err)
    _take_environment(setup.env)
    began = now()
    try:
        initializer, job = _load(setup, parcel)
        _take_on(setup)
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
    if setup.keeps_default_start_method:
        multiprocessing.set_start_method(None, force=True)  # which starting this rank has set
    if setup.start_method == "forkserver":
        fork_safety.reseed()
    if setup.group is not None:
        group.load_torch()
    initializer, job = parcel.open()
    return initializer, job


def _take_on(setup: Setup) -> None:
    """Become as pytest's process is. This comes after the test's imports, as its fixtures did."""
    carried = setup.carried
    assert carried is not None
    if setup.keeps_default_start_method and carried.start_method:
        multiprocessing.set_start_method(carried.start_method, force=True)
    if setup.start_method == "fork":
        carried.draw_apart()
    carried.apply(is_fork=setup.start_method == "fork")
    _warnings.start()
    if setup.import_log is not None:
        exec(imports.with_log("", setup.import_log), {})


class _Warnings:
    """Keeps this rank's warnings for pytest. Once it has reported, they are printed as usual."""

    def __init__(self) -> None:
        self._kept: dict[FlatWarning, None] = {}
        self._pid: int | None = None

    def start(self) -> None:
        self._pid, warnings.showwarning = os.getpid(), self._show

    def _show(
        self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        if os.getpid() != self._pid:
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))
        elif len(self._kept) < _MOST_WARNINGS:
            shown = warnings.WarningMessage(message, category, filename, lineno)
            self._kept[flat_warnings.flatten(shown)] = None

    def take(self) -> list[FlatWarning]:
        kept, self._kept, self._pid = self._kept, {}, None
        return list(kept)


_warnings = _Warnings()


def _prepare(setup: Setup, channel: Connection, initializer: Callable[..., object] | None) -> None:
    channel.send_bytes(HELLO)
    if initializer is not None:
        initializer(*([setup.rank] if _needs_argument(initializer) else []))
    group.set_device()
    if setup.group is not None:
        with warnings.catch_warnings(action="ignore"):  # the test can't help those of our call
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
        folder, changes, carried, packed = call
        environment.apply(changes)
        os.chdir(folder)
        carried.apply(is_fork=setup.start_method == "fork")
        _warnings.start()
        if (failure := _work(setup, channel, lambda: pickle.loads(packed))) is not None:  # noqa: B023
            _leave(channel, failure)


def _work(setup: Setup, channel: Connection, load: Callable[[], Job]) -> BaseException | None:
    began, pid = now(), os.getpid()
    call = inside.current = inside.Inside(channel)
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
        if call.is_dismissed:
            raise inside.Dismissed
        packed = _pack_value(value)
    except BaseException as error:
        if os.getpid() != pid:
            raise  # a child that the function forked has come back here, and isn't the rank
        if call.is_dismissed:
            _tear_down()
            os.killpg(0, signal.SIGKILL)  # as its supervisor would have, with its children
        is_return = isinstance(error, SystemExit) and not error.code
        if is_return:
            _tear_down()
            postmortem.record_error(error, "process")
        _report(setup, channel, began, None, None if is_return else error, leave=setup.is_kept)
        return None if is_return else error
    del value
    _report(setup, channel, began, packed, None, leave=setup.is_kept)
    return None


def _tear_down() -> None:
    """After a failure, which an error in here mustn't hide."""
    try:
        if inside.current is not None:
            inside.current.tear_down()
    except BaseException as error:
        print(f"Its teardown failed too:\n{postmortem.format_error(error)}", file=sys.stderr)
    _flush()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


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
    during = inside.current.doing if inside.current else ""
    if during and verdict is None:
        error.add_note(f"in {during}")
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
        during=during,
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
    thread_errors = state.probe.thread_errors if state.probe else []
    report = RankReport(raised, thread_errors, now() - began, _warnings.take())
    if leave:
        probe.leave()
    _flush()
    channel.send_bytes(pickle.dumps(report))
    channel.send_bytes(packed or b"")


def _leave(channel: Connection, error: BaseException) -> None:
    """Only when told to: the peers' stacks are taken first, and they are spared an echo."""
    with contextlib.suppress(EOFError, OSError):
        channel.recv_bytes()
    _tear_down()
    raise SystemExit(error.code if isinstance(error, SystemExit) else 1)
