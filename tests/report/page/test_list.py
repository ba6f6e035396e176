"""The list of tests: its order, badges, search and filters."""

from dataclasses import replace

import pytest
from report_samples import (
    READS_EARLY,
    counts,
    entry,
    finding,
    nights,
    ran,
    report,
    rich_report,
)

from page.reader import ASYNC_SAVE, CHECKPOINT, RESUME
from pytest_raceprobe.report.model import (
    Condition,
    Margin,
    Replay,
    Span,
    Target,
)

pytestmark = pytest.mark.browser


def test_it_opens_on_a_ranked_list_that_tells_every_state_apart(show):
    page = show(nights()[-1], baseline=nights()[0])
    assert page.opened() == []
    assert list(page.badges().items()) == [
        ("test_cfg.py::test_agree", "fails always"),
        (CHECKPOINT, "flaky by itself"),
        ("test_keys.py::test_order", "fails when provoked, known"),
        (RESUME, "fails when provoked, new flake"),
        ("test_fix.py::test_not_yet", "fails when provoked, still fails, failed"),
        ("test_queue.py::test_drain", "incomplete, failed, trials missing"),
        ("test_old.py::test_gone", "incomplete, failed"),
        (ASYNC_SAVE, "fails when provoked, still fails, xfailed, hang"),
        ("test_ckpt.py::test_checkpoint[fork]", "timing"),
        ("test_thin.py::test_idle", "not probed"),
        ("test_pool.py::test_old", "partly probed"),
        ("test_ok.py::test_gone", "clean, fixed"),
        ("test_ckpt.py::test_mended", "clean"),
        ("test_gpu.py::test_nccl", "skipped"),
    ]
    assert page.on_screen(".test")[:4] == [True] * 4
    assert page.each(".title small b") == [READS_EARLY.cause]
    assert "1 new, 1 known" in page.each("#news")[0]
    assert page.each(".tiles button")[:3] == [
        "1 fails always",
        "1 flaky by itself",
        "4 fails when provoked",
    ]
    page.click(".tiles [value='not probed']")
    assert page.listed() == ["test_thin.py::test_idle"]


def test_search_reads_files_lines_and_error_text(show):
    page = show(nights()[-1])
    for typed, found in {
        "serialization.py:740": [RESUME],
        "model.state_dict()": [RESUME],
        "no such file": [CHECKPOINT, RESUME],
        'File "test_save.py", line 21': [ASYNC_SAVE],
        "pthread_cond_wait": [ASYNC_SAVE],
        "pool_0": ["test_pool.py::test_old"],
    }.items():
        page.choose("#filter", typed)
        assert page.listed() == found, typed


def test_clearing_the_filter_keeps_the_focus_and_the_place(show):
    page = show(report(*(entry("0/9", nodeid=f"t{i}.") for i in range(300))))
    page.choose("#filter", "t250.")
    page.toggle("t250.")
    page.each("#clear", "(e.focus(), e.click())")
    assert (len(page.listed()), page.each(":focus", "e.id")) == (300, ["filter"])
    assert page.on_screen("#filter, .test[open]") == [True, True]


def test_filters_combine(show):
    page = show(rich_report())
    page.choose("#filter", "CKPT")
    assert len(page.listed()) == 2
    page.choose("#show", "failed")
    assert (page.listed(), page.each("#shown")) == ([CHECKPOINT], ["1 of 6"])
    page.choose("#filter", "hang rank1")
    assert (page.listed(), page.each("#nothing", "e.checkVisibility()")) == ([], [True])
    page.choose("#show", "")
    assert page.listed() == [ASYNC_SAVE]


def test_a_grid_cell_lists_its_tests_until_pressed_again(show):
    page = show(rich_report())
    assert page.each("#grid button") == [
        "2 gloo ranks 0 of 1",
        "2 gloo ranks 1 of 1",
        "2 nccl ranks not run",
        "4 gloo ranks 1 of 1",
    ]
    page.click("#grid [value='spawn 4 gloo ranks']")
    assert page.listed() == [ASYNC_SAVE]
    page.click("#grid [value='spawn 4 gloo ranks']")
    assert len(page.listed()) == 6


