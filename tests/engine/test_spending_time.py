"""Which runs get a test's time, and what is said when it's up."""

import itertools
import random
import statistics
from dataclasses import replace

import pytest
from programs import late_store
from simulator import Simulator, read, sleep, start, write

from pytest_raceprobe.experiment.budget import Budget
from pytest_raceprobe.explain import seeds
from pytest_raceprobe.explain.confirm import Gate
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace


@pytest.mark.parametrize("step", [read("value"), sleep(0.01)])
def test_a_test_with_one_actor_gets_natural_trials(step):
    def main():
        yield step

    entry = Simulator(main).probe(trials=200)
    assert entry.natural.trials > 170


def test_natural_trials_get_the_time_where_pauses_hide_the_failure():
    class Hiding(Simulator):
        def run(self, schedule, *, is_counted):
            outcome = super().run(schedule, is_counted=is_counted)
            return replace(outcome, finding=None) if schedule.provoked else outcome

    calls = itertools.count()

    def main():
        yield sleep(0.01)
        assert next(calls) % 3

    entry = Hiding(main).probe(trials=200, max_pause=0.001)
    assert entry.natural.trials > 100


def test_a_test_that_always_fails_is_told_so():
    def main():
        assert (yield read("value"))

    [finding] = Simulator(main).probe(trials=5, explains=True).findings
    assert "it fails every time, so it's no flake" in finding.explanation


def test_a_slow_test_that_fails_at_once_is_paused_before_it_is_run_plainly_again():
    class Logging(Simulator):
        def run(self, schedule, *, is_counted):
            self.origins.append(schedule)
            return super().run(schedule, is_counted=is_counted)

    def store():
        yield sleep(20)
        yield write("value", 1)

    def main():
        yield start(store)
        yield sleep(10)
        assert (yield read("value"))

    simulator = Logging(main)
    simulator.probe(stop_after=1, explains=True)
    assert [one.provoked for one in simulator.origins[:3]] == [False, True, True]


def test_a_slow_test_is_searched_though_there_is_no_time_to_confirm():
    calls = itertools.count()

    def main():
        yield sleep(5)
        assert (yield from first_run_is_late(next(calls)))

    def first_run_is_late(call):
        def store():
            yield sleep(0 if call else 0.05)
            yield write("value", 1)

        yield start(store)
        yield sleep(0.02)
        return (yield read("value"))

    simulator = Simulator(main)
    [finding] = simulator.probe(stop_after=1, explains=True, explain=55).findings
    assert finding.cause.startswith("unconfirmed: ")
    assert finding.schedule
    assert finding.replay is None


def test_the_advice_names_the_limit_that_ran_out():
    def explanation(**limits):
        entry = Simulator(late_store()).probe(stop_after=1, explains=True, **limits)
        return entry.findings[0].explanation

    assert "raise `explain`" in explanation(explain=0.001)
    assert "raise `duration`" in explanation(duration=0.09)


def follows_seeds(fails):
    """Whether seed 0 is taken for the cause, and the runs that it took to tell."""
    fresh, runs = itertools.count(1), []

    def run(schedule, label):
        seed = schedule.conditions.get("random_seed")
        runs.append(seed := next(fresh) if seed is None else seed)
        failure = "it" if fails(seed) else None
        return Attempt(schedule, Trace(), 1.0, failure, seeds={"random_seed": seed})

    experiments = Experiments(run, "it", Budget(lambda: len(runs)))
    schedule = Schedule(conditions={"random_seed": 0})
    return seeds.confirm(experiments, Gate(experiments), schedule, None) is not None, len(runs)


def test_a_seed_is_the_cause_though_most_seeds_fail():
    assert follows_seeds(lambda seed: seed % 4 != 3)[0]


def test_a_failure_that_mostly_comes_by_itself_is_soon_told_from_a_seeds():
    coins = [random.Random(number) for number in range(200)]
    results = [follows_seeds(lambda seed, coin=coin: coin.random() < 0.8) for coin in coins]
    assert sum(is_blamed for is_blamed, _ in results) <= 0.02 * len(results)
    assert statistics.median(runs for _, runs in results) <= 10


@pytest.mark.parametrize(("max_pause", "findings"), [(1.0, 1), (0.005, 0)])
def test_what_the_search_for_a_margin_finds_within_max_pause_is_a_finding(max_pause, findings):
    entry = Simulator(late_store()).probe(trials=2, max_pause=max_pause, explains=True)
    assert (entry.failures, len(entry.findings)) == (0, findings)
    assert 15 < entry.margin.ms < 30


def test_a_margin_is_the_least_over_like_threads():
    def serve():
        yield write("native socket", 1)

    def main():
        for seconds in (8, 8, 2):
            yield write("native socket", None)
            yield start(serve)
            yield sleep(seconds)
            assert (yield read("native socket"))

    margin = Simulator(main).probe(trials=50).margin
    assert (margin.actor, margin.ms) == ("main/serve#3", pytest.approx(2000, rel=0.15))


def test_a_margin_that_does_not_come_again_is_not_given():
    calls = itertools.count(1)

    def main():
        yield from late_store(joined=True)()
        yield sleep(0.5)
        assert next(calls) != 6  # the first run after the trials

    entry = Simulator(main).probe(trials=5)
    assert next(calls) > 7
    assert entry.margin is None
