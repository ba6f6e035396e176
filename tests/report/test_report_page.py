"""The HTML page, in a real browser."""

import json
from dataclasses import replace

import pytest
from headless_chromium import EXECUTABLE, Chromium
from report_samples import MISSING_FILE, entry, hostile_report, ran, report, rich_report

from pytest_raceprobe.report import words
from pytest_raceprobe.report.files import write

pytestmark = pytest.mark.skipif(EXECUTABLE is None, reason="needs Chromium")

CHECKPOINT = "test_ckpt.py::test_checkpoint[forkserver]"
ASYNC_SAVE = "test_save.py::test_async_save[spawn]"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def each(self, selector, expression="e.textContent.trim()"):
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.browser.evaluate(f"{elements}.map(e => {expression})")

    def listed(self):
        names = self.each(".test", "e.checkVisibility() && e.querySelector('.name').textContent")
        return list(filter(None, names))

    def click(self, selector):
        assert self.each(selector, "e.click()")

    def choose(self, selector, value):
        events = "['input', 'change'].map(name => e.dispatchEvent(new Event(name)))"
        assert self.each(selector, f"(e.value = {json.dumps(value)}, {events})")

    def open_everything(self):
        self.browser.evaluate("""Promise.all(
            [...document.querySelectorAll('details:not([open])')].map(
                e => new Promise(done => { e.ontoggle = () => done(); e.open = true; })))""")

    def complaints(self):
        thrown = self.browser.seen("Runtime.exceptionThrown", "exceptionDetails")
        logged = self.browser.seen("Log.entryAdded", "entry")
        return thrown + [line for line in logged if line["level"] == "error"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Chromium(tmp_path_factory.mktemp("chromium")) as chromium:
        yield chromium


@pytest.fixture
def show(browser, tmp_path):
    page = Page(browser)

    def open_page(*runs, baseline=None):
        write("html", runs, tmp_path / "report.html", baseline)
        browser.open(tmp_path / "report.html")
        return page

    yield open_page
    assert page.complaints() == []
    requests = browser.seen("Network.requestWillBeSent", "request")
    assert [request["url"] for request in requests] == [(tmp_path / "report.html").as_uri()]


def test_the_worst_test_comes_first_and_open(show):
    page = show(rich_report())
    assert page.listed()[:2] == [CHECKPOINT, ASYNC_SAVE]
    assert page.each(".test[open] .cause") == [words.cause(MISSING_FILE.pauses[0])]
    assert len(page.each(".test[open] .strip i")) == 300
    assert len(page.each(".test[open] .strip .provoked-failed")) == 41
    assert len(page.each(".test[open] .histogram i[title]")) == 4


def test_a_pause_is_drawn_where_it_happened(show):
    page = show(rich_report())
    assert page.each(".test[open] .actor") == ["main", "rank0", "rank1"]
    (drawn,) = page.each(
        ".lane .pause", "[e.offsetLeft, e.offsetWidth].map(x => x / e.parentNode.offsetWidth)"
    )
    assert drawn == pytest.approx([52 / 118, 40 / 118], abs=0.01)


def test_opening_a_test_shows_its_trials_stacks_and_collectives(show):
    page = show(rich_report())
    page.open_everything()
    assert page.each(".strip", "e.children.length") == [300, 100, 150, 300]
    assert page.each(".differs td")[1:3] == [
        "barrier (unfinished)",
        "gather [1] in save (unfinished)",
    ]
    assert "Stack of rank0, rank1" in page.each(".evidence summary")


def test_filters_combine(show):
    page = show(rich_report())
    page.choose("#filter", "CKPT")
    assert len(page.listed()) == 2
    page.choose("#show", "failed")
    assert (page.listed(), page.each("#shown")) == ([CHECKPOINT], ["1 of 6 shown"])
    page.choose("#filter", "hang rank1")
    assert (page.listed(), page.each("#nothing", "e.checkVisibility()")) == ([], [True])
    page.choose("#show", "")
    assert page.listed() == [ASYNC_SAVE]


def test_a_grid_cell_lists_its_tests_until_pressed_again(show):
    page = show(rich_report())
    assert page.each("#grid button") == ["0 of 1", "1 of 1", "not run", "1 of 1"]
    page.click("#grid [data-cell='spawn|gloo|4']")
    assert page.listed() == [ASYNC_SAVE]
    page.click("#grid [data-cell='spawn|gloo|4']")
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
        "rank": "t10 t9 t8",
    }
    for key, order in orders.items():
        page.choose("#sort", key)
        assert page.listed() == order.split(), key


def test_the_copy_button_copies_the_replay_command(show, browser):
    page = show(rich_report())
    browser.evaluate("navigator.clipboard.writeText = async text => { window.copied = text; }")
    page.each(".copy", "e === document.querySelector('.copy') && e.click()")
    assert browser.evaluate("window.copied") == MISSING_FILE.replay.command
    assert page.each(".copy")[0] == "Copied"


def test_the_theme_follows_the_system_until_switched(show, browser):
    page = show(rich_report())

    def background(system):
        scheme = {"name": "prefers-color-scheme", "value": system}
        browser.call("Emulation.setEmulatedMedia", features=[scheme])
        return page.each("body", "getComputedStyle(e).backgroundColor")

    dark, light = background("dark"), background("light")
    page.click("#theme")
    assert background("light") == dark != light


def test_trends_new_flakes_and_the_baseline(show):
    nights = [
        report(entry(old, nodeid="old"), entry(new, nodeid="new"), day=day)
        for day, (old, new) in enumerate(
            [("90/300", "0/300"), ("40/300", "0/300"), ("0/300", "2/300")], 1
        )
    ]
    page = show(*nights, baseline=nights[0])
    assert page.each(".trend", "e.querySelectorAll('.failing').length") == [1, 2]
    page.choose("#show", "new")
    assert page.listed() == ["new"]
    page.choose("#show", "better")
    assert page.listed() == ["old"]


def test_a_tests_text_stays_text(show, browser):
    hostile = hostile_report()
    page = show(hostile, replace(hostile, started="2026-01-02T02:00:00Z"), baseline=hostile)
    page.open_everything()
    assert page.listed()[0] == words.printable(hostile.tests[0].nodeid)
    assert page.each("img, script, [onerror]", "e.tagName") == ["SCRIPT"]
    assert browser.evaluate("window.injected") is None


@pytest.mark.parametrize("width", [390, 1280])
def test_long_text_never_widens_the_page(show, browser, width):
    long = replace(MISSING_FILE, summary="x" * 500, message="y" * 5000, output="z" * 5000)
    page = show(report(*rich_report().tests, entry("9/9", nodeid="n" * 500, findings=(long,))))
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.call("Emulation.setDeviceMetricsOverride", **metrics)
    page.open_everything()
    overflow = page.each("html, .test[open] .body", "e.scrollWidth - e.clientWidth")
    browser.call("Emulation.clearDeviceMetricsOverride")
    assert set(overflow) == {0}


def test_a_run_without_tests(show):
    assert show(report()).each("#nothing", "e.checkVisibility()") == [True]


def test_two_thousand_tests_stay_light_and_searchable(show, browser):
    sample = ran("", "0/60", "0/240")
    page = show(report(*(replace(sample, nodeid=f"test_{i}.py::test") for i in range(2000))))
    assert browser.evaluate("document.querySelectorAll('*').length") < 2000 * 50
    page.choose("#filter", "_1999.")
    assert page.listed() == ["test_1999.py::test"]
