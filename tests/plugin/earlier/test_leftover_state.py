"""What a test may leave behind is seen, named and undone; and a list of suspects is narrowed."""

import collections
import functools
import os
import subprocess
import sys
import threading
import types
from unittest import mock

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from pytest_raceprobe.experiment.shrink import fewest
from pytest_raceprobe.plugin.earlier import hunches, state, walk


def changes(parts):
    return [change for part in parts for change in part.changes()]


def test_changes_to_objects_are_named_and_undone_and_no_code_of_theirs_is_run():
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

        __eq__ = __repr__ = __getattribute__

    app = types.ModuleType("app")
    app.Config = type("Config", (), {"strict": False, "__module__": "app"})
    app.client = types.SimpleNamespace(options={"hosts": ["a"]}, touchy=Touchy())
    app.jobs, app.fetch, app.home = collections.deque(), len, functools.cache(lambda: "/")
    app.add = lambda one, seen=[]: seen.append(one)
    parts = list(walk.Walk().parts([("app", app, walk.OWN_DEPTH)]))

    app.Config.strict = True
    app.client.options["hosts"].append("b")
    app.client.touchy = Touchy()
    app.jobs.append(1)
    app.fetch = mock.Mock()
    app.home()
    app.add(1)
    assert {one.name: one.kind for one in changes(parts)} == {
        "app.Config.strict": "global",
        "app.client.options['hosts']": "global",
        "app.client.touchy": "global",
        "app.jobs": "global",
        "app.fetch": "patch",
        "app.home": "cache",
        "app.add.__defaults__[0]": "global",
    }
    for change in changes(parts):
        change.undo()
    assert changes(parts) == []


def test_changes_to_the_process_are_named_and_undone(tmp_path, monkeypatch):
    parts, stop = list(state.of_the_process()), threading.Event()
    monkeypatch.setenv("RACEPROBE_TEST_LEFT", "1")
    monkeypatch.chdir(tmp_path)

    def poll():
        stop.wait()

    thread = threading.Thread(target=poll)
    thread.start()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE):
        found = {one.kind: one for one in changes(parts)}
        stop.set()
        thread.join()
        for kind in ("variable", "folder", "child"):
            found[kind].undo()
    assert (found["variable"].name, found["thread"].name) == ("RACEPROBE_TEST_LEFT", "poll")
    assert changes(parts) == []
    assert "RACEPROBE_TEST_LEFT" not in os.environ


@pytest.mark.torch
def test_a_process_group_is_seen_and_destroyed():
    import torch.distributed as dist

    parts = [part for part in state.of_the_process() if "group" in part.name]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        [change] = changes(parts)
        change.undo()
        assert (change.kind, dist.is_initialized()) == ("group", False)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def test_a_test_that_reaches_the_same_rare_name_through_a_helper_is_the_first_hunch(pytester):
    source = """
        import os, pytest

        def use_ranks(count): os.environ["WORLD"] = count
        @pytest.fixture
        def four_ranks(): use_ranks("4")

        def test_victim(): assert "WORLD" not in os.environ
        def test_polluter(four_ranks): ...
        def test_unrelated(): ...
        @pytest.mark.parametrize("number", range(20))
        def test_common(number): os.environ.get("HOME")
    """
    items, _ = pytester.inline_genitems(pytester.makepyfile(source), "-pno:asyncio")
    victim, polluter, unrelated, *common = items
    ranked = hunches.likeliest(victim, [polluter, unrelated, *common])
    assert ranked[0] is polluter
    assert unrelated not in ranked


@seed(0)
@given(
    st.integers(1, 200).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=3))
    )
)
def test_narrowing_finds_exactly_the_needed_members_in_order_and_in_few_runs(case):
    count, needed = case
    runs = []

    def fails(members):
        runs.append(members)
        return needed <= set(members)

    assert fewest(range(count), fails) == sorted(needed)
    assert all(members == sorted(members) for members in runs)
    assert len(runs) <= 2 * len(needed) * count.bit_length()
