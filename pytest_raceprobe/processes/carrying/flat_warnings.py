"""Warnings and their filters as plain data, since their classes may not survive pickling."""

import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from pytest_raceprobe.agent.session.postmortem import error_message

ClassName = tuple[str, str]  # its module, and its name there


class FlatWarning(NamedTuple):
    """One warning that was shown."""

    text: str
    classes: tuple[ClassName, ...]  # its own, and then its bases
    file: str
    line: int


class FlatFilter(NamedTuple):
    """One entry of `warnings.filters`."""

    action: str
    message: re.Pattern[str] | str | None
    category: ClassName
    module: re.Pattern[str] | str | None
    line: int


def _name(kind: type) -> ClassName:
    return kind.__module__, kind.__qualname__


def _imported(name: ClassName) -> Any:
    module = sys.modules.get(name[0])
    found = getattr(module, "__dict__", {}).get(name[1])
    return found if isinstance(found, type) else None


def flatten(warned: warnings.WarningMessage) -> FlatWarning:
    message = warned.message
    text = message if isinstance(message, str) else error_message(message)
    classes = tuple(map(_name, warned.category.__mro__))
    return FlatWarning(text, classes, warned.filename, warned.lineno)


def rebuild(flat: FlatWarning) -> warnings.WarningMessage:
    """Give it the nearest class that this process has."""
    category = next(filter(None, map(_imported, flat.classes)), Warning)
    message: Any = flat.text
    if category.__str__ is BaseException.__str__:  # else its text may need what its __init__ sets
        message = category.__new__(category, flat.text)
    return warnings.WarningMessage(message, category, flat.file, flat.line)


def _filters_in_force() -> Any:
    """Free-threaded Pythons keep them in a context variable, and others may be told to."""
    return vars(warnings)["_get_filters"]() if sys.version_info >= (3, 14) else warnings.filters


def flat_filters() -> list[FlatFilter]:
    return [
        FlatFilter(action, message, _name(kind), module, line)
        for action, message, category, module, line in _filters_in_force()
        for kind in (category if isinstance(category, tuple) else (category,))
    ]


class _ByName(type):
    """Of a class that stands for one that isn't imported, and needn't be until it warns."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _name(cls) in map(_name, other.__mro__)


def use_filters(filters: Iterable[FlatFilter]) -> None:
    def category(name: ClassName) -> Any:
        attributes = {"__module__": name[0], "__qualname__": name[1]}
        return _imported(name) or _ByName(name[1], (Warning,), attributes)

    warnings.resetwarnings()  # which also makes Python forget what it has shown
    _filters_in_force().extend(
        tuple(flat._replace(category=category(flat.category))) for flat in filters
    )
