"""A copy of psutil that sees the real system, whatever the test has mocked or faked."""

import importlib.util
import io
import sys
from typing import TYPE_CHECKING, Any

from pytest_raceprobe.system.unpatched import os

_NAME = "_raceprobe_psutil"


def _load() -> Any:
    found = importlib.util.find_spec("psutil")
    spec = found and importlib.util.spec_from_file_location(_NAME, found.origin)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'psutil'", name="psutil")
    package = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    # Out of sys.modules, where pyfakefs would find them.
    for name in [name for name in sys.modules.copy() if name.startswith(_NAME)]:
        vars(sys.modules.pop(name)).update(os=os, open=io.open, get_procfs_path=lambda: "/proc")
    return package


if TYPE_CHECKING:
    import psutil
else:
    psutil = _load()

__all__ = ["psutil"]
