"""The one registry of every change that we make to other modules.

Patches come in sets, such as a trial's or the run's, and each set is undone as a whole. Sets may
wrap the same function, and be undone in any order.
"""

from __future__ import annotations

import sys
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Setter = Callable[[Any, str, Any], None]

# The code that our wrappers call on the test's behalf. All else that we call is our own business.
ORIGINALS: set[object] = set()
# What was to be patched or followed, and isn't in this version of its library.
missing: dict[str, None] = {}
_INHERITED = object()


class _Patch:
    """One replaced attribute."""

    __slots__ = ("around", "below", "inner", "name", "owner", "setter", "value")

    def __init__(self, owner: Any, name: str, setter: Setter = setattr) -> None:
        self.owner, self.name, self.setter = owner, name, setter
        self.inner: Any = getattr(owner, name)  # what a wrapper calls
        # Looked up on its class, a method may lose what binds it, as pybind11's do.
        self.below = vars(owner).get(name, _INHERITED) if isinstance(owner, type) else self.inner
        self.value: Any = None
        self.around: object = None


_registry: dict[tuple[int, str], list[_Patch]] = {}  # by the owner's id and the name, lowest first


def in_place() -> list[str]:
    """Name all that is patched now."""
    return [full_name(patches[0].owner, name) for (_, name), patches in list(_registry.items())]


def full_name(owner: Any, name: str) -> str:
    is_module = isinstance(owner, type(sys))
    return f"{owner.__name__ if is_module else f'{owner.__module__}.{owner.__qualname__}'}.{name}"


def locate(module: Any, path: str, *, is_optional: bool = False) -> tuple[Any, str] | None:
    """Find the owner and the name of a dotted path in a module, or note that it's missing."""
    *owners, name = path.split(".")
    owner = module
    for one in owners:
        owner = getattr(owner, one, None)
    if owner is not None and hasattr(owner, name):
        return owner, name
    if not is_optional:
        missing[f"{module.__name__}.{path}"] = None
    return None


class Patches:
    """A set of replaced attributes, undone together."""

    def __init__(self) -> None:
        self._made: list[_Patch] = []
        self._waiting: dict[str, list[Callable[[Any], None]]] = {}
        self._before: dict[str, Callable[[], None]] = {}

    def set(self, owner: object, name: str, value: object, setter: Setter = setattr) -> None:
        self._apply(_Patch(owner, name, setter), value)

    def _apply(self, patch: _Patch, value: object) -> None:
        patch.setter(patch.owner, patch.name, value)
        patch.value = value
        self._made.append(patch)
        _registry.setdefault((id(patch.owner), patch.name), []).append(patch)

    def wrap(
        self, owner: Any, name: str, around: Callable[..., Any], setter: Setter = setattr
    ) -> None:
        """Have `around(original, *args, **kwargs)` called in place of a function or method."""
        if not hasattr(owner, name):
            missing[full_name(owner, name)] = None
            return
        patch = _Patch(owner, name, setter)
        # A test's own patch, undone after ours, puts our wrapper back. Once is enough.
        if _is_wrapped(patch.inner, around):
            return
        patch.around = around
        if type(patch.inner) is FunctionType:
            ORIGINALS.add(patch.inner.__code__)
        inner = [patch.inner]  # not the patch itself, which would make garbage of them both

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(inner[0], *args, **kwargs)

        # So that pickle finds it by name.
        is_class = isinstance(owner, type)
        wrapper.__module__ = owner.__module__ if is_class else owner.__name__
        wrapper.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
        wrapper.__name__ = name
        wrapper.__dict__.update(__wrapped__=inner[0], _raceprobe_around=around, _inner=inner)
        try:
            self._apply(patch, wrapper)
        except TypeError:
            return  # a class written in C stands in for the usual one, as under gevent

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        module = sys.modules.get(name)
        if module is not None:
            patch(module)
            return
        self._watch_imports()
        self._waiting.setdefault(name, []).append(patch)

    def before_import(self, name: str, action: Callable[[], None]) -> None:
        self._watch_imports()
        self._before[name] = action

    def _watch_imports(self) -> None:
        if self not in sys.meta_path:
            # A new list, because another thread may be walking the old one.
            sys.meta_path = [self, *sys.meta_path]

    def undo(self) -> None:
        self._waiting.clear()
        self._before.clear()
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        while self._made:
            _remove(self._made.pop())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._before:
            self._before.pop(name)()
        if name not in self._waiting:
            return None
        finders = sys.meta_path  # only the later ones, since an earlier set may have asked this
        for finder in finders[finders.index(self) + 1 if self in finders else 0 :]:
            if hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    spec.loader = _NotifyingLoader(spec.loader, self._waiting)  # type: ignore[assignment]
                    return spec
        return None


def _remove(patch: _Patch) -> None:
    key = (id(patch.owner), patch.name)
    stack = _registry[key]
    stack.remove(patch)
    if not stack:
        del _registry[key]
    above = next((one for one in stack if one.below is patch.value), None) if stack else None
    if above is not None:
        above.below, above.inner = patch.below, patch.inner
        if above.around is not None:
            above.value._inner[0] = above.value.__wrapped__ = patch.inner
    elif _current(patch) is not patch.value:
        return  # the test has put something of its own there
    elif patch.below is _INHERITED:
        delattr(patch.owner, patch.name)
    else:
        patch.setter(patch.owner, patch.name, patch.below)


def _current(patch: _Patch) -> object:
    if isinstance(patch.owner, type):
        return vars(patch.owner).get(patch.name)
    return getattr(patch.owner, patch.name, None)


def _is_wrapped(function: Any, around: Callable[..., Any]) -> bool:
    while type(function) is FunctionType and "_raceprobe_around" in function.__dict__:
        if function.__dict__["_raceprobe_around"] == around:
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
