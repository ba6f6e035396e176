"""The terminal and Markdown renderers."""

import textwrap
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from report_samples import CROSSED, MISSING_FILE, entry, hostile_report, report, rich_report

from pytest_raceprobe.agent.adapters.torch import groups
from pytest_raceprobe.report import words
from pytest_raceprobe.report.formats.markdown import render as render_markdown
from pytest_raceprobe.report.model import BlamedPause, Collective, Pairs, Recheck, Xfail
from pytest_raceprobe.report.text import collectives, terminal
from pytest_raceprobe.report.text.collectives import side_by_side


def lines(text):
    return textwrap.dedent(text).strip().split("\n")


def test_a_failing_tests_block():
    assert terminal.entry_lines(rich_report().tests[0]) == lines("""
        test_ckpt.py::test_checkpoint[forkserver]: 42 of 300 trials failed
          natural   1/60    1.7%  (95% interval 0.042% to 8.9%)
          provoked  41/240  212 of 340 sites tried

          FileNotFoundError in rank1 at test_ckpt.py:7, 42 trials (1 natural)
            message [Errno 2] No such file or directory: 'weights.pt'
            cause   rank0 paused 40 ms before test_ckpt.py:5  torch.save(torch.ones(3), path)
            replay  fails 20/20 with that pause, 0/20 without
                    pytest 'test_ckpt.py::test_checkpoint[forkserver]' --race-replay=TOKEN
            pin     import pytest
                    from pytest_raceprobe import Pause
                    @pytest.mark.raceprobe(trials=2, pauses=[Pause(actor="rank0", at="save", ms=40)])
    """)  # noqa: E501


def test_a_passing_tests_block():
    assert terminal.entry_lines(entry("0/300")) == lines("""
        test_a.py::test_a: no failures in 300 trials
          natural   0/300  0%  (95% interval 0% to 1.2%)
    """)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"missing": 291}, "291 trials missing"),
        ({"stopped_by": "interrupt", "requested": 300}, "interrupted after 9 of 300 trials"),
        ({"stopped_by": "time"}, "time ran out after 9 trials"),
        ({"stopped_by": "failures"}, "at 1 failure, after 9 trials, which inflates the rate"),
        ({"settings": {"max_rate": 0.5}}, "1 of 9 trials failed (passed)"),
        ({"rechecks": (Recheck("a hang", "T", 20, 0),)}, "passes, which alone proves nothing"),
        ({"rechecks": (Recheck("a hang", "T", 20, 0, False),)}, "no trial reached its pause"),
    ],
)
def test_what_limits_a_result_is_said_plainly(fields, said):
    assert said in "\n".join(terminal.entry_lines(entry("1/9", **fields)))


def test_a_hangs_details():
    assert terminal.finding_details(CROSSED) == lines("""
        hang in rank0, rank1 at test_save.py:21, 9 trials
          no result after 4 s

        collective 2 crossed: rank0 issued barrier, rank1 issued gather

        Last collectives in group default:
          #  rank0                 rank1
          1  all_reduce [3]        all_reduce [3]
          2  barrier (unfinished)  gather [1] in save (unfinished)  <- differs

        Stack of rank0, rank1 (most recent call last):
          File "test_save.py", line 21, in train
            dist.barrier()
          Native frames:
            pthread_cond_wait (libc.so.6)
    """)


def test_ranks_that_agree_share_a_column_and_a_laggard_stands_out():
    calls = [
        Collective(rank, "default", position, "barrier")
        for rank in range(32)
        for position in ((7, 8) if rank == 5 else (8, 9))
    ]
    (table,) = side_by_side(calls)
    assert table.columns == ("ranks 0-4, 6-31", "rank5")
    assert [(row.cells, row.differs) for row in table.rows] == [
        (("", "barrier"), False),
        (("barrier", "barrier"), False),
        (("barrier", "(not issued)"), True),
    ]


@pytest.mark.parametrize(
    ("pause", "text"),
    [
        (BlamedPause("main", "saved", 0.5), "main paused 0.5 ms at 'saved'"),
        (BlamedPause("main", "m::f::<return>", 1500), "main paused 1.5 s on return from f in m"),
        (
            BlamedPause("a", "m::f::x[::2]", 2, visit=3),
            "a paused 2 ms before m.f (visit 3)  x[::2]",
        ),
        (
            BlamedPause("rank0", "step", 9, until="done", on="cuda"),
            "rank0's CUDA stream stalled up to 9 ms at 'step'  until done is passed",
        ),
    ],
)
def test_a_cause_in_words(pause, text):
    assert words.cause(pause) == text


