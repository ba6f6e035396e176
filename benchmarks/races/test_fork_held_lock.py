"""A process forks while another of its threads holds a lock.

The child gets the lock in its held state, but not the thread that would release
it, so its first use of the lock would block for ever.

Source: getsentry/sentry-python#6159
Start method: os.fork
Window: test_fork_held_lock.py: with self.lock:
Window: test_fork_held_lock.py: self.counts[name] = self.counts.get(name, 0) + 1
Window: test_fork_held_lock.py: pid = os.fork()
Forced by: holding the monitor inside `with self.lock` until the fork.
"""

import os
import threading

DEADLOCKED = 3


class Metrics:
    def __init__(self):
        self.reset()

    def reset(self):
        self.lock = threading.Lock()
        self.counts = {}

    def count(self, name):
        with self.lock:
            self.counts[name] = self.counts.get(name, 0) + 1


def monitor(metrics):
    for name in ("cpu", "memory", "disk"):
        metrics.count(name)


def worker(metrics, reset):
    if reset:
        metrics.reset()
    # The child has one thread, so a held lock stays held: no need to wait and see.
    if metrics.lock.locked():
        return DEADLOCKED
    metrics.count("requests")
    return 0


def run(reset):
    metrics = Metrics()
    thread = threading.Thread(target=monitor, args=(metrics,), daemon=True)
    thread.start()
    pid = os.fork()
    if pid == 0:
        code = 1
        try:
            code = worker(metrics, reset)
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    thread.join(20)
    assert code != DEADLOCKED, "the child inherited a lock that nobody will release"
    assert code == 0


def test_racy():
    run(reset=False)


def test_fixed():
    run(reset=True)
