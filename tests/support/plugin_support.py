"""Shared by the tests of the plugin."""

import textwrap

PRELUDE = """
import collections, os, pathlib, threading, time, unittest
import pytest
from pytest_raceprobe import Pause, jitter

_RUN = os.getpid()

def call():
    '''How often the running test has called this, from 1, in any process of this run.'''
    name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0].encode().hex()
    with open(pathlib.Path(__file__).parent / f".calls-{_RUN}-{name}", "a") as file:
        return file.write(".") and file.tell()

def log(name, line=""):
    with open(pathlib.Path(__file__).parent / name, "a") as file:
        file.write(f"{line}\\n")

def wait_for(name):
    deadline = time.monotonic() + 60
    while not (pathlib.Path(__file__).parent / name).exists():
        assert time.monotonic() < deadline, f"{name} never came"
        time.sleep(0.005)
"""


def module(source):
    return PRELUDE + textwrap.dedent(source)


def counts(entry):
    return entry["outcome"], entry["failures"], entry["trials"]


def by_name(probed, read=counts):
    return {one["nodeid"].rpartition("::")[2]: read(one) for one in probed.report["tests"]}


def logged(project, name):
    return (project.path / name).read_text().splitlines()


def junit(*names, failed, message):
    cases = [
        f'<testcase classname="test_it" name="{name}">'
        + (f'<failure message="{message}"/>' if name == failed else "")
        + "</testcase>"
        for name in names
    ]
    return f"<testsuite>{''.join(cases)}</testsuite>"
