"""Lining up the collectives of one group."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe.diagnose.collectives import compare, is_unrecorded, line_up
from pytest_raceprobe.diagnose.evidence import Evidence
from pytest_raceprobe.model.records import CollectivesDumped, ProcessBegan
from pytest_raceprobe.report.model import Collective

quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)
programs = st.lists(
    st.sampled_from(["all_reduce", "barrier", "broadcast"]), min_size=1, max_size=12
)


def issue(*by_rank):
    return [
        Collective(rank, "default", position, op, thread=f"rank{rank}")
        for rank, ops in enumerate(by_rank)
        for position, op in enumerate(ops, 1)
    ]


@quick
@given(programs, st.integers(1, 5))
def test_ranks_that_agree_are_not_accused(program, size):
    assert compare(issue(*[program] * size), set(range(size))).disagreement is None


@quick
@given(programs, st.data())
def test_the_first_difference_is_named_whichever_rank_has_it(program, data):
    at = data.draw(st.integers(0, len(program) - 1))
    odd = [*program[:at], "gather", *["scatter"] * data.draw(st.integers(0, 3))]
    found = [compare(issue(*order), {0, 1}) for order in ([program, odd], [odd, program])]
    assert found[0].disagreement.key == found[1].disagreement.key
    assert found[0].disagreement.detail.startswith(f"collective {at + 1} ")
    assert at + 1 in {one.position for one in found[0].shown}


@quick
@given(programs, st.data())
def test_a_rank_that_stops_short_is_named(program, data):
    at = data.draw(st.integers(0, len(program) - 1))
    found = compare(issue(program, program[:at], program), {0, 1, 2}).disagreement
    assert found.summary == f"rank1 never arrived at {program[at]}"


def evidence_of(*by_rank, backend="gloo", **more):
    """Each rank's entries are (pg_id, position, op), or None if it left no record."""
    evidence = Evidence()
    for rank, calls in enumerate(by_rank):
        entries = [
            {"profiling_name": f"{backend}:{op}", "process_group": ["0", "default_pg"]}
            | {"pg_id": pg_id, "collective_seq_id": position, "input_sizes": [], "input_dtypes": []}
            | more
            for pg_id, position, op in calls or ()
        ]
        record = CollectivesDumped(rank, [json.dumps({"entries": entries}).encode()], 1)
        begin = ProcessBegan(f"rank{rank}", 100 + rank, 1, 0.0, 0.0, True)
        evidence.add_log([begin] if calls is None else [begin, record])
    return evidence


def test_a_rank_without_a_record_is_not_called_absent():
    assert line_up(evidence_of([(0, 1, "barrier")], None), 0).disagreement is None


def test_nccls_summary_of_a_batch_of_messages_is_no_collective():
    both = [(0, 1, "all_reduce")]
    evidence = evidence_of([*both, (0, 1, "coalesced")], both, backend="nccl")
    assert line_up(evidence, 0).disagreement is None


def test_a_collective_of_nccl_is_finished_before_its_watchdog_retires_it():
    def finished(state):
        evidence = evidence_of([(0, 1, "barrier")], backend="nccl", state=state, retired=False)
        return [one.finished for one in line_up(evidence, 0).shown]

    assert (finished("completed"), finished("started")) == ([True], [False])


def test_a_torch_without_a_recorder_is_told_from_ranks_that_did_nothing():
    def is_missing(*dumps):
        evidence = Evidence()
        evidence.add_log(
            [ProcessBegan("rank0", 100, 1, 0.0, 0.0, True), CollectivesDumped(0, list(dumps), 1)]
        )
        return is_unrecorded(evidence)

    ours = b'{"pg_config": {}}'
    assert (is_missing(ours), is_missing(b'{"entries": []}', ours)) == (True, False)


def test_a_group_made_anew_is_not_compared_with_the_old_one():
    first = (0, 1, "all_reduce")
    found = line_up(evidence_of([first, (1, 1, "barrier")], [first]), 0).disagreement
    assert (found.key, found.summary) == (None, "rank1 never arrived at barrier")


def in_threads(*by_rank):
    return [
        Collective(rank, "default", position, op, thread=f"rank{rank}{thread}")
        for rank, calls in enumerate(by_rank)
        for position, (op, thread) in enumerate(calls, 1)
    ]


def test_autograds_thread_works_for_its_caller():
    backward, step, save = ("all_reduce", "/autograd"), ("barrier", ""), ("barrier", "/save")
    skipped_backward = in_threads([step, backward], [step, step])
    assert compare(skipped_backward, {0, 1}).disagreement.key[0] == "ops"
    beside_a_saver = in_threads([step, backward], [step, save])
    assert compare(beside_a_saver, {0, 1}).disagreement.key[0] == "threads"


def test_nccls_entries_are_read_too():
    evidence = evidence_of([(0, 1, "all_reduce")], [(0, 1, "broadcast")], backend="nccl")
    assert "group default (nccl)" in line_up(evidence, 0).disagreement.detail
