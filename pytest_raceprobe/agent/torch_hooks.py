"""All that the agent knows of torch. It uses torch only where the test has imported it."""

from __future__ import annotations

import os
import sys
from types import FunctionType

from pytest_raceprobe.agent.patches import ORIGINALS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import FrameType
    from typing import Any

    from pytest_raceprobe.agent.patches import Patches

C10D = "torch.distributed.distributed_c10d"
# Where threads that C++ started enter Python: module, path to the function, and the actor's name.
_ENTRY_POINTS = (
    ("torch.distributed.rpc.internal", "_run_function", "rpc"),
    ("torch.autograd.function", "BackwardCFunction.apply", "autograd"),
    ("torch.autograd.function", "BackwardCFunction.apply_boxed", "autograd"),  # a compiled one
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


def hide_from_compiler(patches: Patches, callbacks: Iterable[Any]) -> None:
    """Keep torch.compile from compiling our callbacks, or anything that they call.

    It takes each frame that starts while it's on, and a tracer's starts before the test's own.
    """
    codes = [callback.__code__ for callback in callbacks]

    def hide(torch: Any) -> None:
        frames: Any = getattr(getattr(getattr(torch, "_C", None), "_dynamo", None), "eval_frame", 0)
        for code in codes:
            if hasattr(frames, "set_code_exec_strategy"):
                skip = frames._FrameAction.SKIP
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
            elif hasattr(frames, "skip_code"):  # before torch 2.7
                frames.skip_code(code)

    patches.when_imported("torch", hide)


def cuda_in_use() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def stall_stream(seconds: float) -> None:
    """Stall this thread's current stream on each GPU that the process has put tensors on.

    Not on the current device alone, which is GPU 0 unless set_device was called.
    """
    cuda = sys.modules["torch.cuda"]

    def stall() -> None:
        # A stall inside a graph capture would be replayed with the graph for ever after.
        if not cuda.is_current_stream_capturing():
            properties = cuda.get_device_properties(cuda.current_device())
            kilohertz = getattr(properties, "clock_rate", 0) or _FALLBACK_CLOCK_KHZ
            cuda._sleep(int(seconds * 1000 * kilohertz))

    try:
        count = cuda.device_count() if hasattr(cuda, "device_count") else 0
        used = [index for index in range(count) if cuda.memory_reserved(index)]
        for index in used:
            with cuda.device(index):
                stall()
        if not used:
            stall()
    except RuntimeError:
        return  # CUDA is broken here, and the test's own next call will say how


def has_group() -> bool:
    is_initialized = getattr(sys.modules.get(C10D), "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


def gloo_group_of_call(frame: FrameType, tensor: Any) -> str | None:
    """Name the group of a collective in c10d, if this rank is a member and gloo carries it."""
    c10d = sys.modules[C10D]
    world, group = c10d.GroupMember.WORLD, frame.f_locals.get("group")
    group = world if group is None else group
    try:
        is_gloo = group._get_backend(tensor.device).name() == "gloo"
    except (AttributeError, RuntimeError):
        return None  # no member, or no backend for that device
    return None if not is_gloo else "default" if group is world else str(group.group_name)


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
