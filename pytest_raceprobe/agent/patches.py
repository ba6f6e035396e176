"""Changes to other modules that last for one trial."""

from __future__ import annotations

import sys
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The code that our wrappers call on the test's behalf. All else that we call is our own business.
ORIGINALS: set[object] = set()
_INHERITED = object()


class Patches:
    """A set of replaced attributes, undone together."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []
        self._waiting: dict[str, list[Callable[[Any], None]]] = {}

    def set(self, owner: object, name: str, value: object) -> None:
        # Looked up on its class, a method may lose what binds it, as pybind11's do.
        is_class = isinstance(owner, type)
        original = vars(owner).get(name, _INHERITED) if is_class else getattr(owner, name)
        setattr(owner, name, value)
        self._made.append((owner, name, original, value))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Have `around(original, *args, **kwargs)` called in place of a function or method."""
        original = getattr(owner, name, None)
        # A test's own patch, undone after ours, puts our wrapper back. Once is enough.
        if original is None or _is_wrapped(original, around):
            return

        ORIGINALS.add(getattr(original, "__code__", None))

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(original, *args, **kwargs)

        # So that pickle finds it by name.
        is_class = isinstance(owner, type)
        wrapper.__module__ = owner.__module__ if is_class else owner.__name__
        wrapper.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
        wrapper.__name__ = name
        wrapper.__dict__.update(__wrapped__=original, _raceprobe_around=around)
        try:
            self.set(owner, name, wrapper)
        except TypeError:
            return  # a class written in C stands in for the usual one, as under gevent

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        module = sys.modules.get(name)
        if module is not None:
            patch(module)
            return
        if self not in sys.meta_path:
            # A new list, because another thread may be walking the old one.
            sys.meta_path = [self, *sys.meta_path]
        self._waiting.setdefault(name, []).append(patch)

    def undo(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        while self._made:
            owner, name, original, value = self._made.pop()
            if getattr(owner, name, None) is not value:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    spec.loader = _NotifyingLoader(spec.loader, self._waiting)  # type: ignore[assignment]
                    return spec
        return None


def _is_wrapped(function: Any, around: Callable[..., Any]) -> bool:
    while type(function) is FunctionType and "_raceprobe_around" in function.__dict__:
        if function.__dict__["_raceprobe_around"] is around:
            return True
        function = function.__dict__["__wrapped__"]
    return False


class _NotifyingLoader:
    """Loads a module as its own loader would, and then patches it."""

    def __init__(self, loader: Any, waiting: dict[str, list[Callable[[Any], None]]]) -> None:
        self._loader, self._waiting = loader, waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in self._waiting.pop(module.__spec__.name, ()):
            patch(module)
