"""The seam between the agent and what it knows of each library: see docs/reference/adapters.md."""

from __future__ import annotations

import sys
from _signal import NSIG, getsignal  # type: ignore[import-not-found]
from _thread import get_ident
from marshal import dumps

from pytest_raceprobe.agent.session import postmortem, state
from pytest_raceprobe.model.records import AdapterFailed
from pytest_raceprobe.system import patches, source
from pytest_raceprobe.system.attributes import class_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from pytest_raceprobe.agent.accesses.calls import Call
    from pytest_raceprobe.agent.accesses.resources import Use
    from pytest_raceprobe.agent.session.catalog import Moment
    from pytest_raceprobe.agent.session.participant import Participant
    from pytest_raceprobe.agent.timing.timekeeping import Describe
    from pytest_raceprobe.model.trace import Access

    Accesses = Iterable[Access] | None

_located: set[tuple[str, str]] = set()  # primitives that have been looked for in this process


class Host:
    """What an adapter's `install` is given, in each process of each trial.

    A target is a module's name and a dotted path in it. No library is imported for an adapter:
    each target is taken up once its module is there. All is undone when the trial ends.
    """

    def __init__(self, name: str, probe: Participant) -> None:
        self.name, self.probe = name, probe
        self.is_off = False
        self._patching: list[tuple[str, Callable[[Any], None]]] = []

    def primitive(
        self,
        module: str,
        path: str,
        accesses: Callable[[Call], Accesses],
        *,
        optional: bool = False,
    ) -> None:
        """Treat a Python function as one operation, which makes these accesses as it starts.

        Its lines aren't recorded. An `optional` target may be absent without a note.
        """
        self.probe.catalog.primitives[module, path] = self._checked(accesses)
        if not optional and (module, path) not in _located:
            self.when_imported(module, lambda found: _look_for(found, module, path))

    def objects(
        self, module: str, name: str, accesses: Callable[[Use], Accesses], *, whole: bool = False
    ) -> None:
        """Say what a statement does when it uses an object of this class, or of a subclass.

        This is for classes written in C, whose methods can't be followed. `module` is how the
        class's module begins, after any underscore. With `whole`, to touch an attribute is to use
        the object too.
        """
        self.probe.catalog.objects[name] = (module, self._checked(accesses), whole)

    def audit(self, event: str, accesses: Callable[..., Accesses]) -> None:
        """Record accesses for one of CPython's audit events, from its arguments."""
        self.probe.catalog.audited.setdefault(event, []).append(self._checked(accesses))

    def plumbing(self, *modules: str) -> None:
        """Name modules that only pass on what their callers ask. Their lines are never blamed."""
        self.probe.catalog.plumbing.update(modules)

    def searched_last(self, package: str, *, but: tuple[str, ...] = ()) -> None:
        """Name a package whose many lines are recorded only once the rest has been searched."""
        self.probe.catalog.searched_last[f"{package}."] = tuple(f"{name}." for name in but)

    def waypoint(self, module: str, path: str) -> None:
        """Name a function of plumbing in which an actor can be held all the same.

        Its line is the site of the accesses that no other traced line leads to, as when a thread's
        target is a primitive. It makes none of its own, but to retake a lock.
        """
        self.probe.catalog.waypoints.add((module, path))

    def wrap(
        self, module: str, path: str, around: Callable[..., Any], *, optional: bool = False
    ) -> None:
        """Have `around(original, *args, **kwargs)` called in place of a function or method."""
        self._hook(module, _Wrapping(self, path, _Guarded(self, around), optional))

    def record(self, *accesses: Access) -> None:
        """Record that this thread's current statement makes these accesses."""
        if self.probe is state.probe and get_ident() in self.probe.actors:
            self.probe.record(self._checked(lambda: accesses)() or [])

    def on(self, moment: Moment, listener: Callable[[], Any]) -> None:
        """Have `listener` called at one of the moments in a process's trial. "join" is now too."""
        self.probe.catalog.listeners.setdefault(moment, []).append(self.guard(listener))
        if moment == "join":
            self.guard(listener)()

    def native_entry(self, module: str, path: str, actor: str) -> None:
        """Name a function through which threads that C started enter Python, and their actor."""
        self.probe.catalog.native_entries.append(entry := (module, path, actor))
        self.when_imported(module, lambda _: self.probe.follow_native_entry(entry))

    def delay(self, on: str, start: Callable[[float], bool]) -> None:
        """Carry out `Pause(on=...)`. `start` is given seconds, and says whether it could."""
        self.probe.catalog.delays[on] = self.guard(start)

    def timed_wait(
        self, module: str, path: str, describe: Describe, *, optional: bool = False
    ) -> None:
        """Put a call that waits for a limited time on the trial clock.

        `describe(original, *args, **kwargs)` returns a `TimedWait`, or None if there's no limit.
        """
        from pytest_raceprobe.agent.timing.timekeeping import Waiting

        self._keep_time(module, path, Waiting(self.guard(describe)), optional)

    def clock(
        self, module: str, path: str, shifted: Callable[..., Any], *, is_date: bool = False
    ) -> None:
        """Have `shifted(original, offset, *args)` read a clock, `offset()` seconds ahead."""
        from pytest_raceprobe.agent.timing.timekeeping import Reading

        self._keep_time(module, path, Reading("date" if is_date else "clock", shifted), False)

    def _keep_time(
        self, module: str, path: str, around: Callable[..., Any], optional: bool
    ) -> None:
        from pytest_raceprobe.agent.timing.timekeeping import replace

        def patch(found: Any) -> None:
            if target := patches.locate(found, path, is_optional=optional):
                replace(self.probe.patches, *target, around)

        self.when_imported(module, patch)

    def own_clock(self, reason: Callable[[], str | None]) -> None:
        """Have `reason` asked before time is skipped. If it gives one, time stays real."""
        self.probe.catalog.clock_owners.append(self.guard(reason))

    def keep_real_time(self, reason: str) -> None:
        """Say why this test's time mustn't be skipped."""
        self.probe.timers().clock.keep_real(reason)

    def event_loops(self, *packages: str) -> None:
        """Name packages whose own waits and readings only serve their tasks' timers."""
        self.probe.catalog.event_loops.update(packages)

    def when_imported(self, module: str, action: Callable[[Any], None]) -> None:
        """Give a module to `action`: now if it's imported, and else as soon as it is."""
        self._hook(module, self.guard(action))

    def _hook(self, module: str, action: Callable[[Any], None]) -> None:
        self._patching.append((module, action))
        if self.probe is state.probe:
            self.probe.patches.when_imported(module, action)

    def attach(self) -> None:
        """Make the patches, or make them again after the trial was suspended."""
        for module, action in self._patching[:]:
            self.probe.patches.when_imported(module, action)

    def guard(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        """Return a callback that switches this adapter off in place of raising."""

        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return None if self.is_off else callback(*args, **kwargs)
            except RecursionError:
                return None  # the test's own next call will raise it
            except Exception as error:
                if _is_from_a_signal_handler(error):
                    raise
                self.switch_off(error)
                return None

        return guarded

    def _checked(self, accesses: Callable[..., Accesses]) -> Callable[..., Any]:
        def listed(*args: Any) -> list[Access]:
            return list(map(_labelled, accesses(*args) or ()))

        return self.guard(listed)

    def switch_off(self, error: Exception) -> None:
        if not self.is_off:
            self.is_off = True
            message = postmortem.error_message(error)
            self.probe.log.write(AdapterFailed(self.name, f"{class_name(type(error))}: {message}"))


def _look_for(found: Any, module: str, path: str) -> None:
    _located.add((module, path))
    patches.locate(found, path)


def _labelled(access: Access) -> Access:
    """Check that an access can be written to a log, and give it a label if it has none."""
    resource = access.resource
    hash(resource), dumps(resource)  # type: ignore[arg-type]
    if access.label or access.mode not in ("read", "write", "lock"):
        return access
    parts = resource if type(resource) is tuple else (resource,)
    return access._replace(label=" ".join(map(str, parts)))


def _is_from_a_signal_handler(error: Exception) -> bool:
    """A test's handler may raise wherever the main thread is, and the test counts on that."""
    handlers = (getsignal(number) for number in range(1, NSIG))
    codes = {getattr(getattr(one, "__func__", one), "__code__", None) for one in handlers}
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code not in codes:
        entry = entry.tb_next
    return entry is not None


class _Wrapping:
    """Wraps one target, when it's given the module. Every trial makes a dozen, so it's lean."""

    __slots__ = ("_around", "_host", "_is_optional", "_path")

    def __init__(self, host: Host, path: str, around: Callable[..., Any], optional: bool) -> None:
        self._host, self._path, self._around, self._is_optional = host, path, around, optional

    def __call__(self, module: Any) -> None:
        try:
            if target := patches.locate(module, self._path, is_optional=self._is_optional):
                self._host.probe.patches.wrap(target[0], target[1], self._around)
        except Exception as error:
            self._host.switch_off(error)


class _Original:
    """Calls a wrapped function, and remembers how that went."""

    __slots__ = ("function", "has_raised", "has_returned", "result")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.has_raised, self.has_returned = function, False, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.has_raised = True
        self.result = self.function(*args, **kwargs)
        self.has_raised, self.has_returned = False, True
        return self.result


class _Guarded:
    """An adapter's `around`. If that raises by itself, the call goes on as if it weren't there."""

    __slots__ = ("_around", "_host")

    def __init__(self, host: Host, around: Callable[..., Any]) -> None:
        self._host, self._around = host, around

    def __eq__(self, other: object) -> bool:
        return self._around == (other._around if type(other) is _Guarded else other)

    def __hash__(self) -> int:
        return hash(self._around)

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._host.is_off:
            return function(*args, **kwargs)
        original = _Original(function)
        try:
            return self._around(original, *args, **kwargs)
        except Exception as error:
            is_the_tests = original.has_raised or isinstance(error, RecursionError)
            if is_the_tests or _is_from_a_signal_handler(error):
                raise
            failure = [error.with_traceback(None)]
        # If this raises too, the arguments were at fault, and not the adapter.
        result = original.result if original.has_returned else function(*args, **kwargs)
        self._host.switch_off(failure.pop())
        return result


def caller() -> Any:
    """Return the frame that called a wrapped function. Only its `around` may ask."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename.startswith(source.OUR_FILES):
        frame = frame.f_back
    return frame
