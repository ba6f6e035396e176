"""A named tuple that costs no import, for the types that a natural trial's children need."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:

    class _WithFields(type):
        """Turns a class's annotations into the fields of a tuple."""

        def __new__(cls, name, bases, members):
            names = tuple(members.get("__annotations__", ()))
            for index, field in enumerate(names):
                members[field] = property(lambda self, index=index: self[index])
            members |= {"__slots__": (), "__match_args__": names, "_fields": names}
            return super().__new__(cls, name, bases, members)

    class Record(tuple, metaclass=_WithFields):
        """`typing` would bring a dozen modules into a process whose test may look at those."""

        def __new__(cls, *values):
            if len(values) != len(cls._fields):
                raise TypeError(f"{cls.__name__} takes {cls._fields}, not {values!r}")
            return tuple.__new__(cls, values)

        def _replace(self, **changes):
            return type(self)(*map(changes.get, self._fields, self))


__all__ = ["Record"]
