"""The arguments of the `ranks` marker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_raceprobe import values
from pytest_raceprobe.errors import UsageError

GRID = ("world_size", "start_method", "backend")


def _backend(value: Any) -> str:
    if isinstance(value, str) and "".join(value.lower().split()) == "cuda:nccl,cpu:gloo":
        value = "cpu:gloo,cuda:nccl"
    return values.one_of("gloo", "nccl", "cpu:gloo,cuda:nccl", "auto")(value)


def _function(value: Any) -> Any:
    if not callable(value):
        raise values.BadValue("a function")
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "world_size": values.whole_number(1),
    "start_method": values.one_of("forkserver", "fork", "spawn"),
    "backend": _backend,
    "group_timeout": values.duration,
    "gpus": values.whole_number(0),
    "initializer": _function,
    "reuse": values.boolean,
}


@dataclass(frozen=True)
class RankSettings:
    """One test's `ranks` marker, with each list narrowed to one value."""

    world_size: int = 2
    start_method: str = "forkserver"
    backend: str | None = None
    group_timeout: float | None = None
    gpus: int | None = None
    initializer: Callable[..., object] | None = None
    reuse: bool = False
    names_start_method: bool = False  # then it's the default inside each rank too


def read_marker(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those in GRID come back as lists where they were given as lists."""

    def read(name: str, value: Any) -> Any:
        if name in GRID and isinstance(value, list | tuple | range):
            if not value:
                raise UsageError(f"ranks({name}=...) is an empty list, which would run nothing")
            return [read_one(name, one) for one in value]
        return read_one(name, value)

    def read_one(name: str, value: Any) -> Any:
        if value is None and name == "backend":
            return None
        return values.read(f"ranks({name}=...)", value, _PARSERS[name])

    given = values.bind_arguments("ranks", args, kwargs, list(_PARSERS))
    return {name: read(name, value) for name, value in given.items() if value is not None}
