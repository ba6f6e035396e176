"""Correct tests of data pipelines, of very different lengths. The slowest come last."""

import multiprocessing
import queue
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

BLOCK = bytes(range(256)) * 1000


def decode(index):
    time.sleep(0.002)  # as for a disk
    return index, zlib.crc32(zlib.compress(BLOCK))


def prefetched(count, depth):
    ready = queue.Queue(depth)

    def fill():
        for index in range(count):
            ready.put(decode(index))
        ready.put(None)

    reader = threading.Thread(target=fill)
    reader.start()
    yield from iter(ready.get, None)
    reader.join()


@pytest.mark.parametrize("count", [2, 4, 6, 8])
def test_in_turn(count):
    assert len({checksum for _, checksum in map(decode, range(count))}) == 1


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
@pytest.mark.parametrize("count", [5, 10, 20, 40])
def test_prefetch(count, depth):
    assert [index for index, _ in prefetched(count, depth)] == list(range(count))


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("count", [8, 16, 32, 64])
def test_threads(count, workers):
    with ThreadPoolExecutor(workers) as pool:
        assert [index for index, _ in pool.map(decode, range(count))] == list(range(count))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("count", [8, 16, 32, 64])
def test_processes(count, workers):
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        assert [index for index, _ in pool.map(decode, range(count))] == list(range(count))


@pytest.mark.parametrize("module", ["asyncio", "email.message", "http.client", "unittest"])
def test_new_interpreter(module):
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
