"""The failure that a test is probed for."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Matching:
    """Any failure that has this pattern in its `ExceptionType: message`."""

    pattern: re.Pattern[str]

    @property
    def text(self) -> str:
        return self.pattern.pattern


@dataclass(frozen=True)
class AsSeen:
    """The failure that another run had, such as CI's."""

    text: str
    kind: str = "error"  # or "hang" or "crash", which have no exception
    name: str = ""  # the exception's type, without its module
    message: str = ""
    place: tuple[str, int] | None = None  # its innermost line of the project's own, as it is here


@dataclass(frozen=True)
class SameFinding:
    """A finding that this run has had, and that is looked for again in another process."""

    text: str
    id: str


Sought = Matching | AsSeen | SameFinding
