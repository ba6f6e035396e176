"""Makes an actor of each thread that the test starts, and records what it raises."""

from __future__ import annotations

import sys

from pytest_raceprobe.agent.adapters import workers
from pytest_raceprobe.agent.session import postmortem, state
from pytest_raceprobe.agent.session.actors import function_name
from pytest_raceprobe.agent.session.participant import call_as_test

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.host import Host


def install(host: Host) -> None:
    host.wrap("threading", "Thread.start", _around_thread_start)
    host.wrap("threading", "Thread._bootstrap_inner", _around_thread)
    host.wrap("threading", "excepthook", around_thread_error)
    host.wrap("_thread", "start_new_thread", _around_raw_thread)


def around_thread_error(original: Callable[[Any], None], args: Any) -> None:
    if args.exc_value is not None:
        postmortem.record_error(args.exc_value, "thread")
    original(args)


def _around_thread_start(start: Callable[[Any], None], thread: Any) -> None:
    __tracebackhide__ = True
    probe = state.probe_of_this_thread()
    if probe is not None:
        target, is_pool = workers.target_name(thread)
        name = f"{probe.process}/{target}"
        actor = (probe.namer.shared if is_pool else probe.namer.numbered)(name)
        probe.starting[id(thread)] = probe.as_rank(actor, workers.rank_of_thread(thread))
    state.start_in_python(start, thread)


def _around_thread(bootstrap: Callable[[Any], None], thread: Any) -> None:
    probe = state.probe
    if probe is None:
        bootstrap(thread)
    else:
        actor = probe.starting.pop(id(thread), None)
        probe.run_thread(actor, lambda: bootstrap(thread), id(thread))


def _around_raw_thread(start: Callable[..., int], *args: Any) -> Any:
    probe = state.probe_of_this_thread()
    if probe is None or len(args) < 2 or not callable(args[0]):
        return state.start_in_python(start, *args)
    function = args[0]
    actor = probe.namer.numbered(f"{probe.process}/{function_name(function)}")

    def run(*args: Any, **kwargs: Any) -> None:
        def traced() -> None:
            probe.trace_this_thread()
            call_as_test(function, args, kwargs)

        try:
            probe.run_thread(actor, traced)
        except SystemExit:
            raise
        except BaseException as error:
            _report_unraisable(error, function)

    return state.start_in_python(start, run, *args[1:])


def _report_unraisable(error: BaseException, function: object) -> None:
    """Report a raw thread's exception as CPython does, which would name our wrapper."""
    details: Any = next(
        kind for kind in tuple.__subclasses__() if kind.__name__ == "UnraisableHookArgs"
    )
    words = "Exception ignored in thread started by"
    origin = (f"{words} {function!r}", None) if sys.version_info >= (3, 13) else (words, function)
    sys.unraisablehook(details((type(error), error, error.__traceback__, *origin)))
