from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe.diagnose.evidence import Evidence
from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.engine.tally import Tally
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.report.model import Entry, Finding
from pytest_raceprobe.report.runs.merge import merge_entries


def tallied(trials):
    tally = Tally()
    for provoked, symptom in trials:
        finding = symptom and Finding(symptom, "error", 1, symptom)
        tally.add(Outcome(Schedule(provoked=provoked), Result(), Evidence(), 0.01, finding))
    return tally.fill(Entry("test"))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([None, "a", "b"]))), st.integers(0, 9))
def test_the_tallies_of_two_shares_merge_into_that_of_the_whole(trials, cut):
    whole = merge_entries([tallied(trials)])
    assert merge_entries([tallied(trials[:cut]), tallied(trials[cut:])]) == whole
    failed = [number for number, (_, symptom) in enumerate(trials, 1) if symptom]
    assert (whole.trials, whole.failures) == (len(trials), len(failed))
    assert whole.first_failure == min(failed, default=None)
    assert whole.provoked.trials == sum(provoked for provoked, _ in trials)
