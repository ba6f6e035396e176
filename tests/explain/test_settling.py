"""A race with a thread that runs no Python is told by the line that sets it off."""

import sys

import pytest

TESTS = '''
import subprocess, sys

# libc's thread needs 100 ms to do its work.
PROGRAM = """
import ctypes
libc = ctypes.CDLL(None)
libc.pthread_tryjoin_np.argtypes = [ctypes.c_ulong, ctypes.c_void_p]
thread = ctypes.c_ulong()
libc.pthread_create(ctypes.byref(thread), None, libc.usleep, 100_000)
print("running" if libc.pthread_tryjoin_np(thread, None) else "done", end="")
"""

def test_native():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM]) == b"done"

def test_broken():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM]) == b"never"
'''


@pytest.mark.skipif(sys.platform != "linux", reason="needs pthread_tryjoin_np")
@pytest.mark.slow
def test_the_line_is_named_only_if_a_delay_after_it_prevents_the_failure(project):
    run = project.run(TESTS, "--race-trials=2", "--race-seed=1")
    [native], [broken] = run["test_native"]["findings"], run["test_broken"]["findings"]
    [step] = native["order"]
    assert step["text"].startswith("libc.pthread_create(")
    assert "outside Python" in native["cause"]
    assert not broken["cause"]
    assert "fails the same way every time" in broken["explanation"]
