"""Sets the engine to work on real threads and processes."""

from collections.abc import Callable
from typing import NoReturn

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.engine.session import ProbeSession, Request
from pytest_raceprobe.execution.executor import RealExecutor
from pytest_raceprobe.execution.placement import Wish
from pytest_raceprobe.execution.subject import Subject
from pytest_raceprobe.processes.warm.starts import WarmStarts
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report.model import Entry


def trial_loop(
    workspace: Workspace,
    subject: Subject,
    settings: Settings,
    request: Request,
    on_wedged: Callable[[Entry], NoReturn],
) -> ProbeSession:
    """`on_wedged` is given the result, in another thread, if the test's own is stuck for good."""
    may_provoke = settings.jitter != "off" or bool(request.rechecks)
    is_warm = settings.warm == "all" or (bool(settings.warm) and may_provoke)
    starts = WarmStarts(workspace, subject.own_files, is_on=is_warm)
    executor = RealExecutor(
        workspace,
        subject,
        settings.timeout,
        starts,
        _wish(settings, request),
        lambda hang: on_wedged(loop.end_at(hang)),
    )
    loop: ProbeSession = ProbeSession(executor, settings, request)
    return loop


def _wish(settings: Settings, request: Request) -> Wish | None:
    if settings.isolate != "auto":
        return "all" if settings.isolate else None
    if settings.jitter == "off":
        return "replays" if request.rechecks else None
    return "provoked"
