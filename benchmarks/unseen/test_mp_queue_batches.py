"""A list is refilled while a queue may still own it.

Queue.put only hands the object to a feeder thread, which pickles it later. A
producer that reuses its list sends the next batch twice if the feeder is late.

Source: python/cpython#77060
Start method: spawn
Window: test_mp_queue_batches.py: batch[:] = rows
Window: test_mp_queue_batches.py: batches.put(list(batch) if copy else batch)
Window: queues.py: self._buffer.append(obj)
Window: queues.py: obj = bpopleft()
Window: queues.py: obj = _ForkingPickler.dumps(obj)
Forced by: holding the feeder before it pickles until the producer has refilled the list.
"""

import hashlib
import multiprocessing


def load(number):
    hashlib.pbkdf2_hmac("sha256", b"decode", b"rows", 40_000)
    return [number] * 2


def produce(batches, copy):
    batch = []
    for number in range(3):
        rows = load(number)
        batch[:] = rows
        batches.put(list(batch) if copy else batch)


def run(copy):
    ctx = multiprocessing.get_context("spawn")
    batches = ctx.Queue()
    producer = ctx.Process(target=produce, args=(batches, copy), daemon=True)
    producer.start()
    try:
        received = [batches.get(timeout=20) for _ in range(3)]
        producer.join(20)
    finally:
        producer.kill()
        producer.join()
    assert received == [[0, 0], [1, 1], [2, 2]]


def test_racy():
    run(copy=False)


def test_fixed():
    run(copy=True)
