"""Reads a process's latest collectives from torch's Flight Recorder."""

from __future__ import annotations

import os as shared_os
import sys

from pytest_raceprobe.agent.adapters.torch.naming import C10D, has_group
from pytest_raceprobe.system.unpatched import os

# Flight Recorder's size, as named from torch 2.8 and before that. From 2.11 it has this default.
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_ENTRIES = "2000"


def enable() -> None:
    """Turn it on before the first group. Only C++ reads the variable, so os.environ lacks it."""
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if version < (2, 11) and not any(name in shared_os.environ for name in _RECORDER_VARIABLES):
        os.putenv(_RECORDER_VARIABLES[version < (2, 8)], _RECORDER_ENTRIES)


def dump() -> tuple[int, list[bytes]] | None:
    """Return this process's rank, and its recent collectives as JSON.

    It takes no lock that a collective holds, and sends nothing.
    """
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
        return c10d.get_rank(), [*(bytes(one()) for one in dumps if one), config]
    except Exception:
        return None  # the group is being made or destroyed by another thread
