"""Tells a worker that waits for its next job from an actor that is stuck."""

from collections.abc import Sequence

from pytest_raceprobe.diagnose.stacks import ThreadStack, test_frames
from pytest_raceprobe.system import source

# The standard library's functions in which a worker waits for work, by module.
_WAITS_FOR_WORK = {
    "concurrent.futures.thread": ("_worker",),
    "concurrent.futures.process": ("wait_result_broken_or_wakeup",),
    "multiprocessing.pool": ("_handle_tasks", "_handle_results", "_handle_workers"),
    "multiprocessing.queues": ("get", "_feed"),
    "multiprocessing.managers": ("serve_forever", "accepter", "serve_client"),
    "queue": ("get",),
    "socket": ("accept",),
    "socketserver": ("serve_forever",),
    "asyncio.base_events": ("run_forever",),
}
_BLOCKING = ("threading", "selectors", "multiprocessing.connection", "multiprocessing.synchronize")


def is_idle(stack: ThreadStack) -> bool:
    """Whether it stands where a library's worker waits for work, with no line of the user's."""
    frames = test_frames(stack.frames)
    if any(source.is_by_user(file) for file, _, _ in frames):
        return False
    for file, _, function in reversed(frames):
        module = source.module_name(file)
        if function in _WAITS_FOR_WORK.get(module, ()):
            return True
        if module not in _BLOCKING and function != "_run_once":
            return False
    return False


def busy(stacks: Sequence[ThreadStack]) -> list[ThreadStack]:
    return [stack for stack in stacks if not is_idle(stack)]
