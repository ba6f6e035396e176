"""Lost update under a file lock whose file is deleted on release.

A process that was already waiting gets the lock on the deleted file, while the
next to arrive makes a new file and locks that. It takes two delays at once: one
to leave a waiter on the old file, and one to keep it inside until that arrival.

Source: tox-dev/filelock#574 (also wolph/portalocker#115)
Start method: fork
Window: test_flock_unlink.py: with open(path, "a") as file:
Window: test_flock_unlink.py: fcntl.flock(file, fcntl.LOCK_EX)
Window: test_flock_unlink.py: path.unlink(missing_ok=True)
Window: test_flock_unlink.py: seen = total.value
Window: test_flock_unlink.py: total.value = seen + 1
Forced by: two delays: each process before `total.value = seen + 1`, the parent first.
"""

import contextlib
import fcntl
import hashlib
import multiprocessing

ctx = multiprocessing.get_context("fork")


@contextlib.contextmanager
def file_lock(path, tidy):
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if tidy:
                path.unlink(missing_ok=True)


def record(total, path, tidy):
    with file_lock(path, tidy):
        seen = total.value
        total.value = seen + 1


def run(path, tidy):
    total = ctx.RawValue("i", 0)
    helper = ctx.Process(target=record, args=(total, path, tidy), daemon=True)
    helper.start()
    try:
        record(total, path, tidy)
        hashlib.pbkdf2_hmac("sha256", b"next", b"job", 20_000)
        record(total, path, tidy)
        helper.join(20)
        assert helper.exitcode == 0
    finally:
        helper.kill()
        helper.join()
    assert total.value == 3


def test_racy(tmp_path):
    run(tmp_path / "total.lock", tidy=True)


def test_fixed(tmp_path):
    run(tmp_path / "total.lock", tidy=False)
