"""What an open test shows of its findings and trials."""

from dataclasses import replace

import pytest
from report_samples import (
    CROSSED,
    MISSING_FILE,
    READS_EARLY,
    entry,
    nights,
    report,
    rich_report,
)

from page.reader import CHECKPOINT, RESUME
from pytest_raceprobe.report import words
from pytest_raceprobe.report.files import read_report
from pytest_raceprobe.report.model import (
    Condition,
    OutlastedTimer,
    Span,
    Stack,
    Step,
)

pytestmark = pytest.mark.browser

# What a lane says at its right edge, if its actor got that far.
LANE_END = """[...e.children].find(i => i.offsetLeft + i.offsetWidth > e.offsetWidth - 2)
    ?.textContent ?? null"""


def test_an_open_test_shows_its_cause_and_its_trials(show):
    page = show(rich_report())
    page.toggle(CHECKPOINT)
    assert page.each(".test[open] .cause") == [words.cause(MISSING_FILE.pauses[0])]
    assert len(page.each(".test[open] .strip i")) == 300
    assert len(page.each(".test[open] .strip .provoked-failed")) == 41
    assert len(page.each(".test[open] .histogram i[title]")) == 4


def test_a_cause_is_drawn_in_lanes_beside_the_passing_order(show):
    page = show(nights()[-1])
    page.toggle(RESUME)
    box = "(r => [r.left + r.width / 2, r.top])(e.getBoundingClientRect())"
    for figure, lines in ((".fails", [21, 18]), (".passes", [18, 21])):
        lanes = dict(
            zip(page.each(f"{figure} .who"), page.each(f"{figure} .who", box), strict=True)
        )
        first, second = page.each(f"{figure} .step", box)
        actors = [{21: "rank1", 18: "rank0"}[line] for line in lines]
        assert [first[0], second[0]] == pytest.approx([lanes[one][0] for one in actors], abs=1)
        assert first[1] < second[1]
        places = page.each(f"{figure} .step > small:first-child")
        assert places == [f"1 test_ckpt.py:{lines[0]}", f"2 test_ckpt.py:{lines[1]}"]


def test_no_other_order_is_drawn_but_one_that_a_passing_run_had(show):
    order = tuple(Step(actor, "a.py", line, text=str(line)) for line, actor in enumerate("aba"))
    seen = replace(READS_EARLY, order=order, passing_order=(order[1], order[0], order[2]))
    unseen = (replace(seen, passing_order=()), replace(READS_EARLY, order=order))
    page = show(report(entry("1/9", findings=(seen, *unseen))))
    assert page.each("figcaption") == ["Fails", "Passes", "Fails", "Fails"]
    assert page.each(".passes .step code") == list("102")


def test_a_hang_opens_on_the_stacks_of_those_who_are_stuck(show):
    idle = [Stack((f"main/idle{i}",), CROSSED.stacks[0].frames) for i in range(3)]
    hang = replace(CROSSED, stacks=(*idle, *CROSSED.stacks))
    page = show(report(entry("9/9", findings=(hang,))))
    assert page.each(".evidence[open] summary")[0] == "Stack of rank0, rank1"
    assert page.each(".finding h2")[0].startswith(CROSSED.summary)


def test_a_quoted_text_in_a_message_has_its_lines(show):
    message = r"""it's not in 'one\ntwo \\n' or C:\new"""
    page = show(report(entry("9/9", findings=(replace(CROSSED, message=message),))))
    assert page.each(".message") == ["it's not in 'one↵\ntwo \\\\n' or C:\\new"]


def test_a_pause_is_drawn_where_it_happened(show):
    page = show(rich_report())
    page.toggle(CHECKPOINT)
    assert page.each(".test[open] .actor") == ["main", "rank0", "rank1"]
    (drawn,) = page.each(
        ".lane .pause", "[e.offsetLeft, e.offsetWidth].map(x => x / e.parentNode.offsetWidth)"
    )
    assert drawn == pytest.approx([52 / 118, 40 / 118], abs=0.01)


