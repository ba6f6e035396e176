import base64
import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plugin_support import by_name, module

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token

# Tokens live on in reports and bug trackers, so this one must open in every release.
FORMAT_1 = (
    "rp1.eNolzNEKwjAMBdBfGXmUMjrRl4BfIjJCFzG4taNNpzL272b6luSe3BWUiwKCtvMHcV96UXAwUy1c"
    "AK8rUNCUjWSKz4NF9POId8R3c2k6O00mT97BIsW-8eigRpXR3JAiG0jR5lAHgu3moLxEw6OXqJwXMuZb"
    "77tdcR_mCqi5sgOViVO1vnNr3VLSSMr_cPsCCRY6vw"
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
names = st.text(min_size=1).filter(str.strip)
pauses = st.builds(
    Pause,
    actor=names,
    at=names,
    ms=st.integers(0, 9999) | st.floats(0, 9999),
    visit=st.none() | st.integers(1, 99),
    until=st.none() | names,
)


def test_a_format_1_token_opens():
    pause = Pause(actor="rank*", at="t::f::x = 1", ms=40, visit=2, until="done", on="cuda")
    schedule = Schedule((pause,), switch_interval=0.001, one_cpu=True)
    assert Token.decode(FORMAT_1) == Token("t.py::test_it", schedule, 5.0, True)


@seeded
@given(names, st.lists(pauses, max_size=3))
def test_a_token_survives_a_wrapped_line_and_a_pause_its_repr(test, some):
    token = Token(test, Schedule(tuple(some)))
    text = token.encode()
    assert Token.decode(f"{text[:20]}\n  {text[20:]}\n") == token
    assert eval(repr(some)) == some


def test_a_token_cut_anywhere_is_refused():
    for length in range(len(FORMAT_1)):
        with pytest.raises(UsageError, match=r"cut short|isn't a replay token"):
            Token.decode(FORMAT_1[:length])


@pytest.mark.parametrize(
    "data",
    [
        [],
        {"test": 1, "pauses": []},
        {"test": "t", "pauses": [{"actor": "main"}]},
        {"test": "t", "pauses": [{"actor": "main", "at": "x", "ms": -1}]},
        {"test": "t", "pauses": [], "timeout": "1"},
        {"test": "t" * 10**6, "pauses": []},
    ],
    ids=range(6),
)
def test_a_tokens_data_is_checked(data):
    packed = base64.urlsafe_b64encode(zlib.compress(json.dumps(data).encode()))
    with pytest.raises(UsageError, match="damaged"):
        Token.decode(f"rp1.{packed.decode().rstrip('=')}")


def test_a_newer_token_asks_for_an_upgrade():
    with pytest.raises(UsageError, match="upgrade"):
        Token.decode(FORMAT_1.replace("rp1.", "rp2."))


def test_a_replay_probes_its_own_test_whatever_its_marks_say(project):
    source = module("""
        @pytest.mark.xfail(run=False)
        @pytest.mark.raceprobe(500, max_rate=0.9, stop_after=1)
        def test_it():
            jitter("here")
            assert call() % 2

        def test_other(): ...
    """)
    token = Token(
        "elsewhere/test_it.py::test_it", Schedule((Pause(actor="main", at="here", ms=1),))
    )
    option = f"--race-replay={token.encode()}"
    probed = project.run(source, option)
    assert by_name(probed) == {"test_it": ("failed", 10, 20)}
    assert probed.entry["natural"]["trials"] == 0
    assert "isn't among the selected tests" in project.run(None, option, "-k", "other").out
    assert "No module named 'nonesuch'" in project.run("import nonesuch", option).out


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"pauses": [{"actor": "main", "at": "x", "ms": 864e6}]}, "the limit is an hour"),
        ({"pauses": [], "scatter": [1, 1, 864e6, "*", 0]}, "the limit is an hour"),
        ({"pauses": [], "budget": 864e3}, "the limit is an hour"),
        ({"pauses": [{"actor": "*a" * 17, "at": "x", "ms": 1}]}, "16 stars"),
        ({"pauses": [], "switch_interval": 100}, "switch interval"),
        ({"pauses": [], "timeout": 1e9}, "24 hours"),
        ({"pauses": [], "hurried": "yes"}, "damaged"),
        ({"pauses": [], "scatter": [1, 1, 1, "*", 0.5]}, "damaged"),
    ],
    ids=range(8),
)
def test_a_token_past_a_limit_is_refused(data, said):
    packed = base64.urlsafe_b64encode(zlib.compress(json.dumps({"test": "t", **data}).encode()))
    with pytest.raises(UsageError, match=said):
        Token.decode(f"rp1.{packed.decode().rstrip('=')}")


def test_a_history_neither_kills_nor_pauses_for_long_unasked(project):
    report = project.run("def test_it(): ...", "--race-trials=1").report
    schedules = [
        Schedule(conditions={"killed": ["*", "lock", ["here", 1]]}),
        Schedule((Pause(actor="main", at="here", ms=600_000),)),
    ]
    report["tests"][0]["findings"] = [
        {"id": token, "kind": "error", "count": 1, "summary": token, "schedule": token}
        for token in (Token("test_it.py::test_it", one).encode() for one in schedules)
    ]
    project.write(json.dumps(report), "history/night.json")
    entry = project.run(None, "--race-trials=1", "--race-history=history").entry
    assert entry["rechecks"] == []
    assert "only under --race-faults=kill" in entry["notes"][0]
    assert "pauses for over 60 s" in entry["notes"][1]
