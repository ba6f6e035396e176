"""Deadlock: a thread is joined under the lock that it's waiting for.

Live.stop takes the display's lock, tells the refresh thread to end and joins it. If
that thread's timer ran out just before it was told, it's waiting for the same lock.

Source: Textualize/rich#928 (fix: Textualize/rich#930)
Racy: rich==9.8.1
Fixed: rich==9.8.2
Window: live.py: while not self.done.wait(1 / self.refresh_per_second):
Window: live.py: with self.live._lock:
Window: live.py: with self._lock:
Window: live.py: self._refresh_thread.stop()
Window: live.py: self.done.set()
Window: live.py: self._refresh_thread.join()
Forced by: holding `stop` inside its lock, before it tells the refresh thread, for one refresh interval.
"""

import io
import threading

from rich.console import Console
from rich.live import Live


def show_progress(console):
    options = {"refresh_per_second": 20, "redirect_stdout": False, "redirect_stderr": False}
    with Live("starting", console=console, **options) as live:
        live.update("done")


def run(timeout):
    console = Console(file=io.StringIO(), width=40)
    job = threading.Thread(target=show_progress, args=(console,), daemon=True)
    job.start()
    job.join(timeout)
    assert not job.is_alive(), "hang: the display did not stop"
    assert "done" in console.file.getvalue()


def test_racy():
    run(timeout=3)


def test_fixed():
    run(timeout=20)
