"""The trial loop and its rules for what counts, in simulated time."""

import itertools
from dataclasses import replace

import pytest
from programs import ALL, inverted_locks, late_store
from simulator import Fails, Simulator, sleep, take

from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.model.schedule import Tracing
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.report.model import Counts, Finding

OURS = Finding("ours", "error", 1, "a failure")


def failing_every(period, seconds=0.01):
    calls = itertools.count(1)

    def main():
        yield sleep(seconds)
        assert next(calls) % period

    return main


def correct():
    return failing_every(10**9)


class Altered(Simulator):
    """Passes each outcome through a function, to act out what only real processes do."""

    def __init__(self, main, alter):
        super().__init__(main)
        self.alter, self.has_templates = alter, True

    def run(self, schedule, *, is_counted):
        return self.alter(self, super().run(schedule, is_counted=is_counted))

    def end_templates(self):
        self.has_templates = False


@pytest.mark.parametrize(
    ("limits", "stopped_by", "trials"),
    [
        ({}, "trials", 300),
        ({"stop_after": 3}, "failures", 30),
        ({"trials": None, "duration": 0.345}, "time", 35),
        ({"trials": 5, "duration": 3600}, "trials", 5),
        ({"trials": 1000, "duration": 0.045}, "time", 5),
        ({"trials": None, "budget": 0.195}, "time", 20),
    ],
)
def test_the_first_limit_stops_the_trials(limits, stopped_by, trials):
    entry = Simulator(failing_every(10)).probe(jitter="off", **limits)
    assert (entry.stopped_by, entry.natural) == (stopped_by, Counts(trials, trials // 10))


@pytest.mark.parametrize("jitter", ["auto", "random"])
def test_one_trial_in_five_is_natural_and_the_seed_says_which(jitter):
    first, again, other = (
        Simulator(late_store(joined=True), seed).probe(trials=40, jitter=jitter).strip
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first[0] == "."
    assert [first[at : at + 5].count(".") for at in range(0, 40, 5)] == [1] * 8


@pytest.mark.parametrize("race", ALL)
def test_a_finding_has_a_replay_and_explaining_enters_no_rate(race):
    entry = Simulator(race()).probe(trials=300, stop_after=1, explains=True, explain=600)
    [finding] = entry.findings
    assert (entry.failures, finding.replay.control.failures) == (1, 0)
    assert finding.replay.failures == finding.replay.trials >= 5
    assert Simulator(race(), 1)(Token.decode(finding.replay.token).schedule).failure


@pytest.mark.parametrize(("slowest", "limit"), [(2.0, 20), (None, None)])
def test_a_hangs_replay_carries_the_time_limit_if_one_was_learned(slowest, limit):
    simulator = Simulator(inverted_locks())
    if slowest:
        simulator.limit.learn(slowest)
    [finding] = simulator.probe(stop_after=1, explains=True).findings
    assert (finding.kind, Token.decode(finding.replay.token).timeout) == ("hang", limit)


def test_two_bugs_are_two_findings():
    calls = itertools.count(1)

    def main():
        yield sleep(0.01)
        if (call := next(calls) % 10) < 3:
            raise Fails("seldom" if call == 0 else "often")

    entry = Simulator(main).probe(trials=100, jitter="off")
    assert [(one.id, one.count) for one in entry.findings] == [("often", 20), ("seldom", 10)]


def test_a_skip_that_only_a_pause_brings_on_ends_nothing():
    def skip_if_provoked(simulator, outcome):
        return replace(
            outcome, result=Result(skipped="slow" if outcome.schedule.provoked else None)
        )

    entry = Altered(correct(), skip_if_provoked).probe(trials=20)
    assert (entry.skipped, entry.natural) == (None, Counts(20, 0))


def test_a_failure_that_comes_with_tracing_alone_is_not_counted():
    def fail_if_traced(simulator, outcome):
        return replace(outcome, finding=OURS if outcome.schedule.tracing > Tracing.NAMED else None)

    entry = Altered(late_store(joined=True), fail_if_traced).probe(trials=20)
    assert (entry.trials, entry.findings) == (20, ())
    assert "raceprobe's doing" in entry.notes[0]


def test_a_failure_that_comes_only_warm_is_not_counted():
    def fail_if_warm(simulator, outcome):
        is_warm = simulator.has_templates and not outcome.schedule.cold
        return replace(outcome, warm=is_warm, finding=OURS if is_warm else None)

    entry = Altered(late_store(joined=True), fail_if_warm).probe(trials=20, explains=True)
    assert (entry.trials, entry.findings) == (20, ())
    assert "only when children were started warm" in entry.notes[0]


def test_the_echoes_of_a_hang_that_wedges_a_fixture_are_not_counted():
    calls = itertools.count(1)

    def main():
        for _ in range(1 + (next(calls) > 10)):
            yield take("lock")

    simulator = Simulator(main)
    simulator.left_stuck_threads = True
    entry = simulator.probe(jitter="off", wide_fixtures=True)
    assert (entry.natural, entry.stopped_by) == (Counts(11, 1), "failures")
    assert "wedged a wider fixture" in entry.notes[0]


def test_an_error_of_ours_keeps_the_counts():
    def break_down(simulator, outcome):
        return outcome if simulator.seconds < 0.075 else {}["oops"]

    entry = Altered(failing_every(2), break_down).probe(jitter="off")
    assert entry.natural == Counts(7, 3)
    assert "KeyError: 'oops'" in entry.error
