"""Gets functions, arguments and the test's own modules to a rank that wasn't forked."""

import functools
import importlib.machinery
import importlib.util
import io
import marshal
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from types import CodeType, ModuleType
from typing import Any, NamedTuple, cast

import cloudpickle


class Compiled(NamedTuple):
    """A module as pytest loaded it: by path, with its asserts rewritten."""

    path: str
    code: bytes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Closures as cloudpickle sends them, and shared objects as multiprocessing does."""

    stand_in: Callable[[Any], Any] | None = None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if self.stand_in is not None and (other := self.stand_in(obj)) is not None:
            return other.__reduce__()
        if kind is CodeType:  # cloudpickle may drop the file name, which sites and stacks need
            return marshal.loads, (marshal.dumps(obj),)
        reducer = ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
        if reducer is None or kind.__module__ in ("builtins", "functools"):
            return super().reducer_override(obj)
        # torch would move any tensor to shared memory, where one rank's writes reach the rest.
        is_shared = getattr(getattr(obj, "_untyped_storage", obj), "is_shared", None)
        if kind.__module__.startswith("torch") and is_shared is not None and not is_shared():
            return NotImplemented
        return reducer(obj)


class Unsendable(Exception):
    """Something meant for the ranks can't be pickled."""

    def explain(self, job: Any, *, can_fork: bool) -> str:
        named = {f"args[{index}]": value for index, value in enumerate(job.args)} | dict(job.kwargs)
        culprits = (_describe(name, value) for name, value in named.items() if _fails(value))
        culprit = next(culprits, "the function or the initializer, or something that it refers to,")
        return (
            f"{culprit} can't be pickled, so it can't be sent to the ranks: {self}. Make it "
            "inside the rank, or use ranks.context for locks and queues"
            + (', or start_method="fork"' if can_fork else ", and drop reuse")
        )


def _describe(name: str, value: object) -> str:
    """Down to the attribute, where the value is a test method's instance or the like."""
    if (parts := getattr(type(value), "parts_to_send", None)) is not None:
        failing = (_describe(inner, part) for inner, part in parts(value).items() if _fails(part))
        return next(failing, name)
    for holder in value.args if isinstance(value, functools.partial) else (value,):
        for attribute, part in getattr(holder, "__dict__", {}).items():
            if _fails(part):
                owner = type(holder).__name__ + ("" if holder is not value else f" in {name}")
                return f"the attribute {attribute} (a {type(part).__name__}) of the {owner}"
    return f"{name} (a {type(value).__name__})"


def _fails(value: object) -> bool:
    try:
        pack(value)
    except Unsendable:
        return True
    except RuntimeError:
        pass  # a barrier or queue, which would have gone as the process started
    return False


def pack(value: object, stand_in: Callable[[Any], Any] | None = None) -> bytes:
    """`stand_in` is shown each object, and may return another to be sent in its place."""
    __tracebackhide__ = True
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.stand_in = stand_in
    try:
        pickler.dump(value)
    except (
        pickle.PicklingError,
        TypeError,
        AttributeError,
        ValueError,
        NotImplementedError,
    ) as error:
        raise Unsendable(error) from error
    return buffer.getvalue()


class _CpuUnpickler(pickle.Unpickler):
    """Loads every tensor onto the CPU."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module, name) != ("torch.storage", "_load_from_bytes"):
            return found
        load = sys.modules["torch"].load
        return lambda data: load(io.BytesIO(data), map_location="cpu", weights_only=False)


def unpack_on_cpu(packed: bytes) -> Any:
    """A CUDA tensor would start CUDA in pytest, and no later fork could use it."""
    return _CpuUnpickler(io.BytesIO(packed)).load()


class Parcel:
    """A forked rank finds the value itself in here. For any other it's packed while the process
    starts, the only time at which a barrier or queue can be, and unpacked once it's ready."""

    def __init__(self, value: object, packed: bytes | None = None) -> None:
        self._value, self._packed = value, packed

    def __reduce__(self) -> tuple[Any, ...]:
        __tracebackhide__ = True
        return Parcel, (None, pack(self._value))

    def open(self) -> Any:
        return self._value if self._packed is None else pickle.loads(self._packed)


class ModuleFinder:
    """Under --import-mode=importlib, a test module's name leads nowhere in a new interpreter."""

    def __init__(self, modules: Mapping[str, Compiled]) -> None:
        self._modules = modules

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        # Every Process inherits this, and a new interpreter unpickles it before its target.
        multiprocessing.current_process()._config["raceprobe_modules"] = self  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return _installed_finder, (self._modules,)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._modules:
            return importlib.util.spec_from_file_location(
                name, self._modules[name].path, loader=cast(Any, self)
            )
        member = next((known for known in self._modules if known.startswith(f"{name}.")), None)
        if member is None:
            return None
        folder = self._modules[member].path
        for _ in range(member.count(".") - name.count(".") + self.is_package(member)):
            folder = os.path.dirname(folder)
        if os.path.isfile(f"{folder}/__init__.py"):
            return importlib.util.spec_from_file_location(name, f"{folder}/__init__.py")
        others = (finder for finder in sys.meta_path if not isinstance(finder, ModuleFinder))
        found = (finder.find_spec(name, path, target) for finder in others)
        made_up = importlib.machinery.ModuleSpec(name, None, is_package=True)
        made_up.submodule_search_locations = [folder]
        return next(filter(None, found), made_up)

    def is_package(self, name: str) -> bool:
        return self._modules[name].path.endswith("__init__.py")

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(marshal.loads(self._modules[module.__name__].code), module.__dict__)


def _installed_finder(modules: Mapping[str, Compiled]) -> ModuleFinder:
    finder = ModuleFinder(modules)
    finder.install()
    return finder