def test_only_shapes_that_must_match_differ():
    def differs(op):
        calls = [Collective(0, "default", 1, op, "float[2, 2]"), Collective(1, "default", 1, op)]
        return side_by_side(calls)[0].rows[0].differs

    assert (differs("scatter"), differs("all_reduce")) == (False, True)
    assert set(collectives.SAME_SHAPE_OPS) == set(groups.SAME_SHAPE_OPS)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("These differ:\n  size: 32 against 64", ["These differ:", "  size: 32 against 64"]),
        ("\n\n=====\nfailed\n   ^^^\r\n\nwhy\n", ["failed", "why"]),
        ("\n".join("abcdefghij"), ["a", "b", "c", "d", "... 4 more lines ...", "i", "j"]),
        ("[]", ["[]"]),
    ],
)
def test_a_headline_has_the_informative_lines_of_a_message(message, shown):
    block = terminal.finding_lines(entry("1/1"), replace(MISSING_FILE, message=message))
    assert [line[10:] for line in block[1 : 1 + len(shown)]] == shown


def test_passes_fold_and_the_most_pressing_finding_comes_last():
    tests = [
        entry("1/6", "9/24", "t_flaky", findings=(MISSING_FILE,)),
        entry("0/6", "9/24", "t_known", findings=(replace(CROSSED, expected=True),), xfail=Xfail()),
        entry("0/1", nodeid="t_idle", settings={"jitter": "auto"}),
        entry("0/6", "0/24", "t_pool", unprobed=("main/pool",)),
        *(entry("0/6", "0/24", f"t{i}", pairs=Pairs(3, 2, 1), notes=("hm",)) for i in range(99)),
    ]
    shown = terminal.result_lines(tests)
    assert shown[:6] == [
        "100 tests passed, 1 only partly probed: no failures in 3000 trials, 2400 provoked; "
        "tried both orders of 198 of 297 shared accesses, and 99 can come in one order only "
        "(-v lists them)",
        "1 test not probed: no trial was provoked, so give more trials or time to t_idle",
        "  unprobed  t_pool: couldn't be paused: main/pool",
        "  note      t0 and 98 others: hm",
        "",
        "t_known: 9 of 30 trials failed (xfailed)",
    ]
    assert shown[-1].endswith(f"{MISSING_FILE.replay.pinned})")
    assert "t98: no failures in 30 trials" in terminal.result_lines(tests, verbose=True)


def test_percentages_never_round_to_never_or_always():
    shown = [words.percent(x) for x in (0, 1e-7, 0.00042, 0.00999, 0.1, 0.1234, 0.9999, 1)]
    assert shown == ["0%", "0.00001%", "0.042%", "1%", "10%", "12.3%", ">99.9%", "100%"]


def test_no_terminal_line_holds_a_control_character():
    hostile = hostile_report()
    shown = terminal.summary_lines([hostile, hostile]) + terminal.comparison_lines(hostile, hostile)
    for test in hostile.tests:
        shown += [line for finding in test.findings for line in terminal.finding_details(finding)]
    assert [line for line in shown if not line.isprintable()] == []


def test_markdown_shows_a_tests_text_only_as_code():
    hostile = hostile_report()
    text = render_markdown([hostile, hostile], hostile, 2**20)
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    tokens = [token for block in blocks for token in block.children or [block]]
    assert {token.type for token in tokens if "injected" in token.content} == {
        "code_inline",
        "fence",
    }
    assert sum(token.type == "tr_open" for token in tokens) == 1 + len(hostile.tests)
    first_cell = next(tokens[i + 1] for i, token in enumerate(tokens) if token.type == "td_open")
    assert first_cell.content == words.one_line(hostile.tests[0].nodeid)


def test_markdown_marks_new_flakes_and_regressions():
    before, after = report(entry("0/300")), report(entry("30/300"), day=2)
    assert (
        "| `test_a.py::test_a` | **failed**, **new flake** | 30/300 (10%) | 6.8% to 14% |  "
        "| natural: 0/300 30/300 | **worse** |"
    ) in render_markdown([before, after], before, 2**20)


def test_a_test_that_only_an_earlier_run_has_is_still_shown():
    runs = [report(entry("1/9", nodeid="earlier")), report(entry("0/9"), day=2)]
    assert "| `earlier` | **failed**, not in the latest run |" in render_markdown(runs, None, 2**20)
    assert "earlier: 1 of 9 trials failed" in terminal.summary_lines(runs)


@pytest.mark.parametrize("limit", [3000, 20_000])
def test_markdown_keeps_failures_when_room_is_short(limit):
    passing = [entry("0/9", nodeid=f"test_é{i}") for i in range(2000)]
    text = render_markdown([report(*passing, entry("1/9", findings=(MISSING_FILE,)))], None, limit)
    assert limit - 400 < len(text.encode()) <= limit
    assert "--race-replay=TOKEN" in text
    assert f"the rows of {2000 - text.count('test_é')} tests" in text


def test_markdown_cuts_the_middle_of_long_evidence():
    chatty = replace(MISSING_FILE, output="noise\n" * 100_000 + "last words")
    text = render_markdown([report(entry("1/9", findings=(chatty,)))], None, 2**20)
    assert len(text) < 10_000
    assert all(part in text for part in ("Traceback", "characters cut]", "last words"))
