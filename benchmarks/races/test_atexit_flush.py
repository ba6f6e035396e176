"""An exit handler takes an empty queue to mean that all the work is done.

A daemon thread sends queued events, and the handler waits until the queue is
empty. The last event has left the queue before it's sent, so the interpreter
can end with it still in the sender's hands.

Source: BerriAI/litellm#24873 (at exit: getsentry/raven-python#444)
Start method: subprocess
Window: test_atexit_flush.py: event = self.events.get()
Window: test_atexit_flush.py: os.write(1, f"{event}\n".encode())
Window: test_atexit_flush.py: while not self.events.empty():
Forced by: holding the sender before its last `os.write` until the interpreter has ended.
"""

import atexit
import os
import queue
import subprocess
import sys
import threading
import time


class Reporter:
    def __init__(self, wait_for_sender):
        self.wait_for_sender = wait_for_sender
        self.events = queue.Queue()
        threading.Thread(target=self.send_all, daemon=True).start()
        atexit.register(self.flush)

    def send_all(self):
        while True:
            event = self.events.get()
            os.write(1, f"{event}\n".encode())
            self.events.task_done()

    def flush(self):
        if self.wait_for_sender:
            self.events.join()
        while not self.events.empty():
            time.sleep(0.01)  # polling interval


def job(wait_for_sender):
    reporter = Reporter(wait_for_sender)
    reporter.events.put("started")
    reporter.events.put("finished")


def run(flush):
    sent = subprocess.check_output([sys.executable, __file__, flush], text=True, timeout=20)
    assert sent.split() == ["started", "finished"]


def test_racy():
    run("until-empty")


def test_fixed():
    run("until-sent")


if __name__ == "__main__":
    job(wait_for_sender=sys.argv[1] == "until-sent")
