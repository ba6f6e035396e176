import importlib.util

import pytest
from plugin_support import by_name, counts, logged, module

TEN = ("--race-trials=10", "--race-jitter=off")
HAS_SUBTESTS = pytest.version_tuple >= (9,) or importlib.util.find_spec("pytest_subtests")


def test_unittest_cases(project):
    source = module("""
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                log("class")

            def setUp(self):
                assert not hasattr(self, "used")
                self.used = True

            def test_flaky(self):
                self.addCleanup(log, "cleanups")
                self.assertTrue(call() % 5)

            def test_sub(self):
                n = call()
                for part in range(2):
                    with self.subTest(part=part):
                        self.assertTrue(n % 5)

            @unittest.expectedFailure
            def test_expected(self):
                self.assertTrue(call() % 5)

            @unittest.expectedFailure
            def test_unexpected_success(self): ...

            @unittest.skip("no")
            def test_skipped(self): ...

        class BadSetUp(unittest.TestCase):
            def setUp(self):
                assert call() % 5

            @unittest.expectedFailure
            def test_not_covered(self):
                self.fail()

        class BadTearDown(unittest.TestCase):
            def tearDown(self):
                assert call() % 5

            def test_torn(self): ...

        class Async(unittest.IsolatedAsyncioTestCase):
            async def test_async(self):
                assert call() % 5
    """)
    probed = project.run(source, *TEN)
    assert by_name(probed) == {
        "test_flaky": ("failed", 2, 10),
        "test_sub": ("failed", 2, 10),
        "test_expected": ("xfailed", 2, 10),
        "test_unexpected_success": ("failed", 0, 10),
        "test_skipped": ("skipped", 0, 0),
        "test_not_covered": ("failed", 10, 10),
        "test_torn": ("failed", 2, 10),
        "test_async": ("failed", 2, 10),
    }
    probed.result.assert_outcomes(failed=6, xfailed=1, skipped=1)
    assert (len(logged(project, "class")), len(logged(project, "cleanups"))) == (1, 10)


def test_an_item_is_torn_down_as_often_as_it_is_set_up(project):
    source = module("""
        import unittest
        from _pytest.unittest import TestCaseFunction as Item

        def tear_down(item, original=Item.teardown):
            log("is_set_up", "_explicit_tearDown" in vars(item))
            original(item)

        Item.teardown = tear_down

        class TestIt(unittest.TestCase):
            @classmethod
            def setUpClass(cls): ...

            @pytest.mark.raceprobe(2, pauses=[Pause(actor="main", at="here", ms=1)])
            def test_it(self):
                jitter("here")
    """)
    project.run(source).result.assert_outcomes(passed=1)
    assert set(logged(project, "is_set_up")) == {"True"}


@pytest.mark.skipif(not HAS_SUBTESTS, reason="needs the subtests fixture")
def test_a_trial_fails_once_however_many_subtests_do(project):
    source = module("""
        def test_fails(subtests):
            n = call()
            for part in range(3):
                with subtests.test("named", part=part):
                    assert n % 5

        def test_skips_a_part(subtests):
            with subtests.test():
                pytest.skip()

        @pytest.mark.xfail(strict=True)
        def test_expected(subtests):
            with subtests.test():
                assert call() % 5
    """)
    probed = project.run(source, *TEN)
    assert by_name(probed) == {
        "test_fails": ("failed", 2, 10),
        "test_skips_a_part": ("passed", 0, 10),
        "test_expected": ("xfailed", 2, 10),
    }
    probed.result.assert_outcomes(failed=1, passed=1, xfailed=1)
    assert "[named] (part=0)" in probed.out


def test_parameters_doctests_and_other_plugins_items(project):
    project.write(
        """
        import pytest

        class Check(pytest.Item):
            def runtest(self):
                assert not hasattr(self, "used")
                self.used = True

        class Checks(pytest.File):
            def collect(self):
                yield Check.from_parent(self, name="check")

        def pytest_collect_file(file_path, parent):
            if file_path.suffix == ".checks":
                return Checks.from_parent(parent, path=file_path)
        """,
        "conftest.py",
    )
    project.write("", "some.checks")
    source = module("""
        @pytest.fixture(scope="module", params="ab")
        def wide(request):
            log("wide", request.param)

        @pytest.mark.parametrize("every", [2, pytest.param(5, marks=pytest.mark.xfail)])
        def test_it(every):
            assert call() % every

        def test_wide(wide): ...

        def documented():
            '''
            >>> "seen" in globals()
            False
            >>> seen = call() % 5 > 0; seen
            True
            '''
    """)
    assert by_name(project.run(source, *TEN, "--doctest-modules")) == {
        "check": ("passed", 0, 10),
        "test_it.documented": ("failed", 2, 10),
        "test_it[2]": ("failed", 5, 10),
        "test_it[5]": ("xfailed", 2, 10),
        "test_wide[a]": ("passed", 0, 10),
        "test_wide[b]": ("passed", 0, 10),
    }
    assert logged(project, "wide") == ["a", "b"]


def test_asyncio_tests_get_a_new_loop_and_fixtures_in_each_trial(project):
    pytest.importorskip("pytest_asyncio")
    source = module("""
        import asyncio, pytest_asyncio

        loops = []

        @pytest_asyncio.fixture
        async def loop():
            yield asyncio.get_running_loop()

        @pytest.mark.asyncio
        async def test_function(loop):
            assert loop is asyncio.get_running_loop() and loop not in loops
            loops.append(loop)
            assert call() % 5

        class TestIt:
            @pytest.mark.asyncio
            async def test_method(self):
                assert not vars(self)
                self.used = await asyncio.sleep(0)
                assert call() % 5
    """)
    probed = project.run(source, *TEN, plugins=["asyncio"])
    assert list(by_name(probed).values()) == [("failed", 2, 10)] * 2


def test_given_tests_draw_afresh_and_no_pause_trips_their_deadline(project, monkeypatch):
    pytest.importorskip("hypothesis")
    monkeypatch.setenv("CI", "true")
    source = module("""
        from hypothesis import Phase, given, settings, stateful, strategies as st
        from hypothesis.database import InMemoryExampleDatabase

        database = InMemoryExampleDatabase()

        @pytest.mark.raceprobe(4, jitter="off")
        @settings(max_examples=5)
        @given(st.integers(0, 2**64))
        def test_draws(n):
            log("drawn", n)

        @pytest.mark.raceprobe(2, jitter="off")
        @settings(database=database, derandomize=False, phases=[Phase.reuse, Phase.generate])
        @given(st.just(41))
        def test_fails(n):
            assert not any(database.data.values()), "the database was used"
            raise KeyError

        class TestIt:
            @pytest.mark.raceprobe(3, pauses=[Pause(actor="main", at="here", ms=30)])
            @settings(max_examples=1, deadline=10)
            @given(st.none())
            def test_paused(self, n):
                jitter("here")

        class Machine(stateful.RuleBasedStateMachine):
            @stateful.rule()
            def step(self):
                raise KeyError

        TestMachine = pytest.mark.raceprobe(2, jitter="off")(Machine.TestCase)
        TestMachine.settings = settings(
            database=database, derandomize=False, phases=[Phase.reuse, Phase.generate]
        )

        def test_database_is_untouched():
            assert not any(database.data.values())
    """)
    probed = project.run(source, plugins=["hypothesispytest"])
    probed.result.assert_outcomes(passed=3, failed=2)
    assert len(set(logged(project, "drawn"))) > 5
    assert counts(probed["test_fails"]) == ("failed", 2, 2)
    assert "n=41" in probed.out
