"""Lets a process that outlives a trial take part in later ones.

Say that a module's fixture starts a pool, and a probed test then uses it:

1. `Starts` sees each worker start outside any trial, and sends a ticket along with it.
2. The worker `settle`s. It writes its name to a file called after its id, and gets a handler for
   WAKE_SIGNAL. It has no thread of ours, and isn't traced.
3. At each trial's start, the supervisor writes the trial's address to that file, and signals.
4. The worker's blocking read goes on. When a task comes, Python runs the handler first, and that
   joins the trial.
5. After the test's last trial, an address with NO_TRIAL makes it dormant again.
"""

from __future__ import annotations

import sys
from _signal import (  # type: ignore[import-not-found]
    SIG_DFL,
    SIGCONT,
    getsignal,
    siginterrupt,
    signal,
)

from pytest_raceprobe.agent.adapters import workers
from pytest_raceprobe.agent.adapters.processes import commands, following
from pytest_raceprobe.agent.host import caller
from pytest_raceprobe.agent.session import environ, state
from pytest_raceprobe.agent.session.actors import Namer
from pytest_raceprobe.agent.session.participant import Ticket
from pytest_raceprobe.model.address import CHILD, NO_TRIAL, Address, parse
from pytest_raceprobe.system.patches import Patches
from pytest_raceprobe.system.unpatched import os, thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# It does nothing to a process that has no handler: one that's starting, exiting or not Python.
WAKE_SIGNAL: int = SIGCONT
FOLDER = "scratch/residents"

_LONGEST_ADDRESS = 8192
_TICKETS = "_raceprobe_dormant_tickets"
_patches = Patches()  # for the life of the process


# From Python 3.13, a process that was forked by another thread than the main one runs a signal's
# handler only when the signal interrupts a call.
_heeds_only_interruptions = False
_forking_threads: set[int] = set()


def _before_fork() -> None:
    if sys.version_info >= (3, 13) and thread.get_native_id() != os.getpid():
        _forking_threads.add(thread.get_ident())


def _after_fork_in_child() -> None:
    global _heeds_only_interruptions
    _heeds_only_interruptions |= thread.get_ident() in _forking_threads


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def write_address(pid: int, address: Address, *, replace: bool) -> None:
    flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if replace else os.O_EXCL)
    try:
        fd = os.open(f"{address.root}/{FOLDER}/{pid}", flags, 0o600)
    except OSError:
        return  # parent and child both try, and the run may be over
    try:
        os.write(fd, os.fsencode(str(address)))
    finally:
        os.close(fd)


def read_address(root: str, pid: int) -> Address | None:
    """Read a process's address, if it's there and written in full."""
    try:
        fd = os.open(f"{root}/{FOLDER}/{pid}", os.O_RDONLY)
    except OSError:
        return None
    try:
        address = parse(os.fsdecode(os.read(fd, _LONGEST_ADDRESS)))
    finally:
        os.close(fd)
    return address if address and address.root == root else None


class _Listener:
    """The handler of WAKE_SIGNAL."""

    def __init__(self, root: str, join: Callable[[Address], None]) -> None:
        self.root, self._join = root, join
        self._heeded: Address | None = None
        self._first_call: Address | None = None
        self._calls = 0

    def anticipate(self, address: Address | None) -> None:
        """Join now, as the supervisor can write and signal only once this process is running."""
        self._first_call = address
        self()

    def __call__(self, *details: object) -> None:
        self._calls += 1
        # A signal that interrupts this handler only has it go round again.
        if self._calls > 1:
            return
        try:
            while self._calls:
                self._calls = 1
                self._heed(read_address(self.root, os.getpid()))
                self._calls -= 1
        finally:
            self._calls = 0

    def _heed(self, address: Address | None) -> None:
        first_call, self._first_call = self._first_call, None
        if first_call and (address is None or address.epoch == NO_TRIAL):
            address = first_call
        if address and address != self._heeded:
            self._heeded = address
            self._join(workers.with_own_rank(address))


def listen(root: str, join: Callable[[Address], None]) -> None:
    """Be ready for later trials, unless the program has its own use for the signal."""
    handler = getsignal(WAKE_SIGNAL)
    if handler != SIG_DFL and (not isinstance(handler, _Listener) or handler.root == root):
        return
    try:
        signal(WAKE_SIGNAL, _Listener(root, join))
    except ValueError:
        return  # not the main thread
    # A worker that waits for a task goes on waiting, and joins only if it's given one.
    siginterrupt(WAKE_SIGNAL, _heeds_only_interruptions)
    for module in filter(None, map(sys.modules.get, ("_signal", "signal"))):
        if not hasattr(module.set_wakeup_fd, "__wrapped__"):
            _patches.wrap(module, "set_wakeup_fd", _around_wakeup_descriptor)


