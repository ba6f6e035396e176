"""The simplest race, a lost update, as a case for beside_frontrun.py.

Window: test_counter.py: seen = self.value
Window: test_counter.py: self.value = seen + 1
"""

import contextlib
import threading


class Counter:
    def __init__(self, guard):
        self.guard, self.value = guard, 0

    def increment(self):
        with self.guard:
            seen = self.value
            self.value = seen + 1


def run(guard):
    counter = Counter(guard)
    threads = [threading.Thread(target=counter.increment) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counter.value == 2


def test_racy():
    run(contextlib.nullcontext())


def test_fixed():
    run(threading.Lock())
