import contextlib
import datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe.config.options import PER_RUN, PER_TEST
from pytest_raceprobe.config.settings import read_marker, read_run
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.seeds import Part, is_natural

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def run_with(**options):
    named = {f"race_{name}": value for name, value in options.items()}
    return read_run(named.get, Path("/here"), {}.get, Path("/ini"))


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *(("trials", typed, 1000) for typed in ("1_000", "1,000", " 1000 ", "1e3", 1e3)),
        *(("duration", typed, 90) for typed in (90, "90", "90s", "1.5m", "1.5 MIN", "1m 30s")),
        ("duration", datetime.timedelta(hours=1), 3600),
        ("max_pause", "250ms", 0.25),
        ("explain", 0, 0),
        *(("max_rate", typed, 0.01) for typed in (0.01, "0.01", "1%", "1 %")),
        ("jitter", "OFF", "off"),
        *(("focus", typed, ("a.b", "c")) for typed in ("a.b,c", "a.b, c", ["a.b", "c"])),
        ("focus", datetime, ("datetime",)),
        ("isolate", "yes", True),
    ],
)
def test_ordinary_spellings(name, typed, meant):
    assert read_marker((), {name: typed}) == {name: meant}


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *(("trials", typed) for typed in ("0", "-1", "1.5", "nan", "1e12", "")),
        *(("duration", typed) for typed in ("0", "inf", "-1s", "5 days", "m", "9" * 308 + "h")),
        *(("max_rate", typed) for typed in ("2", "100%", "-1%", "%")),
        *(("shard", typed) for typed in ("0/2", "3/2", "2")),
        *(("html", typed) for typed in ("", "out/")),
    ],
)
def test_a_bad_value_is_quoted_with_its_option(name, typed):
    with pytest.raises(UsageError, match=f"--race-{name.replace('_', '-')} must be .*, not '"):
        run_with(**{name: typed})


def test_a_shard_needs_a_seed_which_may_be_of_any_size():
    with pytest.raises(UsageError, match="needs --race-seed"):
        run_with(shard="1/2")
    assert run_with(shard="1/2", seed="1_000_000_000_000_000_001").seed == 10**18 + 1


@seeded
@given(
    st.sampled_from([option.name for option in (*PER_TEST, *PER_RUN)]),
    st.text("0123456789.,_%/e- smh") | st.text() | st.floats() | st.integers() | st.booleans(),
)
def test_any_value_is_either_read_or_refused_as_a_usage_error(name, typed):
    if name != "replay" or isinstance(typed, str):
        with contextlib.suppress(UsageError):
            assert run_with(**{name: typed}).for_test({}).trials != 0


@seeded
@given(st.integers(1, 200), st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_shards_and_their_workers_run_each_trial_once(trials, workers):
    parts = [
        Part(shard, len(workers)).split(Part(worker, count))
        for shard, count in enumerate(workers)
        for worker in range(count)
    ]
    assert [index for part in parts for index in part.indexes(trials)] == list(range(trials))


@seeded
@given(st.integers(0), st.text(), st.integers(0, 10**9))
def test_each_five_trials_have_one_natural_and_the_first_is_one(seed, test, block):
    assert is_natural(seed, test, 0)
    assert sum(is_natural(seed, test, 5 * block + place) for place in range(5)) == 1