def test_sorting(show):
    page = show(
        report(
            entry("5/10", "0/40", "t10", seconds=1),
            entry("1/10", "9/10", "t9", seconds=2),
            entry("0/10", "20/90", "t8", seconds=1.5),
        )
    )
    orders = {
        "provoked": "t9 t8 t10",
        "failures": "t8 t9 t10",
        "seconds": "t9 t8 t10",
        "name": "t8 t9 t10",
        "natural": "t10 t9 t8",
        "": "t10 t9 t8",
    }
    for key, order in orders.items():
        page.choose("#sort", key)
        assert page.listed() == order.split(), key


def test_a_run_without_tests(show):
    assert show(report()).each("#nothing", "e.checkVisibility()") == [True]


def test_two_thousand_tests_stay_light_and_searchable(show, browser):
    sample = ran("", "0/60", "0/240")
    page = show(report(*(replace(sample, nodeid=f"test_{i}.py::test") for i in range(2000))))
    assert browser.evaluate("document.querySelectorAll('*').length") < 2000 * 50
    page.choose("#filter", "_1999.")
    assert page.listed() == ["test_1999.py::test"]


def test_a_control_that_fails_is_evidence_but_enters_no_rate(show):
    drawn = finding("draw", 2, conditions=(Condition("random_seed", 5),))
    checked = replace(drawn, replay=Replay("T", 20, 20, counts("1/20")))
    page = show(
        report(
            entry("0/8", "30/32", "race", findings=(READS_EARLY,)),
            entry("0/8", "2/32", "unchecked", findings=(drawn,)),
            entry("0/8", "2/32", "draw", findings=(checked,)),
        )
    )
    assert page.each(".standing") == ["flaky by itself", "flaky by itself", "fails when provoked"]
    assert page.each(".number.natural b") == ["above 0", "above 0", "0%"]
    assert page.each(".number.natural small") == ["0/8"] * 3


def test_search_reads_badges_and_other_words_for_a_hang(show):
    stuck = (Span("main/worker", "run", 0, 9, "a.py:3", is_stuck=True),)
    gave_up = entry("1/9", nodeid="gave_up", findings=(finding(timeline=stuck),))
    *earlier, last = nights()
    page = show(*earlier, replace(last, tests=(*last.tests, gave_up)))
    page.choose("#filter", "Deadlock")
    assert page.listed() == ["gave_up", ASYNC_SAVE]
    badges = page.badges()
    for word in {word for text in badges.values() for word in text.split(", ")}:
        page.choose("#filter", word)
        assert {name for name in badges if word in badges[name].split(", ")} <= set(
            page.listed()
        ), word
    page.choose("#filter", "partly probed")
    assert page.listed() == ["test_pool.py::test_old"]


def test_each_test_says_first_whether_its_target_was_reproduced(show):
    missed = Target("KeyError: 7", False, ("pauses", "short reads"), ("run it for longer",))
    wanted = finding("wanted", is_target=True)
    found = (finding("other", 9), wanted)
    page = show(
        report(
            entry("0/8", "10/32", "hit", findings=found, target=Target("OSError", True)),
            entry("0/8", "9/32", "beside", findings=found[:1], target=missed),
            entry("0/8", "0/32", "quiet", target=missed),
        )
    )
    assert page.each("#news") == ["1 of 3 targets reproduced."]
    assert page.badges() == {
        "hit": "fails when provoked, target reproduced",
        "beside": "fails when provoked, target not reproduced",
        "quiet": "not reproduced",
    }
    assert page.each("[data-name=quiet] .title small") == [
        "target not reproduced in 40 trials, which doesn't clear the test · KeyError: 7",
        "tried: pauses; short reads",
        "next: run it for longer",
    ]
    assert "no failures" not in page.each("[data-name=quiet]")[0]
    assert page.each("[data-name=beside] .title small")[-1] == "another failure: summary of other"
    assert page.each("[data-name=hit] .finding", "e.dataset.id") == ["wanted", "other"]
    filters = page.by_filter()
    assert filters["target reproduced (1)"] == ["hit"]
    assert filters["target not reproduced (2)"] == ["beside", "quiet"]


