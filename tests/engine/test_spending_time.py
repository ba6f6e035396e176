"""Which runs get a test's time, and what is said when it's up."""

import itertools
import random
from dataclasses import replace

import pytest
from programs import late_store, lost_update
from simulator import Simulator, read, sleep

from pytest_raceprobe.explain import seeds
from pytest_raceprobe.explain.confirmation import Confirmation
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
    assert "fails the same way every time" in finding.explanation


def test_a_schedule_that_was_not_confirmed_is_put_into_words():
    [finding] = Simulator(lost_update()).probe(stop_after=1, explains=False).findings
    assert finding.cause.startswith("unconfirmed, from one failing run: ")
    assert finding.resource == "count"


def test_the_advice_names_the_limit_that_ran_out():
    def explanation(**limits):
        entry = Simulator(late_store()).probe(stop_after=1, explains=True, **limits)
        return entry.findings[0].explanation

    assert "raise `explain`" in explanation(explain=0.001)
    assert "raise `duration`" in explanation(duration=0.09)


def follows_seeds(fails):
    """Whether seed 0 is taken for the cause, and the runs that it took to tell."""
    fresh, runs = itertools.count(1), []

    def run(schedule, errand):
        seed = schedule.conditions.get("random_seed")
        runs.append(seed := next(fresh) if seed is None else seed)
        failure = "it" if fails(seed) else None
        return Attempt(schedule, Trace(), 1.0, failure, seeds={"random_seed": seed})

    result = Confirmation(Schedule(conditions={"random_seed": 0}), None)
    return seeds.follows_seeds(Experiments(run, "it", lambda: 1000), result), len(runs)


def test_a_seed_is_the_cause_though_most_seeds_fail():
    assert follows_seeds(lambda seed: seed % 4 != 3)[0]


def test_a_failure_that_mostly_comes_by_itself_is_soon_told_from_a_seeds():
    for number in range(30):
        luck = random.Random(number)
        is_blamed, runs = follows_seeds(lambda seed, luck=luck: luck.random() < 0.8)
        assert not is_blamed
        assert runs <= 20


@pytest.mark.parametrize(("max_pause", "findings"), [(1.0, 1), (0.005, 0)])
def test_what_the_search_for_a_margin_finds_within_max_pause_is_a_finding(max_pause, findings):
    entry = Simulator(late_store()).probe(trials=2, max_pause=max_pause, explains=True)
    assert (entry.failures, len(entry.findings)) == (0, findings)
    assert 15 < entry.margin.ms < 30
