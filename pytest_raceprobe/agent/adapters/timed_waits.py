"""Describes the calls of Python's C modules that wait for a limited time."""

from __future__ import annotations

import sys
from collections.abc import Callable
from errno import EBADF
from functools import cache, partial
from select import POLLIN, poll
from typing import Any

from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.agent.timing.timekeeping import TimedWait

Original = Callable[..., Any]
Poll = type(poll())  # which has no name in its own module
_poll = Poll.poll  # as it is before any trial


def install(host: Host) -> None:
    host.timed_wait("time", "sleep", _sleep)
    host.timed_wait("_thread", "LockType.acquire", _acquire)
    host.timed_wait("_thread", "RLock.acquire", _acquire)
    host.timed_wait("_thread", "_ThreadHandle.join", _join, optional=True)
    host.timed_wait("_queue", "SimpleQueue.get", _get)
    host.timed_wait("_multiprocessing", "SemLock.acquire", _acquire)
    host.timed_wait("select", "select", _select)
    host.timed_wait("select", "epoll.poll", _epoll, optional=True)
    host.timed_wait(__name__, "Poll.poll", _poll_for_milliseconds)
    for name in ("recv", "recv_into", "recvfrom", "recvfrom_into", "_accept"):
        host.timed_wait("socket", f"socket.{name}", partial(_read_socket, name))


def _is_time(value: object) -> bool:
    """Anything else is left to the call itself, which may refuse it."""
    return isinstance(value, int | float) and 0 < value < 1e9


def _sleep(sleep: Original, *args: Any, **kwargs: Any) -> TimedWait | None:
    is_plain = len(args) == 1 and not kwargs and _is_time(args[0])
    return TimedWait(args[0], sleep, is_sleep=True) if is_plain else None


def _limit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    """Read the arguments of a method that takes `block` or `blocking`, and then `timeout`."""
    timeout = args[1] if len(args) > 1 else kwargs.get("timeout")
    if not _is_time(timeout):
        return None
    blocks = args[0] if args else kwargs.get("blocking", kwargs.get("block", True))
    return timeout if blocks is True or blocks == 1 else None


def _acquire(acquire: Original, lock: Any = None, /, *args: Any, **kwargs: Any) -> TimedWait | None:
    if (seconds := _limit(args, kwargs)) is None:
        return None
    return TimedWait(seconds, lambda limit: acquire(lock, True, limit))


def _get(get: Original, queue: Any = None, /, *args: Any, **kwargs: Any) -> TimedWait | None:
    if (seconds := _limit(args, kwargs)) is None:
        return None
    empty = __import__("_queue").Empty
    return TimedWait(seconds, lambda limit: get(queue, True, limit), lambda _: True, (empty,))


def _join(join: Original, handle: Any = None, *args: Any, **kwargs: Any) -> TimedWait | None:
    if len(args) != 1 or not _is_time(args[0]):
        return None
    return TimedWait(args[0], lambda limit: join(handle, limit), lambda _: handle.is_done())


class _Selected:
    """An object given to `select`, which asks for its descriptor once, however long it waits."""

    def __init__(self, given: Any) -> None:
        self.given, self.fileno = given, cache(given.fileno)


def _select(select: Original, *args: Any, **kwargs: Any) -> TimedWait | None:
    # An iterator could be gone through only once.
    is_plain = all(type(one) in (list, tuple, set) for one in args[:3])
    if len(args) != 4 or kwargs or not (is_plain and _is_time(args[3])):
        return None
    groups: list[list[Any]] = []

    def is_ready(item: Any, index: int) -> bool:
        try:
            return any(select(*([item] * (index == place) for place in range(3)), 0))
        except OSError:
            return True  # as Linux reports a descriptor that is closed during the wait

    def attempt(limit: float) -> tuple[list[Any], ...]:
        __tracebackhide__ = True
        is_first = not groups
        if is_first:
            groups.extend([_as_selected(item) for item in group] for group in args[:3])
        try:
            ready = select(*groups, limit)
        except OSError as error:
            if is_first or error.errno != EBADF:
                raise
            ready = [
                [item for item in group if is_ready(item, index)]
                for index, group in enumerate(groups)
            ]
        return tuple(
            [item.given if type(item) is _Selected else item for item in group] for group in ready
        )

    return TimedWait(args[3], attempt, any, (), not any(args[:3]))


def _as_selected(item: Any) -> Any:
    return item if isinstance(item, int) or not hasattr(item, "fileno") else _Selected(item)


def _epoll(epoll: Original, selector: Any = None, /, *args: Any, **kwargs: Any) -> TimedWait | None:
    if not _is_time(seconds := args[0] if args else kwargs.pop("timeout", None)):
        return None
    has_begun = False

    def attempt(limit: float) -> Any:
        __tracebackhide__ = True
        nonlocal has_begun
        try:
            ready = epoll(selector, limit, *args[1:], **kwargs)
        except ValueError:
            if not has_begun:
                raise
            return _poll(poll(), 1000 * limit)  # another thread has closed it, which ends no wait
        has_begun = True
        return ready

    return TimedWait(seconds, attempt)


def _poll_for_milliseconds(
    call: Original, selector: Any = None, /, *args: Any, **kwargs: Any
) -> TimedWait | None:
    if len(args) != 1 or kwargs or not _is_time(args[0]):
        return None
    return TimedWait(args[0] / 1000, lambda limit: call(selector, 1000 * limit))


def _read_socket(
    name: str, read: Original, socket: Any = None, /, *args: Any, **kwargs: Any
) -> TimedWait | None:
    """Wait until the socket is readable, as CPython does under a timeout, whatever the flags.

    The socket's own limit stays, since another thread may be sending on it.
    """
    native = sys.modules["_socket"].socket  # a subclass's own methods play no part in a read
    if not issubclass(type(socket), native) or not _is_time(seconds := native.gettimeout(socket)):
        return None
    descriptor = native.fileno(socket)
    if descriptor < 0 or not _reaches_the_kernel(native, name, args, kwargs):
        return None
    readable = poll()
    readable.register(descriptor, POLLIN)

    def attempt(limit: float) -> Any:
        __tracebackhide__ = True
        if not _poll(readable, 1000 * limit):
            raise TimeoutError("timed out")
        return read(socket, *args, **kwargs)

    return TimedWait(seconds, attempt, lambda _: True, (TimeoutError,))


def _reaches_the_kernel(
    native: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Whether a read with these arguments can wait. A bad one can't, nor `recv(0)`.

    CPython itself is asked, by the same call on a socket that has no descriptor.
    """
    try:
        getattr(native, name)(native.__new__(native), *args, **kwargs)
    except Exception as error:
        return isinstance(error, OSError) and error.errno == EBADF
    return False
