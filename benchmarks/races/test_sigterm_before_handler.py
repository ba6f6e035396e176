"""Order violation in a subprocess: it says it's ready before it can take a signal.

The launcher sends SIGTERM once it sees the ready file. If the handler isn't in
place yet, the default action kills the service and it never stops cleanly.

Source: first-tree-ai/opentag#486 (same shape: code-yeongyu/senpi#1417)
Start method: subprocess
Window: test_sigterm_before_handler.py: ready.touch()
Window: test_sigterm_before_handler.py: install_handler()
Window: test_sigterm_before_handler.py: signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
Window: test_sigterm_before_handler.py: proc.terminate()
Forced by: holding the service before `signal.signal` until the launcher has sent the signal.
"""

import pathlib
import signal
import subprocess
import sys
import time


def service(ready, handler_first):
    received = []

    def install_handler():
        signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))

    if handler_first:
        install_handler()
        ready.touch()
    else:
        ready.touch()
        install_handler()
    deadline = time.monotonic() + 20
    while not received and time.monotonic() < deadline:
        time.sleep(0.005)  # polling interval


def run(ready, order):
    proc = subprocess.Popen([sys.executable, __file__, str(ready), order])
    try:
        deadline = time.monotonic() + 20
        while not ready.exists():
            assert time.monotonic() < deadline, "hang: the service never got ready"
            time.sleep(0.01)  # polling interval
        proc.terminate()
        assert proc.wait(20) == 0
    finally:
        proc.kill()
        proc.wait()


def test_racy(tmp_path):
    run(tmp_path / "ready", "ready-first")


def test_fixed(tmp_path):
    run(tmp_path / "ready", "handler-first")


if __name__ == "__main__":
    service(pathlib.Path(sys.argv[1]), handler_first=sys.argv[2] == "handler-first")
