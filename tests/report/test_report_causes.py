"""Orders, conditions and what a pass is worth, in every format and through a merge."""

import html
import textwrap
from dataclasses import replace

import pytest
from report_samples import MISSING_FILE, READS_EARLY, SET_ORDER, entry, report

from pytest_raceprobe.plugin.output.result import ProbeResult, as_reports
from pytest_raceprobe.report.formats.html import render as render_html
from pytest_raceprobe.report.formats.markdown import render as render_markdown
from pytest_raceprobe.report.model import Pairs
from pytest_raceprobe.report.runs.merge import merge_entries
from pytest_raceprobe.report.text import terminal

NEVER_FAILED = replace(MISSING_FILE, replay=replace(MISSING_FILE.replay, failures=0))


def junit(test):
    _, call, _ = as_reports(ProbeResult(test, 0, 0, 1, None, ("test_a.py", 0, "test_a")))
    return f"{call.longrepr} {call.user_properties}"


RENDERERS = {
    "terminal": lambda test: "\n".join(terminal.entry_lines(test)),
    "markdown": lambda test: render_markdown([report(test)], None, 2**20),
    "html": lambda test: html.unescape(render_html([report(test)])),
    "junit": junit,
}
every_format = pytest.mark.parametrize("render", RENDERERS.values(), ids=RENDERERS)


def test_a_cause_has_two_sides():
    shown = terminal.entry_lines(entry("0/6", "14/24", findings=(READS_EARLY,)))
    assert textwrap.dedent("\n".join(shown[4:])) == textwrap.dedent("""\
        FileNotFoundError in rank1 at test_ckpt.py:21, 14 trials, new
          message [Errno 2] No such file or directory: 'weights.pt'
          cause   rank1 reads weights.pt before rank0 writes it
                    1  rank1  torch/serialization.py:740  open(name, mode)
                         via  test_ckpt.py:21             state = torch.load(path)
                    2  rank0  test_ckpt.py:18             torch.save(model.state_dict(), path)
                  nothing orders these two lines
          replay  fails 20/20 in this order, 0/20 left alone
                  pytest t --race-replay=TOKEN
          pin     import pytest
                  from pytest_raceprobe import Pause
                  @pytest.mark.raceprobe(trials=2, pauses=[...])""")


@every_format
def test_orders_conditions_and_the_kept_schedule_are_shown(render):
    text = render(entry("0/6", "19/24", findings=(READS_EARLY, SET_ORDER), gone=("an old hang",)))
    for said in (
        READS_EARLY.cause,
        "state = torch.load(path)",
        "test_ckpt.py:18",
        "hash seed: rank0 = 1, rank1 = 2",
        "none was confirmed: time ran out",
        "pytest test_a.py::test_a --race-replay=KEPT",
        "raceprobe explain",
        "5 trials, known",
        "an old hang",
    ):
        assert said in text


@every_format
def test_a_replay_that_never_failed_is_not_offered(render):
    text = render(entry("1/6", "41/240", findings=(NEVER_FAILED,)))
    assert "none was confirmed" in text
    assert "TOKEN" not in text


@every_format
def test_a_pass_says_what_it_is_worth(render):
    passed = entry(
        "0/6", "0/24", pairs=Pairs(17, 11, 5), unprobed=("old pool",), ruled_out=("a-b",)
    )
    text = render(passed)
    assert "old pool" in text
    if render is junit:
        assert "('raceprobe_pairs_both_ways', 11)" in text
        assert "('raceprobe_ruled_out', 'a-b')" in text
    else:
        assert "tried both orders of 11 of 17 shared accesses, and 5 can come in one order" in text
        assert "this order can no longer happen: a-b" in text
        assert "partly probed" in text


@every_format
@pytest.mark.parametrize("jitter", ["auto", "random"])
def test_a_test_with_no_provoked_trial_is_not_probed(render, jitter):
    assert "not probed" in render(entry("0/6", settings={"jitter": jitter})).replace("_", " ")


def test_a_merge_keeps_the_best_cause_and_claims_no_more_than_was_done():
    bare = replace(READS_EARLY, order=(), cause="", replay=None, history="known")
    one = entry("0/1", "14/20", findings=(bare,), pairs=Pairs(9, 2, 1), ruled_out=("a", "b"))
    other = entry(
        "0/1",
        "14/20",
        findings=(replace(READS_EARLY, schedule=None),),
        pairs=Pairs(7, 4, 2),
        ruled_out=("a",),
        unprobed=("pool",),
        gone=("old", READS_EARLY.summary),
    )
    merged = merge_entries([one, other])
    assert merged.findings == (replace(READS_EARLY, count=28, history="known"),)
    assert (merged.pairs, merged.unprobed) == (Pairs(9, 4, 2), ("pool",))
    assert (merged.ruled_out, merged.gone) == (("a",), ("old",))
