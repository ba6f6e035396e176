"""A set of progress bars changes size while another thread walks it.

A disabled bar joins the set of all bars under the lock, and then looks for a free
position and leaves the set without it. The walk raises RuntimeError if another
thread's bar has joined or left meanwhile.

Source: tqdm/tqdm#700 (fix: tqdm/tqdm#754)
Racy: tqdm==4.32.1
Fixed: tqdm==4.32.2
Window: _tqdm.py: positions = set(abs(inst.pos) for inst in cls._instances
Window: _tqdm.py: if inst is not instance and hasattr(inst, "pos"))
Window: _tqdm.py: self.pos = self._get_free_pos(self)
Window: _tqdm.py: cls._instances.add(instance)
Window: _tqdm.py: self._instances.remove(self)
Window: _weakrefset.py: for itemref in self.data:
Window: _weakrefset.py: yield item
Window: _weakrefset.py: self.data.add(ref(item, self._remove))
Window: _weakrefset.py: self.data.remove(ref(item))
Forced by: two delays: one thread inside its walk until the other has joined the set, and the other before it leaves the set again.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
from tqdm import tqdm


@pytest.fixture(autouse=True)
def quiet_bars(monkeypatch):
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    tqdm(disable=True)  # the first bar makes the lock and the set


def total(numbers):
    return sum(tqdm(numbers, disable=True))


def run():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(total, [range(3), range(4)])) == [3, 6]


def test_racy():
    run()


def test_fixed():
    run()
