"""The tests from which release a214170 wrote report.json. Saved as test_released.py."""

import asyncio
import multiprocessing
import os
import random
import socket
import threading
import time

import pytest


def store(box):
    box["answer"] = 42


def test_order():
    box = {}
    writer = threading.Thread(target=store, args=(box,))
    writer.start()
    time.sleep(0.02)
    try:
        assert box["answer"] == 42
    finally:
        writer.join()


def add(counter):
    counter.value += 1


def test_inside_a_line():
    context = multiprocessing.get_context("fork")
    counter = context.RawValue("i")
    children = [context.Process(target=add, args=(counter,)) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert counter.value == 2


def test_task():
    inboxes = []

    async def listen():
        await asyncio.to_thread(int)
        inboxes.append([])

    async def main():
        listener = asyncio.create_task(listen())
        await asyncio.sleep(0.03)
        assert inboxes
        await listener

    asyncio.run(main())


def test_draw():
    assert random.random() > 0.2


@pytest.mark.raceprobe(faults="ports")
def test_port():
    with socket.socket() as picker:
        picker.bind(("127.0.0.1", 0))
        address = picker.getsockname()
    with socket.socket() as server:
        server.bind(address)


def build(path):
    os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    sum(range(1000))
    os.unlink(path)


def build_if_free(path):
    while path.exists():
        time.sleep(0.005)


@pytest.mark.raceprobe(faults="kill", timeout=1)
def test_kill(tmp_path):
    for job in (build, build_if_free):
        child = multiprocessing.get_context("fork").Process(target=job, args=(tmp_path / "lock",))
        child.start()
        child.join()


def finish(done):
    done.set()


def test_timing():
    done = threading.Event()
    worker = threading.Thread(target=finish, args=(done,))
    worker.start()
    try:
        assert done.wait(0.1)
    finally:
        worker.join()
