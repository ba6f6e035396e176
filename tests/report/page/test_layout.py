"""The page as a whole: its theme, its widths, and a test's text in it."""

from dataclasses import replace

import pytest
from report_samples import (
    MISSING_FILE,
    entry,
    hostile_report,
    nights,
    rich_report,
    with_ranks,
)

from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import (
    Margin,
)

pytestmark = pytest.mark.browser


def test_the_theme_follows_the_system_until_switched_and_is_remembered(show, browser):
    page = show(rich_report())

    def background(system):
        scheme = {"name": "prefers-color-scheme", "value": system}
        browser.call("Emulation.setEmulatedMedia", features=[scheme])
        return page.each("body", "getComputedStyle(e).backgroundColor")

    dark, light = background("dark"), background("light")
    page.click("#theme")
    assert background("light") == dark != light
    page.reopen("#")
    assert background("light") == dark
    page.click("#theme")  # back to the system's, which it then follows again
    page.reopen("#")
    assert (background("dark"), background("light")) == (dark, light)


def test_a_tests_text_stays_text(show, browser):
    hostile = hostile_report(nights()[-1])
    page = show(hostile, replace(hostile, started="2026-01-02T02:00:00Z"), baseline=hostile)
    page.open_everything()
    assert words.printable(hostile.tests[0].nodeid) in page.listed()
    assert page.each("img, script, [onerror]", "e.tagName") == ["SCRIPT", "SCRIPT"]
    assert browser.evaluate("window.injected") is None


@pytest.mark.parametrize("width", [390, 1280])
def test_nothing_is_cut_off(show, width):
    long = replace(MISSING_FILE, summary="x" * 500, message="y" * 5000, output="z" * 5000)
    sizes = [entry("0/9", nodeid=f"r{n}", settings=with_ranks(world_size=n)) for n in range(1, 9)]
    *earlier, last = nights()
    tests = (*last.tests, *sizes, entry("9/9", nodeid="n" * 500, findings=(long,)))
    page = show(*earlier * 8, replace(last, tests=tests))
    page.resize(width)
    page.open_everything()
    overflow = page.each(
        "html, #grid, .row, .body, .lanes, .panels, .scroll",
        "e.scrollWidth > e.clientWidth && e.outerHTML.slice(0, 99)",
    )
    hidden = page.each(".trend, .sparkline, #grid button", "!e.checkVisibility()")
    assert set(overflow + hidden) == {False}


@pytest.mark.parametrize("width", [320, 390])
def test_a_phone_shows_whole_menus_the_first_test_and_the_theme_button(show, width):
    *earlier, last = nights()
    tight = entry("0/9", "0/30", "tight", margin=Margin(48, "main/flush", "a.py", 8, "write()"))
    page = show(*earlier, replace(last, tests=(*last.tests[1:], tight)))
    page.resize(width)
    assert page.in_sight("#theme, .test:first-child .name") == [True, True]
    # A copy that has only the chosen entry is as wide as that needs.
    spare = """(copy => {
        copy.replaceChildren(e.selectedOptions[0].cloneNode(true));
        copy.style.position = 'absolute';
        e.after(copy);
        const spare = e.offsetWidth - copy.offsetWidth;
        copy.remove();
        return spare;
    })(e.cloneNode())"""
    for menu in ("#show", "#sort"):
        for value in page.each(f"{menu} option", "e.value")[::-1]:
            page.choose(menu, value)
            assert min(page.each("select", spare)) >= 0, value
            assert page.each("html", "e.scrollWidth - e.clientWidth") == [0]
