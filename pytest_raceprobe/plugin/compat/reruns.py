"""What is known of the plugins that run a failed test again."""

import os

import pytest

from pytest_raceprobe.plugin import internals

NOTE = (
    "its reruns were ignored, since one failed trial fails a probed test. To live with a known "
    "flake, use max_rate or --race-fail=new"
)
_COUNTS = ("reruns", "retries")  # as options and as ini keys


def are_asked_for(item: pytest.Item) -> bool:
    """Whether pytest-rerunfailures, pytest-retry or flaky would run this test again."""
    config = item.config
    counts = (config.getoption(name, 0) or internals.ini_value(config, name) for name in _COUNTS)
    has_count = any(count not in (None, "", "0", 0) for count in counts)
    return has_count or item.get_closest_marker("flaky") is not None


def sockets(config: pytest.Config) -> set[str]:
    """Return the inode of the link that pytest-rerunfailures keeps wherever xdist is installed."""
    link = getattr(getattr(config, "failures_db", None), "sock", None)
    return set() if link is None else {str(os.fstat(link.fileno()).st_ino)}
