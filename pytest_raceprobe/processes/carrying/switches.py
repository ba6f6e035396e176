"""The settings that hold for a whole process, and that no module's variables show."""

import contextlib
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

THREADS = "torch's number of threads"


class Switch(NamedTuple):
    """One setting. Its functions take its module, which is never imported for their sake."""

    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _by_functions(module: str, reader: str, writer: str) -> Switch:
    read, write = attrgetter(reader), attrgetter(writer)
    return Switch(module, lambda owner: read(owner)(), lambda owner, value: write(owner)(value))


def _by_keywords(module: str, reader: str, writer: str) -> Switch:
    switch = _by_functions(module, reader, writer)
    return switch._replace(write=lambda owner, value: getattr(owner, writer)(**value))


def _by_attribute(module: str, path: str) -> Switch:
    holder, _, name = path.rpartition(".")
    return Switch(
        module, attrgetter(path), lambda owner, new: setattr(attrgetter(holder)(owner), name, new)
    )


def _of_decimal_context(name: str) -> Switch:
    return Switch(
        "decimal",
        lambda decimal: getattr(decimal.getcontext(), name),
        lambda decimal, value: setattr(decimal.getcontext(), name, value),
    )


def _default_device(torch: Any) -> Any:
    """torch.get_default_device() would start CUDA, to learn the device's index."""
    return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)


def _set_inference_mode(torch: Any, is_on: bool) -> None:
    _entered_modes.append(torch.inference_mode(is_on))
    _entered_modes[-1].__enter__()


def _autocast(device: str) -> Switch:
    def write(torch: Any, value: tuple[bool, Any]) -> None:
        torch.set_autocast_enabled(device, value[0])
        torch.set_autocast_dtype(device, value[1])

    return Switch(
        "torch",
        lambda torch: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)),
        write,
    )


_entered_modes: list[Any] = []  # each lasts as long as its object
_TORCH_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32"),
    *("cuda.matmul.allow_tf32", "mkldnn.enabled", "mkldnn.deterministic"),
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")

SWITCHES: dict[str, Switch] = {
    "the recursion limit": _by_functions("sys", "getrecursionlimit", "setrecursionlimit"),
    "the default timeout of sockets": _by_functions(
        "socket", "getdefaulttimeout", "setdefaulttimeout"
    ),
    "the locale": Switch(
        "locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, value: locale.setlocale(locale.LC_ALL, value),
    ),
    **{f"decimal.getcontext().{name}": _of_decimal_context(name) for name in ("prec", "rounding")},
    "NumPy's handling of floating-point errors": _by_keywords("numpy", "geterr", "seterr"),
    "NumPy's print options": _by_keywords("numpy", "get_printoptions", "set_printoptions"),
    "torch's default dtype": _by_functions("torch", "get_default_dtype", "set_default_dtype"),
    "torch's default device": Switch(
        "torch", _default_device, lambda torch, device: torch.set_default_device(device)
    ),
    "torch's inference mode": Switch(
        "torch", lambda torch: torch.is_inference_mode_enabled(), _set_inference_mode
    ),
    "torch's grad mode": _by_functions("torch", "is_grad_enabled", "set_grad_enabled"),
    THREADS: _by_functions("torch", "get_num_threads", "set_num_threads"),
    "torch's use of deterministic algorithms": _by_functions(
        "torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"
    ),
    "torch's anomaly detection": _by_functions(
        "torch", "is_anomaly_enabled", "set_anomaly_enabled"
    ),
    "torch's repeating of warnings": _by_functions(
        "torch", "is_warn_always_enabled", "set_warn_always"
    ),
    "torch's precision of float32 matmuls": _by_functions(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
    "torch's sharing strategy": _by_functions(
        "torch", "multiprocessing.get_sharing_strategy", "multiprocessing.set_sharing_strategy"
    ),
    **{f"torch's autocast on {device}": _autocast(device) for device in ("cpu", "cuda")},
    **{
        f"torch.backends.{flag}": _by_attribute("torch", f"backends.{flag}")
        for flag in _TORCH_FLAGS
    },
    **{
        f"torch's {kernel} attention": _by_functions(
            "torch", f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp"
        )
        for kernel in _ATTENTION_KERNELS
    },
}


def read_all() -> dict[str, Any]:
    """Read those whose modules are imported, in a version that has them."""
    values = {}
    for name, switch in SWITCHES.items():
        if (module := sys.modules.get(switch.module)) is not None:
            with contextlib.suppress(Exception):
                values[name] = switch.read(module)
    return values


def read(name: str) -> Any:
    return SWITCHES[name].read(sys.modules[SWITCHES[name].module])


def write(name: str, value: Any) -> None:
    """Only if it differs, since some writers do more than their readers show."""
    if read(name) != value:
        SWITCHES[name].write(sys.modules[SWITCHES[name].module], value)
