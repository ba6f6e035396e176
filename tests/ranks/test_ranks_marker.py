"""The ranks marker: bodies run in every rank, ids, bad arguments and import modes."""

import os
import sys

import pytest


def test_a_body_runs_in_every_rank_with_its_fixtures(project):
    run = project.run("""
        import asyncio, os, pathlib, unittest
        import pytest

        def sign(name):
            pathlib.Path(f"{name}-{os.environ['RANK']}.signed").touch()

        @pytest.fixture
        def word():
            return "function"

        @pytest.mark.ranks(2, start_method=["fork", "spawn", "forkserver"])
        @pytest.mark.parametrize("number", [7])
        def test_function(word, number, tmp_path):
            assert (number, tmp_path.is_dir()) == (7, True)
            sign(word)

        @pytest.mark.ranks(2)
        class TestClass:
            def setup_method(self):
                self.word = "method"

            def test_method(self):
                sign(self.word)

            @pytest.mark.raceprobe(3)
            async def test_async(self):
                await asyncio.sleep(0)
                sign("async")

        @pytest.mark.ranks(2)
        class Case(unittest.TestCase):
            def setUp(self):
                self.word = "unittest"

            @pytest.mark.raceprobe(3)
            def test_passes(self):
                sign(self.word)

            def test_fails(self):
                self.assertEqual(os.environ["RANK"], "0")

            def test_skips(self):
                self.skipTest("from a rank")

        @pytest.mark.ranks(2)
        class AsyncCase(unittest.IsolatedAsyncioTestCase):
            async def test_passes(self):
                sign("asynccase")

        @pytest.mark.ranks(3)
        def test_fails():
            assert int(os.environ["RANK"]) < 2

        @pytest.mark.raceprobe(3)
        @pytest.mark.ranks(2)
        def test_skips():
            pytest.skip("from a rank")
    """)
    run.result.assert_outcomes(passed=7, failed=2, skipped=2)
    assert {path.stem for path in project.path.glob("*.signed")} == {
        f"{name}-{rank}"
        for name in ("function", "method", "async", "unittest", "asynccase")
        for rank in (0, 1)
    }
    assert "rank2 raised AssertionError: assert 2 < 2" in run.out
    assert "rank1 raised AssertionError: '1' != '0'" in run.out


def test_lists_give_readable_ids(project):
    source = """
        import pytest

        @pytest.mark.ranks([2, 4], start_method=["fork", "spawn"], backend="gloo")
        def test_grid(ranks): ...

        @pytest.mark.ranks(start_method="spawn", backend=[None, "cpu:gloo,cuda:nccl"])
        def test_backends(): ...
    """
    lines = project.run(source, "--collect-only", "-q").result.outlines
    assert [line.partition("::")[2] for line in lines if "::" in line] == [
        *(f"test_grid[{size}ranks-{method}]" for size in (2, 4) for method in ("fork", "spawn")),
        "test_backends[nobackend]",
        "test_backends[cpu:gloo,cuda:nccl]",
    ]


def test_bad_markers_get_a_short_message(project):
    run = project.run("""
        import sys, threading
        import pytest

        sys.modules["torch"] = None

        @pytest.mark.ranks(2, start_method="forkserve")
        def test_method(ranks): ...

        @pytest.mark.raceprobe(5)
        @pytest.mark.ranks(worldsize=2)
        def test_argument(ranks): ...

        @pytest.mark.ranks(2, backend="gloo")
        def test_torch(ranks): ...

        @pytest.fixture
        def guard():
            return threading.Lock()

        @pytest.mark.raceprobe(5)
        @pytest.mark.ranks(2)
        def test_fixture(guard): ...
    """)
    outcomes = run.result.parseoutcomes()
    assert outcomes.get("failed", 0) + outcomes.get("errors", 0) == 4
    run.result.stdout.fnmatch_lines_random(
        [
            "*start_method*forkserver*",
            "*worldsize*world_size*",
            "*backend='gloo' needs torch*pip install*",
            "*guard (a lock) can't be pickled*",
        ]
    )
    assert "pytest_raceprobe/" not in run.out


@pytest.mark.parametrize("mode", ["prepend", "append", "importlib"])
def test_every_import_mode_under_the_bare_script(project, mode):
    project.write("", "suite/__init__.py")
    project.write("def double(n):\n    return 2 * n", "suite/helpers.py")
    conftest = """
        import pytest

        def check(value):
            assert value == 0

        @pytest.fixture
        def checker():
            return check
    """
    project.write(conftest, "suite/conftest.py")
    body = """
        import multiprocessing
        import pytest

        class Point:
            pass

        def grandchild(point):
            assert isinstance(point, Point)

        def work(rank, checker):
            child = multiprocessing.get_context("spawn").Process(target=grandchild, args=(Point(),))
            child.start()
            child.join()
            checker(child.exitcode + double(rank))
            return Point()

        @pytest.mark.ranks(1, start_method=["spawn", "forkserver"])
        def test_it(ranks, checker):
            assert isinstance(ranks.spawn(work, args=(checker,))[0].value, Point)
            [result] = ranks.spawn(lambda rank: checker(double(2)), check=False)
            assert str(result.exception) == "assert 4 == 0"
    """
    loose = f"\n        def double(n):\n            return 2 * n\n{conftest}"
    helper = "\n        from .helpers import double"
    if mode == "importlib" and pytest.version_tuple < (8, 1):
        helper = loose  # that pytest can't collect a relative import, with or without us
    project.write(body + helper, "suite/test_packaged.py")
    project.write(body.replace('"spawn", "forkserver"', '"forkserver"') + loose, "a-b/test_l.py")
    script = os.path.join(os.path.dirname(sys.executable), "pytest")
    options = project.command(f"--import-mode={mode}")[3:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "getcwd", lambda: "/nowhere")  # which pytester puts on PYTHONPATH
        result = project.pytester.run(script, *options)
    result.assert_outcomes(passed=3)
