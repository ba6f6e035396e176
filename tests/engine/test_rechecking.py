"""The verdict on a fix: in the simulator, and for real where it takes a clock or a generator."""

from dataclasses import replace

import pytest
from simulator import Fails, Simulator, join, read, sleep, start, write

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.engine.session import ProbeSession, Request
from pytest_raceprobe.model.seeds import Part
from pytest_raceprobe.report import fixes
from pytest_raceprobe.report.model import Replay
from pytest_raceprobe.report.verdict import judge


def program(wait="sleep", name="store", variable="value", seconds=0.02, other_flake=None):
    def store():
        yield write("other", 1)
        yield write(variable, 1)

    def main():
        thread = yield start(store)
        yield join(thread) if wait == "join" else sleep(seconds)
        assert (yield read(variable))
        if other_flake and next(other_flake):
            raise Fails("another")

    store.__name__ = name
    return main


def rechecked(fixed, **settings):
    before = Simulator(program()).probe(trials=20, stop_after=1, explains=True)
    request = Request("sim", 1, Part(), rechecks=[fixes.to_recheck(before, before.findings[0])])
    loop = ProbeSession(Simulator(fixed), Settings(**{"trials": 12, **settings}), request)
    entry = judge(loop.run())
    return entry.rechecks[0], entry


@pytest.mark.parametrize(
    ("edit", "settings", "verdict"),
    [
        ({}, {}, "still_fails"),
        ({"wait": "join"}, {}, "fixed"),
        ({"wait": "join", "name": "keep", "variable": "result"}, {}, "fixed"),
        ({"wait": "join"}, {"jitter": "off"}, "fixed"),
        ({"wait": "join"}, {"trials": 2}, "unknown"),
        ({"name": "keep"}, {"trials": 2}, "still_fails"),
        ({"name": "keep"}, {"jitter": "off"}, "still_fails"),
        ({"variable": "result"}, {"jitter": "off"}, "still_fails"),
        ({"seconds": 3}, {}, "still_fails"),
        ({"seconds": 3, "name": "keep"}, {}, "still_fails"),
        ({"seconds": 60}, {}, "unknown"),
    ],
)
def test_only_a_real_fix_is_fixed(edit, settings, verdict):
    recheck, entry = rechecked(program(**edit), **settings)
    assert recheck.verdict == verdict, recheck
    assert (entry.outcome == "failed") == (verdict == "still_fails")


def test_another_flake_of_the_test_hides_no_fix():
    every_fifth = (number % 5 == 0 for number in range(1, 10**6))
    recheck, entry = rechecked(program("join", other_flake=every_fifth))
    assert (recheck.verdict, recheck.failures, entry.outcome) == ("fixed", 0, "failed")


def test_the_trials_of_another_shard_overturn_a_verdict():
    recheck, entry = rechecked(program("join"))
    again = Simulator(program()).probe(trials=20).findings
    assert judge(replace(entry, findings=again)).rechecks[0].verdict == "still_fails"
    assert recheck.verdict == "fixed"


@pytest.mark.parametrize(("edit", "verdict"), [({}, "still_fails"), ({"wait": "join"}, "fixed")])
def test_a_pause_that_ended_because_a_wait_was_hidden_proves_no_fix(edit, verdict):
    class Blind(Simulator):
        """It can't see that a sleeping thread will wake, so it holds no actor beside one."""

        def run(self, schedule, *, is_counted):
            outcome = super().run(replace(schedule, patience=1e-6), is_counted=is_counted)
            waits = outcome.evidence.trace.waits
            waits[:] = [
                one._replace(ending="unseen") if one.ending == "idle" else one for one in waits
            ]
            return outcome

    before = Simulator(program()).probe(trials=20, stop_after=1, explains=True)
    rechecks = [fixes.to_recheck(before, before.findings[0])]
    [recheck] = Blind(program(**edit)).probe(trials=12, rechecks=rechecks).rechecks
    assert (recheck.verdict, recheck.failures) == (verdict, 0)


def test_a_pin_has_as_few_trials_as_its_rate_needs():
    rates = [(20, 20), (5, 5), (20, 10), (20, 1)]
    assert [fixes.trials_to_pin(Replay("T", *rate)) for rate in rates] == [2, 4, 9, 20]


SOURCE = """
    import random, threading, time

    def slowly(work):
        thread = threading.Thread(target=work)
        thread.start()
        return thread

    def test_limit():
        done = threading.Event()
        def finish():
            done.set()
        thread = slowly(finish)
        assert done.wait({limit})

    def test_sleep():
        box = []
        def fill():
            box.append(1)
        thread = slowly(fill)
        {wait}
        assert box

    def test_redrawn():
        {extra}
        assert random.random() > 0.3

    def test_mended():
        assert random.random() > {least}
"""


@pytest.mark.slow
def test_limits_sleeps_and_draws(project):
    options = ("--race-trials=16", "--race-seed=1", "--race-stop-after=3")
    before = SOURCE.format(limit=0.2, wait="time.sleep(0.03)", extra="pass", least=0.3)
    first = project.run(before, *options)
    assert [len(test["findings"]) for test in first.report["tests"]] == [1] * 4, first.out
    project.report_path.rename("before.json")
    after = SOURCE.format(limit=5, wait="thread.join(20)", extra="random.random()", least=-1)
    probed = project.run(after, *options, "--race-baseline=before.json", "--race-explain=0")
    limit, wait, redrawn, mended = (test["rechecks"][0] for test in probed.report["tests"])
    verdicts = [one["verdict"] for one in (limit, wait, redrawn, mended)]
    assert verdicts == ["fixed", "fixed", "still_fails", "fixed"], probed.out
    assert limit["margin_before_ms"] < 400 < 4000 < limit["margin_ms"] < 7000
    assert 15_000 < wait["margin_ms"] < 25_000
    assert "the least lateness that fails was" in probed.out
    assert "4 earlier findings: 1 still fails, 3 fixed" in probed.out
