"""The ways in which the soak's ranks go wrong, and on which trials.

Apart from the test module, so that a spawned rank needn't import pytest to run one.
"""

import ctypes
import os
import resource
import signal
import time

KIND_OF_FAULT = {
    "error": "error",
    "ignored SIGTERM": "error",
    "segfault": "crash",
    "SIGKILL": "crash",
    "SIGSTOP": "hang",
    "hang": "hang",
}

# Some faults are neighbours, so that what one leaves behind meets the next as well as a pass.
# The slow ones come once a cycle.
CYCLE = 50
FAULT_AT = {
    2: "error",
    4: "segfault",
    5: "SIGKILL",
    7: "hang",
    9: "SIGSTOP",
    11: "ignored SIGTERM",
    12: "error",
    25: "SIGKILL",
    33: "segfault",
    41: "error",
}


def fault_of(trial):
    return FAULT_AT.get(trial % CYCLE)


def run_rank(rank, trial, fault, everyone_ready):
    is_victim = rank == trial // CYCLE % 2
    if fault == "ignored SIGTERM" and not is_victim:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        everyone_ready.wait()
        time.sleep(600)
    else:
        everyone_ready.wait()
        if is_victim:
            strike(fault)


def strike(fault):
    match fault:
        case "error":
            raise ValueError("planned error")
        case "ignored SIGTERM":
            raise RuntimeError("planned error beside a rank that ignores SIGTERM")
        case "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        case "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        case "SIGSTOP":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "hang":
            time.sleep(600)
