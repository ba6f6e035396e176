"""The pytest plugin through which no_harm.py learns what each test does, in a plain run."""

import sys
import unittest
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Thread
from time import monotonic

import pytest
from outside_plugin import note

COMMAND_EVENTS = {"os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"}
starts = []


def count_starts(cls):
    """For those that raise no audit event on some Pythons."""
    start = cls.start

    def counted_start(self):
        starts.append(cls)
        start(self)

    cls.start = counted_start


def pytest_configure():
    sys.addaudithook(lambda event, _: event in COMMAND_EVENTS and starts.append(event))
    count_starts(Thread)
    count_starts(BaseProcess)


def pytest_collectreport(report):
    if report.failed:
        note(not_collected=report.nodeid)


def uses_a_wider_fixture(item):
    """Whether the project has written one that the test uses. An autouse one doesn't count."""
    autouse = set(item.session._fixturemanager._getautousenames(item))
    definitions = item._fixtureinfo.name2fixturedefs
    used = (definitions[name][-1] for name in definitions.keys() - autouse)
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
