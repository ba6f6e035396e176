"""The pytest plugin through which no_harm.py learns what each test does, in a plain run."""

import sys
import unittest
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import monotonic

import pytest
from outside_plugin import note

STARTS = {
    "_thread.start_new_thread",
    "_thread.start_joinable_thread",
    "os.fork",
    "os.posix_spawn",
    "os.system",
    "subprocess.Popen",
}
starts = []


def pytest_configure():
    sys.addaudithook(lambda event, _: event in STARTS and starts.append(event))
    start = BaseProcess.start

    def counted_start(process):
        starts.append("multiprocessing")  # `spawn` and `forkserver` raise no audit event
        start(process)

    BaseProcess.start = counted_start


def uses_a_wider_fixture(item):
    """Whether the project has written one that the test uses. pytest's own don't count."""
    used = (definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values())
    files = (Path(one.func.__code__.co_filename) for one in used if one.scope != "function")
    bases = [base for base in getattr(item.cls, "__mro__", ()) if base is not unittest.TestCase]
    names = set().union(*map(vars, [item.module, *bases]))
    return any(file.is_relative_to(item.config.rootpath) for file in files) or bool(
        names & {"setUpClass", "setup_class", "setUpModule", "setup_module"}
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    starts.clear()
    began = monotonic()
    result = yield
    facts = {"seconds": monotonic() - began, "is_concurrent": bool(starts)}
    note(surveyed=item.nodeid, **facts, has_wider_fixture=uses_a_wider_fixture(item))
    return result