def test_opening_a_test_shows_its_trials_stacks_and_collectives(show):
    page = show(rich_report())
    page.open_everything()
    assert page.each(".strip", "e.children.length") == [300, 150, 100, 300]
    assert page.each(".differs td")[1:3] == [
        "barrier (unfinished)",
        "gather [1] in save (unfinished)",
    ]
    assert "Stack of rank0, rank1" in page.each(".evidence summary")


@pytest.mark.parametrize("has_api", [True, False])
def test_the_copy_button_of_a_page_that_is_a_file_fills_the_clipboard(show, browser, has_api):
    page = show(rich_report())
    browser.call("Emulation.setFocusEmulationEnabled", enabled=True)
    page.toggle(CHECKPOINT)
    if not has_api:
        browser.evaluate("delete Navigator.prototype.clipboard")
    page.press_with_mouse(".test[open] .copy")
    browser.evaluate("""new Promise(function look(done) {
        const isDone = document.querySelector('.test[open] .copy').textContent !== 'Copy';
        isDone ? done() : setTimeout(look, 5, done); })""")
    assert page.each(".test[open] .copy")[0] == "Copied"
    assert page.paste_into("#filter") == MISSING_FILE.replay.command


def test_a_real_hang_is_drawn_as_stuck_for_as_long_as_it_lasted(project, show):
    source = """
        import threading

        def test_it():
            first, second = threading.Lock(), threading.Lock()

            def one():
                with first:
                    with second:
                        pass

            def two():
                with second:
                    with first:
                        pass

            def brief():
                pass

            threads = [threading.Thread(target=f, daemon=True) for f in (brief, one, two)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    """
    hang = project.run(
        source, "-x", "--race-seed=1", "--race-trials=99", "--race-timeout=1"
    ).finding
    page = show(read_report(project.report_path))
    page.open_everything()
    lanes = dict(zip(page.each(".actor"), page.each(".lane", LANE_END), strict=True))
    assert lanes == {
        "main": "stuck at test_it.py:23",
        "main/brief": None,
        "main/one": "stuck at test_it.py:8",
        "main/two": "stuck at test_it.py:13",
    }
    assert "after 1 s" in hang["message"]
    end_ms = max(span["end_ms"] for span in hang["timeline"])
    assert end_ms >= 1000
    assert page.each(".timeline .ends span")[-1] == words.milliseconds(end_ms)


def test_a_long_hang_leaves_room_for_what_led_to_it(show):
    timeline = (
        Span("rank0", "run", 0, 20),
        Span("rank0", "pause", 10, 20),
        Span("rank0", "run", 20, 60_000, "a.py:3", is_stuck=True),
    )
    left = tuple(f"Thread-{number}" for number in range(9))
    stacks = (Stack(left, ()), replace(CROSSED.stacks[0], actors=(*left, "rank0")))
    page = show(
        report(entry("9/9", findings=(replace(CROSSED, timeline=timeline, stacks=stacks),)))
    )
    assert page.each(".pause[style], .stuck[style]", "e.style.width") == ["50%", "25%"]
    assert page.each(".timeline .ends span") == ["0 ms", "20 ms", "1 min"]
    assert page.each(".evidence[open] summary") == ["Stack of rank0 and 9 more"]


def test_a_timer_and_the_tests_that_must_run_first_are_spelled_out(show):
    sleep = OutlastedTimer("main", "a.py", 51, "time.sleep(0.05)", 0.05)
    after = Condition("earlier_test", ("a.py::test_env", "a.py::test_cwd"))
    findings = (
        replace(READS_EARLY, timer=sleep, replay=None),
        replace(READS_EARLY, id="polluted", conditions=(after,)),
    )
    page = show(report(entry("0/9", "2/9", findings=findings)))
    assert page.each(".timer") == ["the sleep of 50 ms is in main, at a.py:51 time.sleep(0.05)"]
    assert page.each(".after") == ["a.py::test_env\na.py::test_cwd"]
    assert page.by_filter()["needs an earlier test (1)"] == page.listed()
    assert page.each("figcaption") == ["Fails", "Passes", "Fails"]
