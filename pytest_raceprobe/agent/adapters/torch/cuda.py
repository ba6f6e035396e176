"""Stalls CUDA streams."""

import sys

_FALLBACK_CLOCK_KHZ = 1_500_000


def is_in_use() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def stall_stream(seconds: float) -> bool:
    """Stall this thread's current stream on each GPU that the process has put tensors on.

    Not on the current device alone, which is GPU 0 unless set_device was called.
    """
    if not is_in_use():
        return False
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
        return False  # CUDA is broken here, and the test's own next call will say how
    return True
