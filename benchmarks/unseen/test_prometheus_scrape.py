"""A scrape reads a new worker's metrics file before it has a size.

In multiprocess mode a worker creates its file and only then extends it. A collector
that lists and reads the file in between raises struct.error.

Source: prometheus/client_python#1199
Racy: prometheus-client==0.20.0
Fixed: prometheus-client==0.20.0
Start method: fork
Window: mmap_dict.py: self._f = open(filename, 'rb' if read_mode else 'a+b')
Window: mmap_dict.py: self._fname = filename
Window: mmap_dict.py: capacity = os.fstat(self._f.fileno()).st_size
Window: mmap_dict.py: if capacity == 0:
Window: mmap_dict.py: self._f.truncate(_INITIAL_MMAP_SIZE)
Window: mmap_dict.py: with open(filename, 'rb') as infp:
Window: mmap_dict.py: data = infp.read(mmap.PAGESIZE)
Window: multiprocess.py: files = glob.glob(os.path.join(self._path, '*.db'))
Forced by: two delays: the scrape until the worker has opened its file, and the worker before `truncate` until the scrape has read.
"""

import multiprocessing

import pytest
from prometheus_client import CollectorRegistry, Counter, values
from prometheus_client.multiprocess import MultiProcessCollector

ctx = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def multiprocess_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    monkeypatch.setattr(values, "ValueClass", values.MultiProcessValue())


def serve(booted):
    requests = Counter("requests", "Requests served", registry=None)
    booted.set()
    requests.inc()


def run(wait_for_boot):
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    booted = ctx.Event()
    worker = ctx.Process(target=serve, args=(booted,), daemon=True)
    worker.start()
    try:
        if wait_for_boot:
            assert booted.wait(20), "hang: the worker never booted"
        assert registry.get_sample_value("requests_total") in (None, 0, 1)
        worker.join(20)
        assert registry.get_sample_value("requests_total") == 1
    finally:
        worker.kill()
        worker.join()


def test_racy():
    run(wait_for_boot=False)


def test_fixed():
    run(wait_for_boot=True)
