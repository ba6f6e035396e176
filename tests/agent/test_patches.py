"""Undoing a patch leaves its owner as it was."""

from functools import partialmethod

import pytest

from pytest_raceprobe.system.patches import Patches


@pytest.mark.parametrize("name", ["plain", "static", "of_class", "partial", "inherited"])
def test_a_class_gets_back_what_it_held(name):
    class Base:
        def inherited(self): ...

    class Owner(Base):
        def plain(self): ...

        static = staticmethod(print)
        of_class = classmethod(print)
        partial = partialmethod(plain)

    before, patches = dict(vars(Owner)), Patches()
    patches.wrap(Owner, name, lambda original, *args: "ours")
    assert getattr(Owner(), name)() == "ours"
    patches.undo()
    assert dict(vars(Owner)) == before
