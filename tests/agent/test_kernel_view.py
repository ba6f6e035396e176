"""What the kernel says of threads that wait in known ways."""

import os
import select
import subprocess
import sys
import threading
import time

import pytest

from pytest_raceprobe.system import kernel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def settled(pid, tid, is_there):
    deadline = time.monotonic() + 30
    while not is_there(state := kernel.thread(pid, tid)):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return state


@pytest.mark.parametrize("how", ["event", "select", "poll", "for ever"])
def test_a_wait_shows_when_it_ends(how):
    event, (read, write), poller = threading.Event(), os.pipe(), select.poll()
    poller.register(read)
    wait = {
        "event": lambda: event.wait(500),
        "select": lambda: select.select([read], [], [], 500),
        "poll": lambda: poller.poll(500_000),
        "for ever": event.wait,
    }[how]
    thread = threading.Thread(target=wait)
    thread.start()
    try:
        least = kernel.FOR_EVER if how == "for ever" else time.monotonic() + 400
        most = least + 200
        state = settled(
            os.getpid(),
            thread.native_id,
            lambda state: not state.is_running and least <= state.wakes_at <= most,
        )
        assert not state.is_sleep
    finally:
        event.set()
        os.write(write, b".")
        thread.join()
        os.close(read)
        os.close(write)


def test_a_childs_sleep_is_seen_until_it_has_gone():
    with subprocess.Popen(["sleep", "500"]) as child:
        try:
            state = settled(child.pid, child.pid, lambda state: state.is_sleep)
            assert 400 < state.wakes_at - time.monotonic() < 501
            assert child.pid in kernel.children(os.getpid(), threading.get_native_id())
        finally:
            child.kill()
    assert kernel.threads(child.pid) == []


def test_the_thread_that_looks_is_running():
    assert kernel.thread(os.getpid(), threading.get_native_id()).is_running
