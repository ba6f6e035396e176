"""Ignite's tests take their rank from xdist's `worker_id`. Under torchrun, this gives it."""

import os

import pytest


@pytest.fixture(scope="session")
def worker_id():
    return f"gw{os.environ['RANK']}" if "RANK" in os.environ else "master"


def pytest_configure():
    # Its fixtures choose a port of their own, where rank 0 must serve the store.
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
