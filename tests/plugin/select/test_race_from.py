import sys
from xml.sax.saxutils import quoteattr

import pytest
from plugin_support import by_name

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin.select import junit

SOURCE = r"""
    import os
    import pytest

    FAILS = os.environ.get("FAILS")

    @pytest.mark.parametrize("text", ["a.b", "a b", "a::b", "x/y.py::z[1]", "me@host", "é<&", "ok"])
    def test_text(text):
        assert not FAILS or text == "ok"

    @pytest.fixture
    def broken():
        assert not FAILS

    def test_errs(broken): ...

    def test_same(): ...

    class TestOuter:
        def test_same(self): ...

        class TestInner:
            def test_same(self):
                assert not FAILS

    @pytest.mark.xfail
    def test_xfails():
        assert not FAILS

    @pytest.mark.raceprobe(2)
    def test_marked(): ...
"""
FILE = "tests/v1.2/test_it.py"
FAILED = {
    *(f"test_text[{text}]" for text in ("a.b", "a b", "a::b", "x/y.py::z[1]", "me@host")),
    *(r"test_text[\xe9<&]", "test_errs", "TestOuter::TestInner::test_same"),
}


def case(classname, name, inside="<failure/>", **more):
    attributes = {"classname": classname, "name": name, **more}
    text = " ".join(f"{key}={quoteattr(value)}" for key, value in attributes.items())
    return f"<testcase {text}>{inside}</testcase>"


def suite(*cases, attributes=""):
    return f"<testsuites><testsuite {attributes}>{''.join(cases)}</testsuite></testsuites>"


@pytest.mark.slow
def test_what_pytest_wrote_selects_what_failed_under_xdist_too(project, monkeypatch):
    project.write(SOURCE, FILE)
    with monkeypatch.context() as patch:
        patch.setenv("FAILS", "1")
        project.run(None, "--junitxml=ci/py311/junit.xml", "--junit-prefix=nightly")
    project.write("<coverage/>", "ci/coverage.xml")
    project.write(suite(case("tests.test_removed", "test_old")), "more.xml")
    options = ("--race-from=ci", "--race-from=more.xml", "--race-trials=2", "--race-jitter=off")
    options += ("--race-explain=1ms",)  # which leaves no time to run the earlier tests
    for workers in ([], ["-n1"]):
        probed = project.run(None, *options, *workers, plugins=["xdist"])
        assert {one["nodeid"] for one in probed.report["tests"]} == {
            f"{FILE}::{name}" for name in FAILED
        }
        probed.result.assert_outcomes(passed=len(FAILED))
        probed.result.stdout.fnmatch_lines(
            [
                "--race-from: 8 of 13 tests *",
                "*no test matches 1 *",
                "  tests.test_removed::test_old",
            ]
        )


def test_it_probes_unmarked_tests_and_exits_0_if_it_selects_none(project):
    project.write(suite(case("test_it", "test_a")), "a.xml")
    source = "def test_a(): ...\ndef test_b(): ..."
    probed = project.run(source, "--race-from=a.xml", "--race-jitter=off")
    assert by_name(probed) == {"test_a": ("passed", 0, 300)}
    probed.result.assert_outcomes(passed=1, deselected=1)
    probed = project.run(None, "--race-from=a.xml", "-k", "test_b")
    assert (probed.result.ret, probed.report["tests"]) == (0, [])
    assert "no test was selected" in probed.out
    assert "no test matches" not in probed.out


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_failures_that_match_no_test_are_not_green(project, workers):
    gone, options = case("test_it", "test_a[yesterday]"), ("--race-from=a.xml", "--race-trials=1")
    for cases in ([gone], [gone, case("test_it", "test_b")]):
        project.write(suite(*cases), "a.xml")
        probed = project.run("def test_b(): ...", *options, *workers, plugins=["xdist"])
        assert (probed.result.ret, "were never probed" in probed.out) == (1, True)


@pytest.fixture
def select(pytester):
    """The node ids that some <testcase> elements select, and how many select none."""
    source = "def test_f(): ...\nclass TestC:\n    def test_m(self): ..."
    files = {f"{folder}/test_x": source for folder in ("tests/a", "tests/b")}
    pytester.makepyfile(**files, test_top=source)
    pytester.makeini("[pytest]\naddopts = --import-mode=importlib -pno:asyncio")
    items = pytester.inline_genitems()[0]

    def select(*cases):
        path = pytester.makefile(".xml", suite(*cases))
        chosen, unmatched = junit.match(junit.failures(junit.read([path])[0]), items, pytester.path)
        return sorted(item.nodeid for item in chosen), len(unmatched)

    yield select
    sys.modules.pop("tests", None)