def _around_wakeup_descriptor(set_fd: Callable[..., int], fd: int, /, **kwargs: Any) -> int:
    """Python writes each signal that has a handler to that descriptor, so ours gives up its own."""
    __tracebackhide__ = True
    earlier = set_fd(fd, **kwargs)
    is_safe = fd < 0 or workers.passes_over_other_signals(caller().f_globals.get("__name__", ""))
    if not is_safe and type(getsignal(WAKE_SIGNAL)) is _Listener:
        signal(WAKE_SIGNAL, SIG_DFL)
    return earlier


def _anticipate(address: str) -> None:
    if isinstance(handler := getsignal(WAKE_SIGNAL), _Listener):
        handler.anticipate(parse(address))


def _around_thread_start(start: Callable[[Any], None], new: Any) -> None:
    """Work may now go on while the main thread waits, so the signal must end that wait."""
    __tracebackhide__ = True
    if isinstance(getsignal(WAKE_SIGNAL), _Listener):
        siginterrupt(WAKE_SIGNAL, True)
    start(new)


def settle(address: Address, join: Callable[[str], None], wake: Callable[[Address], None]) -> None:
    """Go dormant, in a process that was started outside any trial. One may have called already."""
    _, owner, _, name, root = address
    environ.unmark(os.environ)
    write_address(os.getpid(), address, replace=False)
    listen(root, wake)
    if Starts.current is not None:
        Starts.current.patches.undo()  # its parent's, inherited through a fork
    starts = Starts(lambda: root, join)
    starts.enter(owner, name)
    starts.install()
    _patches.wrap(sys.modules["threading"].Thread, "start", _around_thread_start)
    if isinstance(handler := getsignal(WAKE_SIGNAL), _Listener):
        handler()


class Starts:
    """Puts a dormant agent in each Python process that is started outside a trial."""

    current: Starts | None = None

    def __init__(self, root: Callable[[], str], join: Callable[[str], None]) -> None:
        self._root, self._join, self._pid = root, join, os.getpid()
        self.patches = Patches()
        self.follows_commands = True  # as well as multiprocessing's children
        self.enter("", "main")

    def enter(self, owner: str, parent: str) -> None:
        """From now on, children belong to the fixture `owner` and are named after `parent`."""
        self.owner, self.parent, self.namer = owner, parent, Namer()

    def install(self) -> None:
        # Now and not when they're imported, so that a trial's own hooks always lie above these.
        import subprocess
        from multiprocessing.process import BaseProcess

        Starts.current = self
        self.patches.wrap(BaseProcess, "start", self._around_process_start)
        self.patches.wrap(BaseProcess, "_bootstrap", self._around_process)
        self.patches.wrap(subprocess.Popen, "_execute_child", self._around_popen)

    def identify(self, process: Any) -> tuple[str, str]:
        """The owner and name of a multiprocessing child."""
        return self.owner, workers.rank_of_process(process) or self._name(
            workers.target_name(process)[0]
        )

    def trial_for(self, owner: str) -> int:
        """The epoch of a trial under way that this owner's new child is to join, or else 0."""
        return 0

    def started(self, pid: int, address: Address) -> None:
        write_address(pid, address, replace=False)

    def _is_for_us(self, child: object) -> bool:
        return os.getpid() == self._pid and not following.is_followed(child)

    def _name(self, target: str) -> str:
        return self.namer.numbered(f"{self.parent}/{target}").name

    def _address(self, owner: str, name: str) -> Address:
        return Address(NO_TRIAL, owner, environ.rank(), name, self._root())

    def _around_process_start(self, start: Callable[[Any], None], process: Any) -> None:
        __tracebackhide__ = True
        if not self._is_for_us(process):
            start(process)
            return
        owner, name = self.identify(process)
        address = self._address(owner, name)
        tickets = process.__dict__[_TICKETS] = [Ticket(self._join, str(address))]
        if epoch := self.trial_for(owner):
            tickets.append(Ticket(_anticipate, str(address._replace(epoch=epoch, role=CHILD))))
        try:
            start(process)
        finally:
            process.__dict__.pop(_TICKETS, None)
        self.started(process.pid, address)

    def _around_process(
        self, bootstrap: Callable[..., int], process: Any, *args: Any, **kwargs: Any
    ) -> int:
        for ticket in process.__dict__.pop(_TICKETS, ()):
            if ticket is not None:  # a fork, where nothing is unpickled
                ticket.join(ticket.address)
        return bootstrap(process, *args, **kwargs)

    def _around_popen(self, execute: Callable[..., None], popen: Any, *args: Any) -> None:
        __tracebackhide__ = True
        if not self.follows_commands or state.probe is not None or not self._is_for_us(popen):
            execute(popen, *args)
            return
        command, words = commands.command_words(args[0])
        if not commands.runs_python(words):
            execute(popen, command, *args[1:])
            return
        address = self._address(self.owner, self._name(commands.program_name(words)))
        env = environ.for_child(args[commands.ENV_AT], address)
        execute(popen, command, *args[1 : commands.ENV_AT], env, *args[commands.ENV_AT + 1 :])
        self.started(popen.pid, address)
