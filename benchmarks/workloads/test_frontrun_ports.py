"""Thread cases rewritten as frontrun needs them: a setup, a function per thread, and an invariant.

Each port uses its case's own classes. frontrun is told which library to trace, which the plugin
isn't. `test_fixed` shows that a port fails only because of the race.
"""

import collections
import contextlib
import importlib
import io
import linecache
import logging
import os
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import frontrun

PORTS = {}


def port(function):
    PORTS[function.__name__] = function
    return function


def guard(fixed):
    return threading.Lock() if fixed else contextlib.nullcontext()


@port
def counter(case, fixed, folder):
    return {
        "setup": lambda: case.Counter(guard(fixed)),
        "workers": [case.Counter.increment] * 2,
        "invariant": lambda counter: counter.value == 2,
    }


@port
def drain_counter(case, fixed, folder):
    return {
        "setup": lambda: case.Service(guard(fixed)),
        "workers": [case.Service.request, case.Service.close],
        "invariant": lambda service: not service.used_closed,
    }


@port
def two_locked_stages(case, fixed, folder):
    return {
        "setup": lambda: case.Catalog(guard(fixed)),
        "workers": [case.Catalog.publish] * 30 + [case.Catalog.read],
        "invariant": lambda catalog: catalog.seen != ("v2", "sum-v1"),
    }


@port
def many_writers(case, fixed, folder):
    def fail_over(config):
        with config.lock:
            config.host = "replica"
            config.port = 5433

    def connect(config):
        with config.lock:
            config.seen = config.host, config.port

    return {
        "setup": lambda: SimpleNamespace(host="primary", port=5432, lock=guard(fixed)),
        "workers": [fail_over] * 60 + [connect],
        "invariant": lambda config: config.seen in {("primary", 5432), ("replica", 5433)},
    }


@port
def event_clear_after_drain(case, fixed, folder):
    class Indexer(case.Indexer):
        def __init__(self):  # frontrun starts the thread
            self.reset_first, self.closed, self.indexed = fixed, False, []
            self.pending, self.wake = collections.deque(), threading.Event()

    def submit_all(indexer):
        for word in ("a", "b", "c"):
            indexer.submit(word).wait()
        indexer.closed = True
        indexer.wake.set()

    return {
        "setup": Indexer,
        "workers": [Indexer.serve, submit_all],
        "invariant": lambda indexer: indexer.indexed == ["A", "B", "C"],
        "clock": "virtual",  # without it, two threads that wait for events are no deadlock
    }


@port
def logging_remove_handler(case, fixed, folder):
    def setup():
        logger = logging.Logger("service", logging.INFO)
        startup, audit = logging.StreamHandler(io.StringIO()), logging.StreamHandler(io.StringIO())
        logger.addHandler(startup)
        logger.addHandler(audit)
        return SimpleNamespace(logger=logger, startup=startup, audit=audit)

    detach = case.detach_by_copy if fixed else logging.Logger.removeHandler
    return {
        "setup": setup,
        "workers": [lambda s: case.work(s.logger), lambda s: detach(s.logger, s.startup)],
        "invariant": lambda s: len(s.audit.stream.getvalue().splitlines()) == 3,
        "trace_packages": ["logging"],
    }


@port
def log_lock_inversion(case, fixed, folder):
    def setup():
        logger = logging.Logger("storage", logging.INFO)
        logger.addHandler(logging.StreamHandler(io.StringIO()))
        return case.Volume(logger)

    return {
        "setup": setup,
        "workers": [case.Volume.grow, case.describe_eagerly if fixed else case.describe_lazily],
        "invariant": lambda volume: volume.size == 2,
    }


@port
def linecache_check(case, fixed, folder):
    path = folder / "plugin.py"

    def setup():
        path.write_text("import sys\nframe = sys._getframe()\n")
        plugin = {}
        exec(compile(path.read_text(), str(path), "exec"), plugin)
        linecache.updatecache(str(path))
        path.write_text("import sys\nframe = sys._getframe()  # edited\n")
        return SimpleNamespace(frame=plugin["frame"], guard=guard(fixed))

    def describe(state):
        assert case.describe(state.frame, state.guard).endswith("# edited")

    return {"setup": setup, "workers": [describe] * 2, "trace_packages": ["linecache"]}


@port
def lazy_module(case, fixed, folder):
    path = folder / "limits.py"
    path.write_text("RETRIES = 3\n")

    def handle_request(state):
        with state.guard:
            assert state.limits.RETRIES == 3

    return {
        "setup": lambda: SimpleNamespace(limits=case.import_lazily(path), guard=guard(fixed)),
        "workers": [handle_request] * 2,
        "trace_packages": ["importlib.util"],
    }


@port
def fsspec_kept_pool(case, fixed, folder):
    def setup():
        root = Path(tempfile.mkdtemp(dir=folder))
        case.mount(root).mkdir("data")
        return SimpleNamespace(data=root / "data", mounted=[])

    return {
        "setup": setup,
        "workers": [lambda state: state.mounted.append(case.mount(state.data))] * 2,
        "invariant": lambda state: state.mounted[0] is state.mounted[1],
    }


@port
def hf_relink(case, fixed, folder):
    def setup():
        root = Path(tempfile.mkdtemp(dir=folder))
        (root / "blob").write_text("{}")
        return SimpleNamespace(blob=root / "blob", pointer=root / "link", lock=threading.Lock())

    def load(state):
        if not state.pointer.exists():
            with state.lock:
                if not (fixed and state.pointer.exists()):
                    case._create_symlink(str(state.blob), str(state.pointer), new_blob=True)
        assert state.pointer.read_text() == "{}"

    return {"setup": setup, "workers": [load] * 2}


@port
def uaparser_evict(case, fixed, folder):
    def setup():
        while len(case.user_agent_parser._PARSE_CACHE) < case.user_agent_parser.MAX_CACHE_SIZE:
            case.family(case.new_agent())
        return [case.new_agent(), case.new_agent()]

    return {
        "setup": setup,
        "workers": [lambda agents: case.family(agents[0]), lambda agents: case.family(agents[1])],
    }


def check(fixed, folder):
    name = os.environ["PORT_CASE"]
    arguments = PORTS[name](importlib.import_module(f"test_{name}"), fixed, folder)
    arguments.setdefault("invariant", lambda state: True)  # the workers assert
    arguments["total_timeout"] = float(os.environ["PORT_SECONDS"])
    if os.environ["PORT_STRATEGY"] == "random":
        arguments |= {"strategy": "random", "seed": int(os.environ["PORT_SEED"])}
    result = frontrun.explore(**arguments)
    assert result.property_holds is not False, result.explanation


def test_racy(tmp_path):
    check(False, tmp_path)


def test_fixed(tmp_path):
    check(True, tmp_path)
