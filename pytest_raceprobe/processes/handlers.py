"""Signal handlers of ours that the test can't see.

Each stands in for SIG_DFL. The test reads SIG_DFL where ours is, a handler that it sets replaces
ours, and ours is back when it sets SIG_DFL again.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import threading
from _signal import SIG_BLOCK, SIG_DFL, SIG_SETMASK, SIG_UNBLOCK, getsignal, pthread_sigmask
from _signal import signal as set_handler
from collections.abc import Callable, Iterable
from typing import Any

from pytest_raceprobe.system.patches import Patches
from pytest_raceprobe.system.unpatched import os, thread

C_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)
libc = ctypes.CDLL(None)

_patches = Patches()
_claimed: dict[int, Any] = {}
_in_c: set[int] = set()
# Left open in the main thread, and those of them that the test believes it has blocked.
_kept_open: set[int] = set()
_seem_blocked: set[int] = set()


def is_main_thread() -> bool:
    """`threading` alone doesn't know once gevent has patched it, and in a fork has the old id."""
    return thread.get_native_id() in (threading.main_thread().native_id, os.getpid())


def claim(number: int, handler: Any, *, keep_open: bool = False) -> None:
    """`handler` may be a C function, which runs even while native code does."""
    if number in _claimed or not is_main_thread():
        return
    if not _claimed:
        _patches.wrap(_signal, "getsignal", _around_get)
        _patches.wrap(_signal, "signal", _around_set)
        _patches.wrap(_signal, "pthread_sigmask", _around_mask)
        _patches.wrap(_thread, "interrupt_main", _around_interrupt)
    _claimed[number] = handler
    if isinstance(handler, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        _in_c.add(number)
    if keep_open:
        _kept_open.add(number)
        _seem_blocked.update({number} & pthread_sigmask(SIG_UNBLOCK, {number}))
    if getsignal(number) == SIG_DFL:
        _put_in_place(number)


def release(number: int) -> None:
    if number not in _claimed:
        return
    if is_in_place(number):
        set_handler(number, SIG_DFL)
    if number in _seem_blocked:
        pthread_sigmask(SIG_BLOCK, {number})
    del _claimed[number]
    for numbers in (_in_c, _kept_open, _seem_blocked):
        numbers.discard(number)
    if not _claimed:
        _patches.undo()


def is_in_place(number: int) -> bool:
    return number in _claimed and getsignal(number) is (
        SIG_DFL if number in _in_c else _claimed[number]
    )


def _put_in_place(number: int) -> Any:
    if number not in _in_c:
        return set_handler(number, _claimed[number])
    earlier = set_handler(number, SIG_DFL)
    libc.signal(number, _claimed[number])
    return earlier


def _hidden(number: int, handler: Any) -> Any:
    return SIG_DFL if handler is not None and handler is _claimed.get(number) else handler


def _around_get(original: Callable[[int], Any], number: int) -> Any:
    __tracebackhide__ = True
    handler = original(number)
    return _hidden(number, handler)


def _around_set(original: Callable[[int, Any], Any], number: int, handler: Any) -> Any:
    __tracebackhide__ = True
    is_ours = handler is SIG_DFL and number in _claimed
    return _hidden(number, _put_in_place(number) if is_ours else original(number, handler))


def _around_interrupt(original: Callable[..., None], *args: Any) -> None:
    """To simulate a signal that has no handler does nothing."""
    __tracebackhide__ = True
    if not (len(args) == 1 and isinstance(args[0], int) and is_in_place(args[0])):
        original(*args)


def _around_mask(original: Callable[..., set[int]], how: int, mask: Iterable[int]) -> set[int]:
    """A test that hangs with every signal blocked must still be reached."""
    __tracebackhide__ = True
    if not is_main_thread():
        return original(how, mask)
    numbers = list(mask)
    earlier = original(how, [one for one in numbers if one not in _kept_open]) | _seem_blocked
    if how == SIG_SETMASK:
        _seem_blocked.clear()
    if how == SIG_UNBLOCK:
        _seem_blocked.difference_update(numbers)
    else:
        _seem_blocked.update(_kept_open.intersection(numbers))
    return earlier


# A forked child must die of a signal as it would have without us. They are blocked across the fork,
# since CPython drops one that arrives before the child has set itself up.
_blocked_for_fork: dict[int, set[int]] = {}


def _before_fork() -> None:
    if numbers := set(filter(is_in_place, set(_claimed) - _kept_open)):
        _blocked_for_fork[thread.get_ident()] = numbers - pthread_sigmask(SIG_BLOCK, numbers)


def _after_fork() -> None:
    if numbers := _blocked_for_fork.pop(thread.get_ident(), None):
        pthread_sigmask(SIG_UNBLOCK, numbers)


def _after_fork_in_child() -> None:
    for number in list(_claimed):
        release(number)
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
