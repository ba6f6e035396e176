"""Changes to this process's environment variables."""

import contextlib
import os
from collections.abc import Iterator, Mapping

Changes = Mapping[str, str | None]  # None takes a variable away


def apply(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def changes_to(env: Mapping[str, str]) -> Changes:
    """Those that make `env` the whole environment."""
    return {name: env.get(name) for name, _ in dict(os.environ).items() ^ env.items()}


@contextlib.contextmanager
def changed(changes: Changes) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


def replaced(env: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    return changed(changes_to(env))
