"""Ignite's tests take their rank from xdist's `worker_id`. Under torchrun, this gives it."""

import os

import pytest


@pytest.fixture(scope="session")
def worker_id():
    return f"gw{os.environ['RANK']}" if "RANK" in os.environ else "master"
