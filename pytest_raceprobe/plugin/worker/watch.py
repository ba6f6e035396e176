"""What a worker is asked about the tests that it runs first, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal[
    "variable",
    "global",
    "patch",
    "import",
    "cache",
    "thread",
    "child",
    "group",
    "folder",
    "setting",
]
Place = tuple[str, int, str]  # file, line and function


@dataclass(frozen=True)
class Watch:
    """What to look at, and what to do about it."""

    # Which tests leave anything; or what they leave in the project's objects, or in any.
    scope: Literal["tests", "own", "libraries"] = "tests"
    undo: frozenset[str] = frozenset()  # the names of leftovers, to undo before the probed test
    trace: frozenset[str] = frozenset()  # the parts whose changes are to be given their lines


@dataclass(frozen=True)
class Leftover:
    """One thing that the tests have left changed."""

    kind: Kind
    name: str
    part: str  # the name of what holds it
    test: str = ""
    place: Place | None = None
    via: Place | None = None  # the line of the test's own file, if `place` is in another


@dataclass(frozen=True)
class Left:
    """The answer."""

    untidy: Mapping[str, Sequence[str]] = field(default_factory=dict)  # names, by the test's id
    leftovers: tuple[Leftover, ...] = ()
    new_files: Mapping[str, str] = field(default_factory=dict)  # the id of the test that made each
    running: str = ""  # the earlier test that has begun, until they have all ended
