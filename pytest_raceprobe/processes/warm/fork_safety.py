"""What a fork costs, and what it does to torch and NumPy. Neither is imported here."""

import contextlib
import ctypes
import gc
import os
import sys

from pytest_raceprobe.agent.adapters.torch import cuda as torchs_cuda
from pytest_raceprobe.agent.conditions import random_seed
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.processes.forking import fork
from pytest_raceprobe.system import kernel

_MADV_COLLAPSE = 25  # Linux 6.1
# To move a snapshot's memory is to stop sharing it with pytest, and a data set is in large spans.
_MOST_MOVED = 1 << 30


def get_ready_to_fork() -> None:
    gc.freeze()  # or each child's first collection would copy every page
    # In huge pages, a heap that holds torch takes a third of the time to fork and to let go of.
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    room = _MOST_MOVED
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, access, _, _, inode, *_ in map(bytes.split, maps.readlines()):
            if (access, inode) == (b"rw-p", b"0"):
                start, end = (int(address, 16) for address in span.split(b"-"))
                if end - start < room and not madvise(start, end - start, _MADV_COLLAPSE):
                    room -= end - start


def reseed() -> None:
    """Forks of one interpreter would all draw the same numbers. `random` sees to itself."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    random_seed.seed_again()


def is_built_for_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda._is_compiled())


def fork_breaks_cuda() -> bool:
    """Even counting devices can start the driver, which torch lets on only in a forked child."""
    if kernel.has_started_a_gpu_driver() or torchs_cuda.has_started():
        return True
    if not is_built_for_cuda():
        return False
    with state.probe.unobserved() if state.probe else contextlib.nullcontext():
        pid = fork()
        if pid == 0:
            os._exit(int(sys.modules["torch.cuda"]._is_in_bad_fork()))
    return os.waitpid(pid, 0)[1] != 0
