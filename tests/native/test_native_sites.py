"""How a native thread's pauses are spelled, checked, and aimed again after an edit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe import Pause
from pytest_raceprobe.engine.retracing import retrace
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.schedule import Schedule, Tracing
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.model.trace import Event, Point, Trace

HELD = Pause(actor="rank0/loop", at="it::step::send(a) <native woken>", until="<exit>", by="rank0")


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.sampled_from([*sites.NATIVE_MOMENTS, sites.ANY_MOMENT]), st.text().map(str.strip))
def test_a_moment_comes_apart_as_it_was_put_together(moment, line):
    assert sites.split_native(sites.native(moment, line)) == (moment, line)


def test_a_line_that_only_looks_like_a_moment_is_a_line():
    assert not Pause(actor="main", at="it::step::x = 1  # <native code>", ms=1).is_native


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"at": "here", "until": "<exit>"}, "needs the process that ends"),
        ({"at": "here", "until": "<native woken>"}, "can't wait for a native thread"),
        ({"at": "<native sent>", "ms": 1, "on": "cuda"}, "needs a line of Python"),
    ],
)
def test_a_pause_that_could_never_work_is_refused(fields, words):
    with pytest.raises(UsageError, match=words):
        Pause(actor="main", **fields)


def test_it_survives_a_token_and_is_the_first_to_go_where_tracing_is_felt():
    other = Pause(actor="main", at="it::step::x = 1", ms=1)
    schedule = Token.decode(Token("test", Schedule((HELD, other))).encode()).schedule
    assert (schedule.pauses, schedule.control().tracing) == ((HELD, other), Tracing.NATIVE)
    assert schedule.tracing_at_most(Tracing.ALL).pauses == (other,)


def test_it_follows_its_line_through_an_edit():
    site = "it::step::send(a, b)"
    survey = Trace(
        [Event(1.0, "rank0", 1, 1, site, 1)], points={site: Point("it.py", 3, "step", "", True)}
    )
    [moved] = retrace(Schedule((HELD,)), survey)[0].schedule.pauses
    assert moved.given() == HELD.given() | {"at": f"{site} <native woken>"}
