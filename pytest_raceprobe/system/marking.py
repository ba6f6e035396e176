"""Marks all that a trial starts, in a way that survives an emptied environment and a lost parent.

The mark is the soft limit on file locks. Every process inherits it, anybody can read it, and Linux
hasn't enforced it since 2.4.
"""

from __future__ import annotations

import sys
from binascii import crc32

from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.unpatched import os

LINE_IN_PROC = b"Max file locks"
_LOCKS = 10  # RLIMIT_LOCKS, for which Python has no name
_EPOCH_BITS = 30

# Out of sys.modules again, since a test may look at what its children have imported.
_resource = sys.modules.get("resource") or sys.modules.pop(__import__("resource").__name__)
_limit_of = vars(_resource).get("prlimit") if kernel.IS_AVAILABLE else None


def for_trial(root: str, epoch: int) -> int:
    """Make the mark of one trial of the run whose folder is `root`."""
    return (crc32(os.fsencode(root)) << _EPOCH_BITS) + epoch % (1 << _EPOCH_BITS)


def is_marked(pid: int, root: str, epoch: int | None) -> bool:
    """Whether that trial started this process, or with no `epoch`, any trial of the run."""
    try:
        mark: int = _limit_of(pid, _LOCKS)[0] if _limit_of else 0
    except (OSError, ValueError):
        return False
    return mark == for_trial(root, mark if epoch is None else epoch)


def put(mark: int | None) -> int | None:
    """Mark this process, and return the mark that it had. None if the system refuses."""
    try:
        if _limit_of is None or mark is None:
            return None
        earlier, most = _limit_of(0, _LOCKS)
        _limit_of(0, _LOCKS, (mark, most))
    except (OSError, ValueError):
        return None
    return int(earlier)
