"""All that the agent knows of torch. It uses torch only where the test has imported it."""

from __future__ import annotations

import os
import sys
from types import FunctionType

from pytest_raceprobe.agent.patches import ORIGINALS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from pytest_raceprobe.agent.patches import Patches

C10D = "torch.distributed.distributed_c10d"
# Where threads that C++ started enter Python: module, path to the function, and the actor's name.
_ENTRY_POINTS = (
    ("torch.distributed.rpc.internal", "_run_function", "rpc"),
    ("torch.autograd.function", "BackwardCFunction.apply", "autograd"),
)
_FALLBACK_CLOCK_KHZ = 1_500_000
# Flight Recorder's size, as named from torch 2.8 and before that. From 2.11 it has this default.
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_ENTRIES = "2000"


def thread_role(frame: FrameType) -> str | None:
    while frame.f_back is not None:
        frame = frame.f_back
    module = frame.f_globals.get("__name__")
    return next((role for home, _, role in _ENTRY_POINTS if home == module), None)


def _trampoline(*args: Any, **kwargs: Any) -> Any:
    target: Any = "TARGET"
    return target(*args, **kwargs)


def enter_native_threads(patches: Patches, enter: Callable[[str, Callable[[], Any]], Any]) -> None:
    """Route each entry point through `enter`. C++ holds the function, so its code is swapped."""

    def patch(function: Any, path: str, role: str) -> None:
        for name in path.split("."):
            function = getattr(function, name, None)
        if not isinstance(function, FunctionType) or function.__closure__:
            return
        original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )

        ORIGINALS.add(original.__code__)

        def target(*args: Any, **kwargs: Any) -> Any:
            return enter(role, lambda: original(*args, **kwargs))

        template = _trampoline.__code__
        constants = tuple(target if value == "TARGET" else value for value in template.co_consts)
        patches.set(function, "__code__", template.replace(co_consts=constants))

    for module, path, role in _ENTRY_POINTS:
        patches.when_imported(module, lambda found, p=path, r=role: patch(found, p, r))  # type: ignore[misc]


def cuda_in_use() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def stall_stream(seconds: float) -> None:
    cuda = sys.modules["torch.cuda"]
    try:
        # A stall inside a graph capture would be replayed with the graph for ever after.
        if not cuda.is_current_stream_capturing():
            properties = cuda.get_device_properties(cuda.current_device())
            kilohertz = getattr(properties, "clock_rate", 0) or _FALLBACK_CLOCK_KHZ
            cuda._sleep(int(seconds * 1000 * kilohertz))
    except RuntimeError:
        return  # CUDA is broken here, and the test's own next call will say how


def has_group() -> bool:
    is_initialized = getattr(sys.modules.get(C10D), "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


def group_of_call(frame: FrameType) -> str | None:
    """Of a collective in c10d. None if this rank is no member, so that the call does nothing."""
    group = frame.f_locals.get("group")
    if group is None or group is sys.modules[C10D].GroupMember.WORLD:
        return "default"
    return getattr(group, "group_name", None)


def enable_flight_recorder() -> None:
    """Before the first group. Only C++ reads the variable, so os.environ needn't show it."""
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if version < (2, 11) and not any(name in os.environ for name in _RECORDER_VARIABLES):
        os.putenv(_RECORDER_VARIABLES[version < (2, 8)], _RECORDER_ENTRIES)


def flight_record() -> tuple[int, list[bytes]] | None:
    """This process's rank and its recent collectives, as Flight Recorder's JSON. Takes no lock
    that a collective holds, and sends nothing."""
    try:
        if not has_group():
            return None
        native = sys.modules["torch"]._C._distributed_c10d
        dumps = [
            getattr(native, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
        ]
        c10d = sys.modules[C10D]
        # gloo leaves its groups' members out of the dump.
        members = {
            name: {"ranks": str(list(c10d._world.pg_group_ranks[group]))}
            for group, name in c10d._world.pg_names.items()
        }
        config = sys.modules["json"].dumps({"pg_config": members}).encode()
        return c10d.get_rank(), [*(bytes(dump()) for dump in dumps if dump), config]
    except Exception:
        return None  # the group is being made or destroyed by another thread
