"""Lets the test's own timeouts expire at once, when all its actors are blocked for good.

Only for the runs that explain a failure which is known to end in such a timeout.
"""

from __future__ import annotations

from _thread import get_ident, get_native_id
from collections.abc import Callable
from typing import Any

from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.agent.pausing.waiting import Watch
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.model.records import Hurried
from pytest_raceprobe.system.clock import now

LEAST_SECONDS = 0.5
_SLICE_SECONDS = 0.005
_CALM_SLICES = 4
# An actor that only polls gets this long to find that something has changed.
_PATIENCE = 0.3

_GAVE_UP = ("TimeoutError", "TimeoutExpired", "Empty")
# Module, class, method, where `timeout` is among its arguments, and how to tell that it expired.
_WAITS: tuple[tuple[str, str, str, int, Callable[[Any, Any], bool]], ...] = (
    ("threading", "Event", "wait", 1, lambda event, result: not result),
    ("threading", "Semaphore", "acquire", 2, lambda semaphore, result: not result),
    ("threading", "Thread", "join", 1, lambda thread, _: thread.is_alive()),
    ("queue", "Queue", "get", 2, lambda *_: False),
    ("concurrent.futures._base", "Future", "result", 1, lambda *_: False),
    ("multiprocessing.process", "BaseProcess", "join", 1, lambda child, _: child.is_alive()),
    ("multiprocessing.synchronize", "Event", "wait", 1, lambda event, result: not result),
    ("multiprocessing.queues", "Queue", "get", 2, lambda *_: False),
    ("subprocess", "Popen", "wait", 1, lambda *_: False),
)


def install(host: Host) -> None:
    for module, cls, method, position, has_expired in _WAITS if host.probe.is_hurried else ():
        host.wrap(module, f"{cls}.{method}", _hurried(host.probe, position, has_expired))


def until_all_are_blocked(probe: Participant, poll: Callable[[float], Any], seconds: float) -> Any:
    """For an event loop: what `poll` gives, or nothing once nobody could give it anything."""
    began, calm = now(), 0
    watch = Watch(probe, began, _PATIENCE)
    while not (ready := poll(_SLICE_SECONDS)) and calm < _CALM_SLICES and now() < began + seconds:
        calm = 0 if probe.shared.waiters() or watch.others_can_go_on() else calm + 1
    return ready


def _hurried(
    probe: Participant, position: int, has_expired: Callable[[Any, Any], bool]
) -> Callable[..., Any]:
    def around(wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        timeout = args[position] if len(args) > position else kwargs.get("timeout")
        is_long = type(timeout) in (int, float) and timeout >= LEAST_SECONDS  # type: ignore[operator]
        # Another thread's timeout may be a round of its polling, and not the test giving up.
        actor = probe.actors.get(get_ident())
        if not is_long or actor is None or actor.name != "main":
            return wait(*args, **kwargs)
        args, kwargs = args[:position], {**kwargs, "timeout": _SLICE_SECONDS}
        began, calm = now(), 0
        watch = Watch(probe, began, _PATIENCE)
        while True:
            probe.shared.set_actor(get_native_id(), False)  # our slices aren't the test's polling
            is_last = calm >= _CALM_SLICES or now() > began + timeout  # type: ignore[operator]
            if calm >= _CALM_SLICES:
                probe.log.write(Hurried())
            try:
                result = wait(*args, **kwargs)
                if is_last or not has_expired(args[0], result):
                    return result
            except Exception as error:
                if is_last or type(error).__name__ not in _GAVE_UP:
                    raise
            finally:
                probe.shared.set_actor(get_native_id())
            with probe.unobserved():
                calm = 0 if probe.shared.waiters() or watch.others_can_go_on() else calm + 1

    return around