def test_an_entry_finds_its_test_whatever_the_root_and_the_runner(select):
    function, method = "tests/a/test_x.py::test_f", "tests/a/test_x.py::TestC::test_m"
    spellings = {
        function: [
            case("tests.a.test_x", "test_f"),
            case("a.test_x", "test_f"),
            case("checkout.tests.a.test_x", "test_f"),
            case("build.a.test_x", "test_f"),
            case("tests.a.test_x", "test_f@group.1"),
            case("test_x", "test_f", file="tests/a.py"),  # as torch's runner splits it
        ],
        method: [
            case("tests.a.test_x.TestC", "test_m", file="tests/b/test_x.py"),  # inherited
            case("TestC", "test_m", "<rerun/>", file="a/test_x.py"),
            case("__main__.TestC", "test_m (i=0)", file=r"tests\a\test_x.py"),
        ],
        "test_top.py::test_f": [case("test_top", "test_f", "<error/>", file="test_top.py")],
    }
    for nodeid, cases in spellings.items():
        for one in cases:
            assert select(one) == ([nodeid], 0), one
    assert select(case("test_x", "test_f")) == ([function, "tests/b/test_x.py::test_f"], 0)
    assert len(select(case("TestC", "test_m"))[0]) == 3
    for other in (
        case("tests.c.test_x", "test_f"),
        case("tests.a.test_x", "test_m"),
        case("tests.a.test_x", "test_f[1]"),
        case("TestC", "test_m", file="test_other.py"),
        case("", "tests.a.test_x", "<error/>"),
    ):
        assert select(other) == ([], 1), other


def names(tmp_path, text):
    (path := tmp_path / "junit.xml").write_text(text)
    return [case.name for case in junit.failures(junit.read([path])[0])]


def test_a_repeated_entry_is_a_rerun_unless_the_whole_suite_was_repeated(tmp_path):
    flaky, steady = case("m", "flaky", ""), case("m", "steady", "")
    skipped = case("m", "skipped", "<skipped/>")
    assert names(tmp_path, suite(flaky, flaky, steady, skipped, skipped)) == ["flaky"]
    assert names(tmp_path, suite(flaky, flaky, attributes='tests="1"')) == ["flaky"]
    assert names(tmp_path, suite(flaky, steady, flaky, steady, attributes='tests="4"')) == []
    with_subtests = suite(flaky, steady, flaky, steady, flaky, attributes='tests="10"')
    assert names(tmp_path, with_subtests) == ["flaky"]
    assert (
        names(tmp_path, f"<testsuites>{f'<testsuite>{steady}</testsuite>' * 2}</testsuites>") == []
    )
    assert names(tmp_path, f'<testsuite xmlns="urn:x">{case("m", "bare")}</testsuite>') == ["bare"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "can't read .*bad.xml: No such file"),
        ("", "bad.xml isn't well-formed XML: no element found"),
        (suite(case("a", "b"))[:-9], "bad.xml isn't well-formed XML: .*line 1"),
        ('<?xml version="1.0" encoding="nope"?><a/>', "bad.xml isn't well-formed XML"),
        ("<coverage/>", "bad.xml isn't JUnit XML"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.xml").write_text(content)
    with pytest.raises(UsageError, match=message):
        junit.read([tmp_path / "bad.xml"])


def test_a_folder_with_no_junit_file_is_a_usage_error(project):
    project.pytester.mkdir("ci")
    probed = project.run("def test_it(): ...", "--race-from=ci")
    assert probed.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "ci holds no JUnit XML file" in probed.out


def test_a_file_that_is_cut_off_is_named_and_costs_no_other(project):
    whole = """<testsuite><testcase classname="test_it" name="test_it">
        <skipped/><failure message="KeyError: 1">KeyError: 1</failure></testcase></testsuite>"""
    project.write(whole, "junit/whole.xml")
    project.write(whole[:40], "junit/killed.xml")
    run = project.run("def test_it(): ...", "--race-from=junit", "--race-trials=2")
    assert run.entry["target"]["text"] == "KeyError: 1"
    assert "killed.xml isn't well-formed XML" in run.out
