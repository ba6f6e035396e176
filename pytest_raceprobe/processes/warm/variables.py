"""Which environment variables an interpreter has read by the end of its imports."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Reads by native code can't be watched. These are the interpreter's, the loader's and libc's, and
# the families that a trace of getenv showed in importing torch 2.13 and NumPy 2.4.
_NATIVE_PREFIXES = (
    *("PYTHON", "LD_", "GLIBC_", "MALLOC_", "LC_", "LANG", "TZ", "COV_CORE_", "COVERAGE_"),
    *("OMP_", "GOMP_", "KMP_", "MKL", "OPENBLAS_", "GOTO_", "DNNL_", "ONEDNN_", "NPY_", "NUMPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_"),
)
# Within those, what's read only as a group is made or a folder is needed.
_LATER_PREFIXES = ("TORCH_NCCL_", "TORCH_FR_", "TORCH_HOME", "TORCH_EXTENSIONS_DIR")


@contextlib.contextmanager
def watching(on_read: Callable[[str], object]) -> Iterator[None]:
    kind: Any = type(os.environ)
    original = kind.__getitem__

    def watched(environment: Any, name: Any) -> Any:
        on_read(os.fsdecode(name))
        return original(environment, name)

    kind.__getitem__ = watched
    try:
        yield
    finally:
        kind.__getitem__ = original


def changed(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in before.items() ^ after.items()})


def too_late(names: Collection[str], read: Collection[str]) -> list[str]:
    """Those that it's no use setting in an interpreter whose Python code has read `read`."""
    return [name for name in names if name in read or _is_native(name)]


def _is_native(name: str) -> bool:
    return name.startswith(_NATIVE_PREFIXES) and not name.startswith(_LATER_PREFIXES)
