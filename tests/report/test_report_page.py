"""The HTML page, in a real browser."""

import json
from dataclasses import replace

import pytest
from headless_chromium import EXECUTABLE, Chromium
from report_samples import (
    CROSSED,
    MISSING_FILE,
    READS_EARLY,
    entry,
    hostile_report,
    nights,
    ran,
    report,
    rich_report,
    with_ranks,
)

from pytest_raceprobe.report import words
from pytest_raceprobe.report.files import write
from pytest_raceprobe.report.model import Stack, Step

pytestmark = [pytest.mark.browser, pytest.mark.skipif(EXECUTABLE is None, reason="needs Chromium")]

CHECKPOINT = "test_ckpt.py::test_checkpoint[forkserver]"
RESUME = "test_ckpt.py::test_resume"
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

    def opened(self):
        return self.each(".test[open] .name")

    def toggle(self, name):
        self.browser.evaluate(f"""new Promise(done => {{
            const test = tests.find(e => e.dataset.name === {json.dumps(name)});
            test.ontoggle = () => done();
            test.querySelector('summary').click(); }})""")

    def navigate(self, action):
        self.browser.evaluate(f"new Promise(done => {{ onpopstate = () => done(); {action}; }})")

    def reopen(self, fragment=None):
        """As a reload does, or a colleague who was sent the address."""
        fragment = fragment or self.browser.evaluate("location.hash")
        self.browser.open(self.path, fragment)

    def on_screen(self, selector):
        top = "e.getBoundingClientRect().top"
        return self.each(selector, f"{top} >= 0 && {top} < innerHeight")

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
    page.path = tmp_path / "report.html"

    def open_page(*runs, baseline=None):
        write("html", runs, tmp_path / "report.html", baseline)
        browser.open(tmp_path / "report.html")
        return page

    yield open_page
    assert page.complaints() == []
    requests = browser.seen("Network.requestWillBeSent", "request")
    assert [request["url"] for request in requests] == [page.path.as_uri()]


def test_it_opens_on_a_ranked_list_that_tells_every_state_apart(show):
    page = show(nights()[-1], baseline=nights()[0])
    assert page.opened() == []
    badges = "[...e.querySelectorAll('.row .badge')].map(b => b.textContent).join(', ')"
    assert list(zip(page.listed(), page.each(".test", badges), strict=True)) == [
        ("test_cfg.py::test_agree", "fails always"),
        (CHECKPOINT, "flaky by itself"),
        ("test_keys.py::test_order", "fails when provoked, known"),
        (RESUME, "fails when provoked, new"),
        ("test_fix.py::test_not_yet", "fails when provoked, failed"),
        ("test_queue.py::test_drain", "incomplete, failed, trials missing"),
        ("test_old.py::test_gone", "incomplete, failed"),
        (ASYNC_SAVE, "fails when provoked, xfailed"),
        ("test_ckpt.py::test_checkpoint[fork]", "timing"),
        ("test_thin.py::test_idle", "not probed"),
        ("test_pool.py::test_old", "partly probed"),
        ("test_ok.py::test_gone", "clean, gone"),
        ("test_ckpt.py::test_mended", "clean"),
        ("test_gpu.py::test_nccl", "skipped"),
    ]
    assert page.on_screen(".test")[:4] == [True] * 4
    assert page.each(".title small b") == [READS_EARLY.cause]
    assert "1 new, 1 known, 1 gone" in page.each("#news")[0]
    assert page.each(".tiles button")[:3] == [
        "1 fails always",
        "1 flaky by itself",
        "4 fails when provoked",
    ]
    page.click(".tiles [value='not probed']")
    assert page.listed() == ["test_thin.py::test_idle"]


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


def test_an_order_of_three_steps_is_drawn_beside_one_with_no_cutting_in(show):
    order = tuple(Step(actor, "a.py", line, text=str(line)) for line, actor in enumerate("aba"))
    page = show(report(entry("1/9", findings=(replace(READS_EARLY, order=order),))))
    assert page.each("figcaption") == ["Fails", "Another order"]
    assert page.each(".step code") == list("012021")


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
    assert (len(page.listed()), len(page.each(".selected"))) == (6, 1)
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


def test_the_trend_has_both_rates_and_says_when_a_test_broke_and_was_fixed(show):
    page = show(*nights())
    for name, failing, said in (
        (RESUME, "...xxxxx", f"flaky since 2026-01-04 (commit {'4' * 12})"),
        (
            "test_ckpt.py::test_mended",
            ".xx.....",
            f"flaky since 2026-01-02 (commit {'2' * 12}); fixed on 2026-01-04 (commit {'4' * 12})",
        ),
    ):
        test = f"[data-name='{name}']"
        marks = "[...e.children].map(i => i.matches('.failing') ? 'x' : '.').join('')"
        assert page.each(f"{test} .trend", marks) == ["." * 8, failing]
        assert page.each(f"{test} .spell") == [said]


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
    runs = [
        report(entry(old, nodeid="old"), entry(new, nodeid="new"), day=day)
        for day, (old, new) in enumerate(
            [("90/300", "0/300"), ("40/300", "0/300"), ("0/300", "2/300")], 1
        )
    ]
    page = show(*runs, baseline=runs[0])
    assert page.each(".trend", "e.querySelectorAll('.failing').length") == [1, 2]
    page.choose("#show", "flake")
    assert page.listed() == ["new"]
    page.choose("#show", "better")
    assert page.listed() == ["old"]


def test_a_tests_text_stays_text(show, browser):
    hostile = hostile_report(nights()[-1])
    page = show(hostile, replace(hostile, started="2026-01-02T02:00:00Z"), baseline=hostile)
    page.open_everything()
    assert words.printable(hostile.tests[0].nodeid) in page.listed()
    assert page.each("img, script, [onerror]", "e.tagName") == ["SCRIPT"]
    assert browser.evaluate("window.injected") is None


@pytest.mark.parametrize("width", [390, 1280])
def test_nothing_is_cut_off(show, browser, width):
    long = replace(MISSING_FILE, summary="x" * 500, message="y" * 5000, output="z" * 5000)
    sizes = [entry("0/9", nodeid=f"r{n}", settings=with_ranks(world_size=n)) for n in range(1, 9)]
    *earlier, last = nights()
    tests = (*last.tests, *sizes, entry("9/9", nodeid="n" * 500, findings=(long,)))
    page = show(*earlier * 8, replace(last, tests=tests))
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.call("Emulation.setDeviceMetricsOverride", **metrics)
    page.open_everything()
    overflow = page.each(
        "html, #grid, .row, .body, .lanes, .panels, .scroll",
        "e.scrollWidth > e.clientWidth && e.outerHTML.slice(0, 99)",
    )
    hidden = page.each(".trend, .sparkline, #grid button", "!e.checkVisibility()")
    browser.call("Emulation.clearDeviceMetricsOverride")
    assert set(overflow + hidden) == {False}


def test_a_run_without_tests(show):
    assert show(report()).each("#nothing", "e.checkVisibility()") == [True]


def test_two_thousand_tests_stay_light_and_searchable(show, browser):
    sample = ran("", "0/60", "0/240")
    page = show(report(*(replace(sample, nodeid=f"test_{i}.py::test") for i in range(2000))))
    assert browser.evaluate("document.querySelectorAll('*').length") < 2000 * 50
    page.choose("#filter", "_1999.")
    assert page.listed() == ["test_1999.py::test"]
