"""What a Pause does, seen from inside the test."""

PRELUDE = """
import threading, time
import pytest
from pytest_raceprobe import Pause, jitter

def pin(*pauses, **more):
    return pytest.mark.raceprobe(1, pauses=[Pause(**pause) for pause in pauses], **more)

def timed(label):
    began = time.monotonic()
    jitter(label)
    return time.monotonic() - began
"""


def test_lengths_visits_and_gates(project):
    probed = project.run(
        PRELUDE
        + """
@pin(dict(actor="main", at="here", ms=50))
def test_every_visit():
    assert min(timed("here"), timed("here")) >= 0.05

@pin(dict(actor="main", at="here", ms=3_600_000, visit=2), dict(actor="main", at="there", ms=1))
def test_other_visits_go_by():
    jitter("here")
    jitter("there")

@pin(dict(actor="main", at="here", ms=3_600_000), max_pause="30ms")
def test_max_pause_caps_it():
    assert timed("here") >= 0.03

@pin(dict(actor="main", at="here", ms=1500), timeout=1)
def test_a_pause_is_no_hang():
    assert timed("here") >= 1.5

def produce(made):
    time.sleep(0.05)
    made.append("it")
    jitter("made")

@pytest.mark.parametrize("gate", [
    pytest.param(gate, marks=pin(dict(actor="main", at="consume", ms=3_600_000, until=gate)))
    for gate in ("made", 'test_it::produce::made.append("it")', "test_it::produce::<return>")
], ids=["label", "line", "return"])
def test_until(gate):
    made = []
    thread = threading.Thread(target=produce, args=(made,))
    thread.start()
    jitter("consume")
    assert made
    thread.join()

@pin(dict(actor="main", at="here", ms=50, until="own"))
def test_its_own_passing_opens_no_gate():
    jitter("own")
    assert timed("here") >= 0.05

@pin(dict(actor="main", at="here", ms=1, on="cuda"))
def test_no_stream_to_stall():
    jitter("here")

def test_jitter_does_nothing_unprobed():
    assert jitter("here") is None
"""
    )
    probed.result.assert_outcomes(passed=8, failed=2)
    for name in ("test_other_visits_go_by", "test_no_stream_to_stall"):
        [pause] = probed[name]["unreached"]
        assert f"no trial reached the pinned pause {pause}" in probed.out


def test_random_sleeps_follow_the_seed(project):
    project.write(
        """
        import os
        from pytest_raceprobe import jitter
        from pytest_raceprobe.agent.session import state
        from pytest_raceprobe.model.records import WaitBegan

        def test_it():
            for step in range(3):
                jitter("step")
            waits = [one for one in state.probe.log.records if isinstance(one, WaitBegan)]
            pauses = [(one.actor, one.site, one.visit, one.rule, one.kind) for one in waits]
            with open(os.environ["PYTEST_CURRENT_TEST"][:7] + ".log", "a") as log:
                print(pauses, file=log)
        """
    )

    def pauses(seed):
        project.run(None, "--race-trials=6", "--race-jitter=random", f"--race-seed={seed}")
        log = project.path / "test_it.log"
        text = log.read_text()
        log.unlink()
        return text

    first = pauses(1)
    assert "main" in first
    assert pauses(1) == first != pauses(2)
