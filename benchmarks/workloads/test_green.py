"""A green suite whose time is all pytest's own, so that any cost for each test shows."""

import pytest


@pytest.mark.parametrize("number", range(2000))
def test_empty(number):
    pass
