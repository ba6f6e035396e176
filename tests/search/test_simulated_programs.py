"""Strategies and passes, against modelled programs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import inverted_locks, late_store, lost_update, relink, together, two_locked_stages
from simulator import Simulator, join, read, release, sleep, start, take, write

from pytest_raceprobe.explain.contrast import IN_TURNS
from pytest_raceprobe.explain.story import tell
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search.conflicts import find_conflicts
from pytest_raceprobe.search.strategies import STRATEGIES

quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)


RACES = [late_store, lost_update, two_locked_stages, inverted_locks, relink]


@pytest.mark.parametrize("race", RACES)
@pytest.mark.parametrize("seed", range(3))
def test_a_race_is_found_and_its_explanation_fails_again(race, seed):
    simulator = Simulator(race(), seed)
    assert simulator(Schedule()).failure is None
    result = simulator.explain(simulator.search(trials=40))
    assert (result.replay.failures, result.replay.trials, result.control.failures) == (20, 20, 0)
    pauses = result.schedule.pauses
    assert all(pause.ms is None for pause in pauses)
    assert any(pause.is_order for pause in pauses)
    assert len(pauses) <= (3 if race is relink else 1)
    assert len({event.actor for event, _ in tell(result.attempt).steps}) == 2


@pytest.mark.parametrize("race", [late_store, lost_update, two_locked_stages, inverted_locks])
def test_the_first_flip_or_the_second_finds_a_plain_race(race):
    assert Simulator(race()).search(trials=4, strategies=["reverse"]) is not None


def test_two_orders_at_once_need_a_schedule_to_build_on():
    assert Simulator(relink()).search(60, ["reverse"]) is None
    assert Simulator(relink()).search(60, ["reverse", "build_on"]) is not None


def test_a_strategy_with_nothing_to_try_pauses_nobody():
    assert Simulator(late_store()).search(200, ["streams"]) is None


@pytest.mark.parametrize("name", ["reverse", "give_way", "starve", "outlast", "sleeps"])
def test_a_strategy_runs_alone(name):
    simulator = Simulator(late_store())
    assert simulator.search(200, [name]) is not None
    assert set(simulator.origins) == {"natural", "survey", name}


def test_every_strategy_has_a_name_of_its_own():
    assert len({strategy.name for strategy in STRATEGIES}) == len(STRATEGIES)


def test_the_cause_is_the_two_nearest_lines_and_the_fix_rules_it_out():
    simulator = Simulator(late_store())
    result = simulator.explain(simulator.search(10, ["starve"]))
    story = tell(result.attempt)
    assert [step.site for step, _ in story.steps] == [
        "sim::main::read value",
        "sim::store::write value",
    ]
    [order] = story.causes
    assert (order.first.mode, order.second.mode) == ("read", "write")
    assert story.resource == "value"
    fixed = Simulator(late_store(joined=True))(result.schedule)
    assert (fixed.failure, fixed.trace.waits[0].ending) == (None, "idle")


def test_a_failure_that_owed_everything_to_luck_is_explained_from_its_trace():
    simulator = Simulator(lost_update(), preemption=0.1)
    lucky = next(one for _ in range(999) if (one := simulator(Schedule(records="all"))).failure)
    result = simulator.explain(lucky)
    assert result.is_reliable
    assert result.schedule.pauses


def test_a_race_that_always_fails_is_explained_by_the_order_that_passes():
    def store():
        yield sleep(0.02)
        yield write("value", 1)

    def main():
        thread = yield start(store)
        value = yield read("value")
        yield join(thread)
        assert value

    simulator = Simulator(main)
    failed = simulator(IN_TURNS)
    result = simulator.explain(failed, is_unavoidable=True)
    assert (result.is_confirmed, result.contrast.rate, result.control.rate) == (True, 0, 1)
    assert tell(result.attempt).resource == "value"


def test_a_failure_that_no_order_prevents_is_blamed_on_none():
    def check():
        assert (yield read("value")) == 2

    def store():
        yield write("value", 1)

    simulator = Simulator(together(store, store, check=check))
    failed = simulator(IN_TURNS)
    assert simulator.explain(failed, is_unavoidable=True) is None
    assert "contrast" in simulator.origins


def test_explaining_stops_when_its_time_is_up():
    simulator = Simulator(relink())
    failed = simulator.search(40)
    before = len(simulator.origins)
    simulator.explain(failed, runs=3)
    assert len(simulator.origins) == before + 3


def test_a_pass_counts_its_pairs():
    def produce():
        yield write("data", 1)
        yield write("ready", 1)

    def consume():
        while not (yield read("ready")):
            yield sleep(0.01)
        assert (yield read("data"))

    simulator = Simulator(together(produce, consume))
    assert simulator.search(30) is None
    knowledge = simulator.knowledge
    assert (len(knowledge.pairs), len(knowledge.both_ways), len(knowledge.ordered)) == (2, 1, 1)


ACCESSES = st.lists(st.tuples(st.sampled_from([read, write]), st.sampled_from("xy")), max_size=4)


def worker(accesses, number, *, locked):
    def work():
        if locked:
            yield take("lock")
        yield write("owner", number)
        for access, name in accesses:
            yield access(name, number)
        assert (yield read("owner")) == number
        if locked:
            yield release("lock")

    work.__name__ = f"work{number}"
    return work


@quick
@given(st.lists(ACCESSES, min_size=2, max_size=3), st.integers(0, 9))
def test_accesses_that_are_all_locked_yield_no_finding(programs, seed):
    workers = [worker(accesses, number, locked=True) for number, accesses in enumerate(programs)]
    assert Simulator(together(*workers), seed, preemption=0.2).search(15) is None


@quick
@given(st.lists(ACCESSES, min_size=2, max_size=3))
def test_starts_and_joins_leave_no_conflict(programs):
    def main():
        for number, accesses in enumerate(programs):
            yield write("x")
            yield join((yield start(worker(accesses, number, locked=False))))

    assert find_conflicts(Simulator(main)(Schedule()).trace) == []


@quick
@given(st.lists(ACCESSES, min_size=2, max_size=3), st.integers(0, 9))
def test_an_explained_schedule_fails_again(programs, seed):
    workers = [worker(accesses, number, locked=False) for number, accesses in enumerate(programs)]
    simulator = Simulator(together(*workers), seed)
    result = simulator.explain(simulator.search(40))
    assert Simulator(together(*workers), seed + 1)(result.schedule).failure == "assertion"
