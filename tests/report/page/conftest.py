import pytest

from page.headless_chromium import EXECUTABLE, Chromium
from page.reader import Page
from pytest_raceprobe.report.files import write


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if EXECUTABLE is None:
        pytest.skip("needs Chromium")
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
    browser.call("Emulation.clearDeviceMetricsOverride")
    assert page.complaints() == []
    requests = browser.seen("Network.requestWillBeSent", "request")
    assert [request["url"] for request in requests] == [page.path.as_uri()]
