"""Links, the address and the keyboard."""

from dataclasses import replace

import pytest
from report_samples import (
    CROSSED,
    MISSING_FILE,
    READS_EARLY,
    entry,
    finding,
    report,
    rich_report,
)

from page.reader import CHECKPOINT
from pytest_raceprobe.report.model import (
    Symptom,
)

pytestmark = pytest.mark.browser


def test_a_link_leads_to_its_test_or_finding(show):
    odd = "t.py::t[a b&test=c#é%41+]"
    many = [entry("1/9", nodeid=f"t{i}") for i in range(60)]
    page = show(report(*many, entry("0/9", "1/9", odd, findings=(CROSSED, READS_EARLY))))
    *_, to_finding, to_test = page.each("a", "e.hash")
    page.reopen(to_finding)
    assert (page.opened(), page.on_screen(".selected")) == ([odd], [True])
    assert page.each(".selected", "e.dataset.id") == [READS_EARLY.id]
    page.reopen(to_test)
    assert (page.opened(), page.on_screen(".test[open]"), page.each(".selected")) == (
        [odd],
        [True],
        [],
    )
    assert page.each("#absent", "e.checkVisibility()") == [False]
    page.reopen("#test=renamed&sort=x&show=y")
    assert page.each("#absent", "e.checkVisibility()") == [True]


def test_filter_and_selection_survive_reload_and_back(show):
    page = show(rich_report())
    page.choose("#sort", "name")
    for typed in ("c", "ck", "ckpt"):
        page.choose("#filter", typed)
    page.toggle(CHECKPOINT)
    found = page.listed()
    page.navigate("document.querySelector('.test[open] .link').click()")
    assert (len(page.listed()), len(page.each(".selected"))) == (len(found), 1)
    page.navigate("history.back()")
    assert (page.listed(), page.opened()) == (found, [CHECKPOINT])
    address = page.browser.evaluate("location.hash")
    page.navigate("history.back()")
    assert (page.listed(), page.opened()) == (found, [])
    page.navigate("history.back()")
    assert (len(page.listed()), page.each("#filter, #sort", "e.value")) == (6, ["", "name"])
    page.reopen(address)
    assert (page.listed(), page.opened()) == (found, [CHECKPOINT])
    assert page.each("#filter, #sort", "e.value") == ["ckpt", "name"]


def moved(one, lines=1):
    """The same finding, after an edit further up its file."""
    start, _, line = one.summary.rpartition(":")
    return replace(one, id=f"{one.id}+{lines}", summary=f"{start}:{int(line) + lines}")


def asserting(name, line):
    summary = f"AssertionError in main at t.py:{line}"
    return replace(finding(name), summary=summary, symptom=Symptom("AssertionError", name))


def test_an_old_link_leads_to_the_finding_or_says_what_became_of_it(show):
    stays, mended, hidden = asserting("stays", 1), asserting("mended", 2), asserting("hidden", 3)
    runs = [
        report(entry("3/9", findings=(stays, mended, hidden))),
        report(entry("3/9", findings=tuple(map(moved, (hidden, mended, stays)))), day=2),
        report(entry("1/9", findings=(moved(stays, 5),), gone=(moved(mended).summary,)), day=3),
        report(entry("1/9", findings=(moved(stays, 9),)), day=4),
    ]
    links = show(runs[0]).each(".link", "e.hash")

    def follow(page, link):
        page.reopen(link)
        selected = page.each(".selected", "e.innerText.replace(/\\s+/g, ' ')")
        return "".join(selected), page.each("#absent")[0]

    page = show(*runs)
    now, fixed, unknown = (follow(page, link.partition("&like")[0]) for link in links)
    assert now[0].startswith("AssertionError in main at t.py:10")
    assert fixed[0].startswith("fixed AssertionError in main at t.py:3 fixed on 2026-01-03")
    assert unknown[0].startswith("unknown if fixed AssertionError in main at t.py:4")
    assert "last seen 2026-01-02" in unknown[0]
    assert now[1] == fixed[1] == unknown[1] == ""

    page = show(runs[-1])  # no earlier run tells of the old ids
    selected, notice = follow(page, links[0])
    assert "t.py:10" in selected
    assert "the same failure" in notice
    selected, notice = follow(page, links[2])
    assert (selected, page.in_sight("#absent")) == ("", [True])
    assert "isn't among this run's" in notice


def test_an_id_that_an_edit_gave_to_another_finding_does_not_mislead_a_link(show):
    hits, size = asserting("hits", 1), asserting("size", 2)
    [to_hits, _] = show(report(entry("2/9", findings=(hits, size)))).each(".link", "e.hash")
    shifted = replace(asserting("hits", 2), id=size.id), replace(asserting("size", 1), id=hits.id)
    page = show(report(entry("2/9", findings=shifted)))
    page.reopen(to_hits)
    assert page.each(".selected", "e.dataset.id") == [size.id]


@pytest.mark.parametrize("width", [360, 1280])
def test_after_a_link_the_name_and_the_focus_stay_in_sight(show, width):
    findings = (MISSING_FILE, READS_EARLY, CROSSED)
    many = [entry("1/9", nodeid=f"t{i}") for i in range(40)]
    page = show(report(*many[:20], entry("1/9", nodeid="linked", findings=findings), *many[20:]))
    page.resize(width, 600)
    page.reopen(page.each(".link", "e.hash")[1])
    for _ in ("from outside", "from the page"):
        page.settle()
        assert page.in_sight(".test[open] .name, .selected h2") == [True, True]
        page.press_tab()
        assert page.each(".selected .link", "e.matches(':focus')") == [True]
        page.navigate("document.querySelectorAll('.link')[2].click()")
    for _ in range(22):
        page.press_tab(shift=True)
        assert page.in_sight(":focus") == [True], page.each(":focus")
