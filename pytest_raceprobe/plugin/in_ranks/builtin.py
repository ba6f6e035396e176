"""pytest's `monkeypatch` and `subtests`, as each rank sets them up. `internals` has the others."""

import contextlib
import unittest
from collections.abc import Iterator
from typing import Any

import pytest


def monkeypatch() -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patch:
        yield patch


class Subtests:
    """A failure ends the rank at once, since its next collective might not match its peers'."""

    @contextlib.contextmanager
    def test(self, msg: str | None = None, **kwargs: Any) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest):
            return
        except (Exception, pytest.fail.Exception) as error:
            details = [*filter(None, [msg]), *(f"{key}={value!r}" for key, value in kwargs.items())]
            error.add_note(f"in the subtest {', '.join(details)}".rstrip())
            raise
