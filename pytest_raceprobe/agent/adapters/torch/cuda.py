"""Tells whether a process uses a GPU, and stalls its streams."""

import sys

from pytest_raceprobe.system import kernel

_FALLBACK_CLOCK_KHZ = 1_500_000


def has_started() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def _gpus_with_tensors() -> list[int]:
    cuda = sys.modules["torch.cuda"]
    return [index for index in range(cuda.device_count()) if cuda.memory_reserved(index)]


def is_in_use() -> bool:
    """An optimizer starts CUDA wherever there is any, also if all its tensors are on the CPU."""
    try:
        return has_started() and bool(_gpus_with_tensors())
    except (RuntimeError, AttributeError):
        return True


def may_be_waited_for() -> bool:
    """Whether this process may have work on a GPU, through torch or another library."""
    has_other_library = not {"cupy", "jax", "numba.cuda", "tensorflow"}.isdisjoint(sys.modules)
    return is_in_use() or (has_other_library and kernel.has_started_a_gpu_driver())


def stall_stream(seconds: float) -> bool:
    """Stall this thread's current stream on each GPU that the process has put tensors on.

    Not on the current device alone, which is GPU 0 unless set_device was called.
    """
    if not has_started():
        return False
    cuda = sys.modules["torch.cuda"]

    def stall() -> None:
        # A stall inside a graph capture would be replayed with the graph for ever after.
        if not cuda.is_current_stream_capturing():
            properties = cuda.get_device_properties(cuda.current_device())
            kilohertz = getattr(properties, "clock_rate", 0) or _FALLBACK_CLOCK_KHZ
            cuda._sleep(int(seconds * 1000 * kilohertz))

    try:
        used = _gpus_with_tensors() if hasattr(cuda, "device_count") else []
        for index in used:
            with cuda.device(index):
                stall()
        if not used:
            stall()
    except RuntimeError:
        return False  # CUDA is broken here, and the test's own next call will say how
    return True
