"""How often each verdict is wrong, over seeded runs of the whole engine in the simulator.

docs/how-it-works/verdicts.md states these rates. benchmarks/calibration.py measures them on real
processes.
"""

import pytest
from programs import ALL, late_store, lost_update, three_orders, together
from simulator import (
    Simulator,
    chance,
    feels,
    join,
    read,
    release,
    signal,
    sleep,
    spawn,
    start,
    take,
    wait,
    write,
)

from pytest_raceprobe.report import fixes
from pytest_raceprobe.report.verdict import judge

UNTIL_EXPLAINED = {"stop_after": 1, "explains": True, "explain": 600}


def share(is_so, seeds):
    return sum(bool(is_so(seed)) for seed in range(seeds)) / seeds


def coin(rate):
    """It fails by chance, beside two harmless threads."""

    def work():
        yield write("last", 1)
        yield read("last")

    def check():
        yield sleep(0.01)
        assert not (yield chance(rate))

    return together(work, work, check=check)


def coin_beside_a_poller(rate):
    """Any pause makes the poller's limit run out, which has nothing to do with the failure."""

    def poll():
        while not (yield wait("stop", 0.005)):
            pass

    def main():
        thread = yield start(poll)
        yield write("state", 1)
        yield signal("stop")
        yield join(thread)
        assert not (yield chance(rate))

    return main


def late_store_or_chance(rate):
    """The store is late by itself so often, and a pause can make it late every time."""

    def store():
        if (yield chance(rate)):
            yield sleep(0.04)
        yield write("value", 1)

    def main():
        thread = yield start(store)
        yield sleep(0.02)
        value = yield read("value")
        yield join(thread)
        assert value

    return main


def has_confirmed_cause(simulator):
    findings = simulator.probe(trials=300, **UNTIL_EXPLAINED).findings
    return any(one.confirmed and one.pauses for one in findings)


@pytest.mark.parametrize(("rate", "warm"), [(0.3, False), (0.5, False), (0.5, True), (0.8, False)])
def test_a_failure_that_no_order_decides_seldom_gets_a_confirmed_cause(rate, warm):
    assert (
        share(lambda seed: has_confirmed_cause(Simulator(coin(rate), seed, warm=warm)), 100) <= 0.02
    )


@pytest.mark.parametrize("shortcut", ["warm", "clock"])
@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
def test_a_real_failure_is_seldom_dropped_as_ours(rate, shortcut):
    met = dropped = 0
    for seed in range(150):
        simulator = Simulator(coin(rate), seed, **{shortcut: True})
        entry = judge(simulator.probe(trials=20))
        met += simulator.failures > 0
        dropped += simulator.failures > 0 and entry.outcome != "failed"
    assert met >= 30
    assert dropped <= 0.01 * met


def test_a_real_failure_is_seldom_excused_as_timing():
    met = excused = 0
    for seed in range(150):
        entry = judge(Simulator(coin_beside_a_poller(0.05), seed).probe(trials=20))
        met += bool(entry.findings)
        excused += bool(entry.findings) and entry.outcome != "failed"
    assert met >= 50
    assert excused <= 0.01 * met


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (three_orders(), three_orders("piece")),
        (three_orders(), three_orders()),
        (lost_update(),) * 2,
    ],
    ids=["three orders, reworded", "three orders", "one order"],
)
def test_a_kept_bug_is_seldom_called_fixed(before, after):
    def is_called_fixed(seed):
        earlier = Simulator(before, seed).probe(trials=600, **UNTIL_EXPLAINED)
        rechecks = [fixes.to_recheck(earlier, earlier.findings[0])]
        later = Simulator(after, 1000 + seed).probe(trials=50, rechecks=rechecks)
        return later.rechecks[0].verdict == "fixed"

    assert share(is_called_fixed, 40) <= 0.05


@pytest.mark.parametrize("race", ALL)
def test_a_true_race_is_confirmed(race):
    entries = [Simulator(race(), seed).probe(trials=300, **UNTIL_EXPLAINED) for seed in range(20)]
    found = [entry.findings[0] for entry in entries if entry.findings]
    assert len(found) >= 15
    assert sum(bool(one.confirmed and one.pauses) for one in found) >= 0.95 * len(found)


@pytest.mark.parametrize("rate", [1 / 3, 0.6])
def test_a_true_race_is_confirmed_though_it_often_fails_left_alone(rate):
    race = late_store_or_chance(rate)
    assert share(lambda seed: has_confirmed_cause(Simulator(race, seed)), 100) >= 0.95


@pytest.mark.parametrize("part", ["warm", "clock", "tracer"])
def test_a_failure_that_is_ours_is_dropped(part):
    def main():
        yield from late_store(joined=True)()
        assert not (yield feels(part))

    def passes(seed):
        simulator = Simulator(main, seed, warm=part == "warm", clock=part == "clock")
        return judge(simulator.probe(trials=12)).outcome == "passed"

    assert share(passes, 20) == 1


def test_each_of_two_failures_that_are_ours_is_dropped():
    def main():
        yield from late_store(joined=True)()
        if (yield chance(0.5)):
            assert not (yield feels("warm"))
        assert (yield feels("warm")) is False

    def findings(seed):
        return Simulator(main, seed, warm=True).probe(trials=12).findings

    assert share(findings, 20) <= 0.1


def test_a_race_that_tracing_only_tips_is_kept():
    def publish():
        if (yield feels("tracer")):
            yield sleep(0.05)
        yield write("native shard", 1)

    def helper():
        yield read("unrelated")

    def load():
        yield sleep(0.02)
        assert (yield read("native shard"))

    def main():
        ranks = [(yield start(helper)), (yield start(helper))]
        ranks += [(yield spawn(publish)), (yield spawn(load))]
        for rank in ranks:
            yield join(rank)

    assert judge(Simulator(main).probe(trials=4)).outcome == "failed"


def impatient():
    def finish():
        yield signal("done")

    def main():
        yield start(finish)
        assert (yield wait("done", 0.2))

    return main


def deposits_without_the_lock():
    def deposit():
        is_held = yield take("lock", 0.2)
        balance = yield read("balance")
        yield write("balance", (balance or 0) + 10)
        if is_held:
            yield release("lock")

    def check():
        assert (yield read("balance")) == 20

    return together(deposit, deposit, check=check)


@pytest.mark.parametrize(
    ("program", "kind"), [(impatient, "timing"), (deposits_without_the_lock, "error")]
)
def test_giving_up_is_timing_only_if_it_is_merely_reported(program, kind):
    def kinds(seed):
        return [one.kind for one in Simulator(program(), seed).probe(trials=60).findings]

    assert share(lambda seed: kinds(seed) == [kind], 20) >= 0.95