def test_a_new_list_is_shown_from_its_top(show):
    page = show(report(*(entry("0/9", nodeid=f"t{i}.", seconds=i) for i in range(200))))
    page.toggle("t100.")
    for field, value in ("#filter", "t1"), ("#sort", "seconds"), ("#sort", ""), ("#show", "passed"):
        page.browser.evaluate("scrollTo(0, 1e6)")
        page.settle()
        page.choose(field, value)
        page.settle()
        assert page.in_sight(f"[data-name='{page.listed()[0]}'] .name") == [True], value


def test_what_is_done_while_the_page_loads_is_kept(show, browser):
    early = """new MutationObserver((_, observer) => {
        const test = document.querySelector('.test');
        if (!test) return;
        observer.disconnect();
        window.wasLoading = typeof draw === 'undefined';
        document.getElementById('filter').value = 'ckpt';
        document.getElementById('sort').value = 'name';
        test.open = true;
    }).observe(document, {childList: true, subtree: true})"""
    page = show(rich_report())
    script = browser.call("Page.addScriptToEvaluateOnNewDocument", source=early)
    page.reopen("#show=findings")
    browser.call("Page.removeScriptToEvaluateOnNewDocument", **script)
    assert browser.evaluate("wasLoading")
    for _ in ("as it loaded", "after a reload"):
        assert page.each("#filter, #show, #sort", "e.value") == ["ckpt", "findings", "name"]
        assert page.listed() == ["test_ckpt.py::test_checkpoint[fork]", CHECKPOINT]
        assert page.opened() == [CHECKPOINT]
        page.reopen()


def test_search_goes_by_the_beginnings_of_words(show):
    names = ("test_change", "test_hangs", "test_KeyError", "test_HTTPError", "test_terror")
    page = show(report(*(entry("0/9", nodeid=name) for name in names)))
    for word, found in {"hang": names[1:2], "error": names[2:4], "t_change": ()}.items():
        page.choose("#filter", word)
        assert sorted(page.listed()) == sorted(found), word


def test_clear_does_not_go_back_to_a_test_that_was_opened_earlier(show):
    page = show(report(*(entry("0/9", nodeid=f"t{i}.") for i in range(300))))
    page.toggle("t250.")
    page.choose("#filter", "t17.")
    page.click("#clear")
    assert page.on_screen(".test:first-child, .test[open]") == [True, False]


def test_a_link_keeps_the_filter_unless_that_hides_its_test(show):
    page = show(report(*tight_tests(), entry("1/9", nodeid="flaky")))
    page.choose("#filter", "flaky")
    page.navigate("document.querySelector('.test .facts a').click()")
    assert (page.listed(), page.opened()) == (["flaky"], ["flaky"])
    page.navigate("document.querySelector('#margins a').click()")
    assert (len(page.listed()), page.opened()) == (8, ["t6"])


def tight_tests():
    return [entry("0/9", "0/9", f"t{i}", margin=Margin(900 - 100 * i, "main")) for i in range(7)]


def test_every_margin_is_listed_below_the_tests_and_they_can_be_sorted_by_it(show):
    page = show(report(*tight_tests(), entry("1/9", nodeid="flaky")))
    tightest_first = [f"t{i}" for i in reversed(range(7))]
    assert page.each("main ~ #margins a") == tightest_first
    assert page.listed()[0] == "flaky"
    page.choose("#sort", "tightness")
    assert page.listed() == [*tightest_first, "flaky"]
