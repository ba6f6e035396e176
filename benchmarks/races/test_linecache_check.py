"""Atomicity violation inside unmodified linecache, on a thread pool.

checkcache() sees that a file is cached and then looks its entry up. Another
thread, formatting a traceback through the same edited file, can drop the stale
entry in between, and the lookup raises KeyError. It takes two delays at once,
because the other thread goes on to cache the file anew.

Source: python/cpython#126775 (same shape: python/cpython#133253)
Threads only.
Window: linecache.py: elif filename in cache:
Window: linecache.py: filenames = [filename]
Window: linecache.py: for filename in filenames:
Window: linecache.py: entry = cache[filename]
Window: linecache.py: cache.pop(filename, None)
Window: linecache.py: return updatecache(filename, module_globals)
Window: linecache.py: cache[filename] = size, mtime, lines, fullname
Forced by: two delays: one thread before `entry = cache[filename]` in `checkcache`, the other for longer before `updatecache`.
"""

import contextlib
import linecache
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor


def describe(frame, guard):
    with guard:
        return traceback.StackSummary.extract([(frame, 2)])[0].line


def run(path, guard):
    path.write_text("import sys\nframe = sys._getframe()\n")
    plugin = {}
    exec(compile(path.read_text(), str(path), "exec"), plugin)
    linecache.getlines(str(path))
    path.write_text("import sys\nframe = sys._getframe()  # edited\n")
    try:
        with ThreadPoolExecutor(2) as pool:
            reports = [pool.submit(describe, plugin["frame"], guard) for _ in range(2)]
            for report in reports:
                assert report.result(20).endswith("# edited")
    finally:
        linecache.cache.pop(str(path), None)


def test_racy(tmp_path):
    run(tmp_path / "plugin.py", contextlib.nullcontext())


def test_fixed(tmp_path):
    run(tmp_path / "plugin.py", threading.Lock())
