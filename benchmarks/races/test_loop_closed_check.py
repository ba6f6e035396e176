"""Atomicity violation (check, then call) between a thread and an asyncio loop.

A worker whose caller has stopped waiting checks that the loop is still open
before it hands over its result. The loop can close between the check and the
call, which then raises "Event loop is closed".

Source: agronholm/anyio#1265 (fix: agronholm/anyio#1279)
Threads only.
Window: test_loop_closed_check.py: if not self.loop.is_closed():
Window: test_loop_closed_check.py: self.loop.call_soon_threadsafe(self.answers.put_nowait, answer)
Window: base_events.py: self._check_closed()
Window: base_events.py: if self._closed:
Window: base_events.py: self._closed = True
Window: runners.py: loop.close()
Forced by: holding one lookup before `call_soon_threadsafe` until the loop has closed.
"""

import asyncio
import threading


class Lookup(threading.Thread):
    def __init__(self, tolerate_close):
        super().__init__(daemon=True)
        self.tolerate_close = tolerate_close
        self.loop = asyncio.get_running_loop()
        self.answers = asyncio.Queue()
        self.errors = []

    def run(self):
        answer = sum(range(100))
        try:
            if not self.loop.is_closed():
                self.loop.call_soon_threadsafe(self.answers.put_nowait, answer)
        except RuntimeError as error:
            if not (self.tolerate_close and self.loop.is_closed()):
                self.errors.append(error)


async def first_answer(lookups, tolerate_close):
    lookups.extend(Lookup(tolerate_close) for _ in range(2))
    for lookup in lookups:
        lookup.start()
    waits = [asyncio.create_task(lookup.answers.get()) for lookup in lookups]
    done, _ = await asyncio.wait(waits, timeout=20, return_when=asyncio.FIRST_COMPLETED)
    assert done, "hang: no lookup answered"
    return done.pop().result()


def run(tolerate_close):
    lookups = []
    assert asyncio.run(first_answer(lookups, tolerate_close)) == 4950
    for lookup in lookups:
        lookup.join(20)
        assert not lookup.is_alive(), "hang: a lookup did not finish"
        assert lookup.errors == []


def test_racy():
    run(tolerate_close=False)


def test_fixed():
    run(tolerate_close=True)
