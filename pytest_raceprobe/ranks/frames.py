"""Copies the frames of a rank's exception into pytest's process, where --pdb can stop in them.

The rank itself is gone by then: only pytest knows whether its failure fails the test.
"""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Mapping, Sequence
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import cloudpickle

from pytest_raceprobe.ranks.shipping import unpack_on_cpu
from pytest_raceprobe.system import source

_MOST_BYTES, _MOST_CHARACTERS = 64 * 2**20, 2000  # of one value
_MOST_FRAMES = 100


class _Value(NamedTuple):
    """A variable's value, with the text that stands for it if it can't be sent."""

    pickled: bytes
    text: str


class FrameCopy(NamedTuple):
    """One call of a rank's traceback."""

    file: str
    module: str
    function: str
    first_line: int
    line: int
    local_values: Mapping[str, _Value]
    global_values: Mapping[str, _Value]  # that its code names, which the rank may have changed


class _LeftBehind(str):
    """Stands for a value that stayed in the rank."""

    def __repr__(self) -> str:
        return f"<not copied from the rank: {self!s}>"


def copy_frames(error: BaseException) -> list[FrameCopy]:
    """In the rank. Outermost first, and without ours."""
    calls = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(source.PACKAGE_DIR)
    ]
    return [_copy(frame, line) for frame, line in calls[-_MOST_FRAMES:]]


def _copy(frame: FrameType, line: int) -> FrameCopy:
    code, known = frame.f_code, frame.f_globals
    named = {name: known[name] for name in code.co_names if name in known}
    return FrameCopy(
        code.co_filename,
        str(known.get("__name__")),
        code.co_name,
        code.co_firstlineno,
        line or code.co_firstlineno,
        {name: _pack(value) for name, value in frame.f_locals.items() if name.isidentifier()},
        {name: _pack(value) for name, value in named.items() if not _is_code(value)},
    )


def _is_code(value: object) -> bool:
    return inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value)


def _pack(value: object) -> _Value:
    pickled, text = b"", object.__repr__(value)
    with contextlib.suppress(Exception):
        text = repr(value)[:_MOST_CHARACTERS]
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(value)
    return _Value(pickled if len(pickled) <= _MOST_BYTES else b"", text)


def rebuilt_traceback(frames: Sequence[FrameCopy]) -> TracebackType | None:
    """In pytest's process."""
    inner = None
    for copy in reversed(frames):
        entry = _raise_in(copy)
        inner = TracebackType(inner, entry.tb_frame, entry.tb_lasti, copy.line)
    return inner


def _raise_in(copy: FrameCopy) -> Any:
    """Make a real frame with this place and these variables, by raising in it."""
    code = compile("\n" * (copy.line - copy.first_line) + "1 / 0", copy.file, "exec")
    code = code.replace(co_name=copy.function, co_firstlineno=copy.first_line)
    module = getattr(sys.modules.get(copy.module), "__dict__", {"__name__": copy.module})
    try:
        exec(code, module | _unpack(copy.global_values), _unpack(copy.local_values))
    except ZeroDivisionError as error:
        return error.__traceback__ and error.__traceback__.tb_next


def _unpack(values: Mapping[str, _Value]) -> dict[str, Any]:
    unpacked: dict[str, Any] = {}
    for name, value in values.items():
        try:
            unpacked[name] = unpack_on_cpu(value.pickled)
        except Exception:  # it may run any code of the value's class
            unpacked[name] = _LeftBehind(value.text)
    return unpacked
