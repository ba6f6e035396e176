"""The pytest plugin through which outside.py and no_harm.py choose tests and follow a run."""

import gc
import ipaddress
import json
import os
import sys
from collections import defaultdict
from time import monotonic

import pytest

ORDERS = json.loads(os.environ.get("OUTSIDE_ORDERS", "{}"))
# Not that of a pytest which raceprobe starts for an experiment.
PID = int(os.environ.setdefault("OUTSIDE_PID", str(os.getpid())))
ADDRESS_AT = {"socket.connect": 1, "socket.bind": 1, "socket.sendto": 1}
LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def note(**event):
    if os.getpid() == PID:
        with open(ORDERS["events"], "a") as file:
            file.write(json.dumps({**event, "time": monotonic()}) + "\n")


def is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def stay_on_loopback(event, args):
    """Skips a test before its call goes out."""
    if event in ADDRESS_AT and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in LOOK_UPS and args[0]:
        host = args[0]
    else:
        return
    if not is_loopback(os.fsdecode(host) if isinstance(host, bytes) else host):
        pytest.skip(f"it reaches beyond loopback, to {host!r}")


def pytest_configure():
    if ORDERS.get("has_sockets"):
        sys.addaudithook(stay_on_loopback)


def pytest_itemcollected(item):
    if item.nodeid in ORDERS.get("marked", ()):
        item.add_marker(pytest.mark.raceprobe(trials=ORDERS["trials"]))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if "only" in ORDERS:
        with open(ORDERS["only"]) as file:
            wanted = set(json.load(file))
        items[:] = [item for item in items if item.nodeid in wanted]
    note(collected=[item.nodeid for item in items])


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    """Further rounds are in the same process, with items collected anew."""
    # CPython's tests collect garbage often, and would walk all the collected items each time.
    gc.freeze()
    result = yield
    for _ in range(ORDERS.get("rounds", 1) - 1):
        items = list(session.perform_collect())
        for item, following in zip(items, [*items[1:], None], strict=False):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    note(began=item.nodeid)
    return (yield)


reported = defaultdict(dict)  # by test, the text of each outcome that one of its phases had


def pytest_runtest_logreport(report):
    """raceprobe may report a failure after later tests, so only the report says whose it is."""
    reported[report.nodeid].setdefault(report.outcome, report.longreprtext)
    if report.when == "teardown":
        texts = reported.pop(report.nodeid)
        outcome = next((one for one in ("failed", "skipped") if one in texts), "passed")
        note(ended=report.nodeid, outcome=outcome, text=texts.get("failed", ""))
