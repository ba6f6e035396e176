"""Reading each test's target from its JUnit entry."""

import pytest

from pytest_raceprobe.plugin.select import junit
from pytest_raceprobe.plugin.select.sightings import read_target

FAILING = """
    import concurrent.futures, multiprocessing, threading, traceback
    import pytest

    def inner():
        raise KeyError("inner")

    def test_plain():
        inner()

    @pytest.fixture
    def broken():
        inner()

    def test_fixture(broken): ...

    def test_chained():
        try:
            int("x")
        except ValueError:
            inner()

    def test_quoted():
        try:
            inner()
        except KeyError:
            text = traceback.format_exc()
        echo = 'Traceback (most recent call last):\\n  File "a.py", line 1\\nEOFError'
        echo += ": " + "so long that pytest cuts the message short " * 20
        raise RuntimeError(f"Process 0 exited:\\n{echo}\\n\\nProcess 1 exited:\\n{text}")

    def test_pool():
        context = multiprocessing.get_context("fork")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            pool.submit(inner).result()

    @pytest.mark.filterwarnings("error")
    def test_thread():
        thread = threading.Thread(target=inner)
        thread.start()
        thread.join()

    def test_group():
        try:
            inner()
        except KeyError as error:
            errors = [error]
        raise ExceptionGroup("tasks", errors)
"""


@pytest.mark.parametrize("style", ["auto", "short", "native"])
def test_the_inner_exception_and_its_line_are_read_from_what_pytest_wrote(project, style):
    project.run(FAILING, "--junitxml=ci.xml", f"--tb={style}")
    # The checkout is elsewhere now, and has gained a line.
    moved = project.path / "elsewhere/test_it.py"
    moved.parent.mkdir()
    moved.write_text("import os\n" + (project.path / "test_it.py").read_text())
    (project.path / "test_it.py").unlink()
    [suite] = junit.red_suites(junit.read([project.path / "ci.xml"])[0])
    assert len(suite) == 7
    for ran in suite:
        target, leads = read_target(ran.troubles[0], [str(moved.parent)])
        expected = ("KeyError", "'inner'", (str(moved), 6))
        assert (target.name, target.message, target.place) == expected, ran.case
        assert target.place in leads


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        (("assert 1 == 2",), ("error", "AssertionError")),
        (("1 != 2", "", "AssertionError"), ("error", "AssertionError")),
        (("_queue.Empty",), ("error", "Empty")),
        (("socket.timeout: timed out",), ("error", "timeout")),
        (("3 of 9 trials failed", "E   KeyError: 1\n"), ("error", "KeyError")),
        (("Failed: Timeout (>60.0s) from pytest-timeout.",), ("hang", "")),
        (("failed on setup with \"worker 'gw0' crashed while running 'a'\"",), ("crash", "")),
        (("test failure",), None),
        (("failed", "", "failure"), None),
        (("", "Traceback (most recent call last):"), None),
    ],
)
def test_other_runners_entries_are_read_or_else_give_no_target(trouble, expected):
    target, _ = read_target(junit.Trouble(*trouble), [])
    assert (target and (target.kind, target.name)) == expected


def test_the_failure_at_cis_line_is_the_target_and_an_unreadable_one_is_named(project):
    source = """
        import itertools, os

        calls = itertools.count(1)

        def test_twice(tmp_path):
            call = next(calls)
            if call == 2:
                raise OSError(f"{tmp_path} is busy in {os.getpid()}")
            if call == 4 or os.path.exists("in_ci"):
                raise OSError(f"{tmp_path} is busy in {os.getpid()}")

        def test_bare(): ...
    """
    project.write("", "in_ci")
    project.run(source, "--junitxml=ci/a.xml")
    (project.path / "in_ci").unlink()
    bare = '<testcase classname="test_it" name="test_bare"><failure/></testcase>'
    project.write(f"<testsuite>{bare}</testsuite>", "ci/b.xml")
    options = ("--race-trials=9", "--race-jitter=off", "--race-stop-after=1")
    probed = project.run(None, "--race-from=ci", *options)
    twice, bare = probed["test_twice"], probed["test_bare"]
    assert (twice["trials"], twice["target"]["reproduced"]) == (4, True)
    assert [(one["summary"][-2:], one["is_target"]) for one in twice["findings"]] == [
        ("10", True),
        (":8", False),
    ]
    assert (bare["target"], bare["trials"]) == (None, 9)
    assert "its failure names no exception" in probed.out
