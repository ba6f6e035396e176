"""Two processes each clear a cache whose function has changed.

Each finds the stored source out of date, removes the function's folder, makes it
again and writes the new source. One can remove the folder that the other has just
made, and the other's open raises FileNotFoundError.

Source: joblib/joblib#92 (also joblib/joblib#1368)
Racy: joblib==1.1.0
Fixed: joblib==1.1.0
Start method: fork
Window: _store_backends.py: shutil.rmtree(location, ignore_errors=True)
Window: _store_backends.py: self.clear_location(func_path)
Window: _store_backends.py: self.create_location(func_path)
Window: _store_backends.py: if not self._item_exists(func_path):
Window: _store_backends.py: with self._open_item(filename, 'wb') as f:
Window: memory.py: self.clear(warn=True)
Window: memory.py: self.store_backend.clear_path([func_id, ])
Window: memory.py: self.store_backend.store_cached_func_code([func_id], func_code)
Window: disk.py: os.makedirs(d)
Forced by: three delays, with both past the comparison: one waits before it opens the new file, the other removes the folder only then, and waits before it makes it again.
"""

import contextlib
import hashlib
import multiprocessing

from joblib import Memory

ctx = multiprocessing.get_context("fork")
OLD_SOURCE = "# first line: 1\ndef square(number):\n    return number**2\n"


def square(number):
    return number * number


def job(cached, number, guard):
    hashlib.pbkdf2_hmac("sha256", b"load", b"input", 20_000 * number)
    with guard:
        assert cached(number) == number**2


def run(folder, guard):
    cached = Memory(folder, verbose=0).cache(square)
    (next(folder.rglob("square")) / "func_code.py").write_text(OLD_SOURCE)
    jobs = [ctx.Process(target=job, args=(cached, number, guard), daemon=True) for number in (1, 3)]
    for proc in jobs:
        proc.start()
    try:
        for proc in jobs:
            proc.join(20)
        assert [proc.exitcode for proc in jobs] == [0, 0]
    finally:
        for proc in jobs:
            proc.kill()
            proc.join()


def test_racy(tmp_path):
    run(tmp_path, contextlib.nullcontext())


def test_fixed(tmp_path):
    run(tmp_path, ctx.Lock())
