"""A scheduler is shut down between running a one-off job and removing it.

The scheduler's thread hands the job to a pool and then removes it from its store.
shutdown changes the state outside the store's lock, and a stopped scheduler looks
for the job in the wrong place: its thread dies with JobLookupError. The report has
the same test and error, with a repeating job in an older release.

Source: agronholm/apscheduler#104
Racy: apscheduler==3.10.4
Fixed: apscheduler==3.10.4
Window: base.py: self.state = STATE_STOPPED
Window: base.py: if self.state == STATE_STOPPED:
Window: base.py: self.remove_job(job.id, jobstore_alias)
Window: base.py: executor.submit_job(job, run_times)
Window: test_apscheduler_once.py: scheduler.shutdown()
Forced by: holding the scheduler's thread before `remove_job` until the job has run and shutdown has begun.
"""

import hashlib
import threading

from apscheduler.events import EVENT_JOB_REMOVED
from apscheduler.schedulers.background import BackgroundScheduler


def run(wait_for_removal):
    ran, removed = threading.Event(), threading.Event()

    def rotate_key():
        hashlib.pbkdf2_hmac("sha256", b"old", b"salt", 20_000)
        ran.set()

    scheduler = BackgroundScheduler(timezone="UTC")
    scheduler.add_listener(lambda event: removed.set(), EVENT_JOB_REMOVED)
    scheduler.start()
    try:
        scheduler.add_job(rotate_key, misfire_grace_time=None)
        assert ran.wait(20), "hang: the job never ran"
        if wait_for_removal:
            assert removed.wait(20), "hang: the job was never removed"
    finally:
        scheduler.shutdown()
    assert removed.is_set()


def test_racy():
    run(wait_for_removal=False)


def test_fixed():
    run(wait_for_removal=True)
