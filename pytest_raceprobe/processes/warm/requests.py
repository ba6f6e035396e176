"""What a template is asked, and what it answers."""

from typing import NamedTuple


class Load(NamedTuple):
    """Asks a template to import these. It answers with its pid at once, and later with `Loaded`."""

    names: list[str]
    path: list[str]
    argv: list[str]


class Loaded(NamedTuple):
    """What a child couldn't change any more."""

    variables: set[str]  # read by the imports
    descriptors: set[int]  # kept open by them


class Fork(NamedTuple):
    """Asks a template for a child. Its descriptors come along, and last a pipe for its status."""

    command: list[str]  # as multiprocessing would have run it
    descriptors: list[int]  # the numbers that they have in the process that asks
    variables: dict[str, str | None]  # where the environment differs from the template's
    folder: str
    parent: int
    process_group: int
    blocked_signals: set[int]
    cpus: set[int]


class Forked(NamedTuple):
    """The new child, and its real parent, which only waits for it and passes its status on."""

    pid: int
    waiter: int
