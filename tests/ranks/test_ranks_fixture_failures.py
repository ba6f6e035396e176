"""What is said, and what is torn down, when a fixture or a body fails in a rank."""

import pytest

FIXTURES = """
    import pathlib, threading, time
    import pytest

    @pytest.fixture
    def mark(rank, request):
        mark = pathlib.Path(f"{request.node.originalname}-{rank}.up")
        mark.touch()
        yield mark
        mark.rename(mark.with_suffix(".down"))

    @pytest.fixture
    def resource(mark, request):
        # A rank that is interrupted within a fixture's set-up has nothing of it to tear down.
        mark.with_suffix(".ready").touch()
        while len(list(pathlib.Path().glob(f"{request.node.originalname}-*.ready"))) < 2:
            time.sleep(0.01)
"""


@pytest.mark.parametrize("marker", ["", "start_method='fork'", "reuse=True"])
def test_a_failure_names_its_rank_and_fixture_and_all_is_torn_down(project, marker):
    run = project.run(f"""{FIXTURES}
    pytestmark = pytest.mark.ranks(2, {marker})

    @pytest.fixture
    def mesh(resource, rank):
        assert rank == 0, "no mesh"

    @pytest.fixture
    def leaky(resource, rank):
        yield
        assert rank == 0, "it leaks"

    def test_setup(mesh):
        threading.Event().wait()

    def test_teardown(leaky): ...

    def test_body(resource, rank):
        assert rank == 0
        threading.Event().wait()

    def test_skip(resource, rank):
        threading.Event().wait() if rank else pytest.skip("not here")

    def test_pass(resource): ...
    """)
    run.result.assert_outcomes(failed=3, skipped=1, passed=1)
    run.result.stdout.fnmatch_lines(
        [
            "*rank1 raised AssertionError in the set-up of the fixture mesh: no mesh",
            "*rank1 raised AssertionError in the teardown of the fixture leaky: it leaks",
            "*rank1 raised AssertionError: assert 1 == 0",
        ]
    )
    assert len(list(project.path.glob("*.down"))) == 10


def test_a_rank_that_misses_the_signal_to_stop_is_torn_down_all_the_same(project):
    run = project.run(f"""{FIXTURES}
    import signal
    from pytest_raceprobe.ranks.inside import DISMISS_SIGNAL

    @pytest.mark.ranks(2, start_method="fork")
    def test_it(resource, rank):
        assert rank == 0
        signal.pthread_sigmask(signal.SIG_BLOCK, [DISMISS_SIGNAL])
        signal.sigwait([DISMISS_SIGNAL])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [DISMISS_SIGNAL])
        threading.Event().wait()
    """)
    run.result.assert_outcomes(failed=1)
    assert len(list(project.path.glob("*.down"))) == 2


def test_a_probed_test_names_the_fixture_too(project):
    run = project.run("""
        import pytest

        @pytest.fixture
        def mesh(rank):
            assert rank == 0

        @pytest.mark.raceprobe(3, explain=0)
        @pytest.mark.ranks(2)
        def test_it(mesh, capsys): ...
    """)
    assert "rank1" in run.finding["summary"]
    assert "in the set-up of the fixture mesh" in run.finding["traceback"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_a_failing_subtest_fails_its_rank_and_is_named(project):
    run = project.run("""
        import pytest

        @pytest.mark.ranks(2)
        def test_it(subtests, rank):
            with subtests.test("skipped"):
                pytest.skip()
            for size in (1, 2):
                with subtests.test("shard", size=size):
                    assert size + rank < 3
    """)
    run.result.assert_outcomes(failed=1)
    run.result.stdout.fnmatch_lines(["*rank1 raised Assert*", "*in the subtest shard, size=2"])


def test_a_fixture_that_cannot_run_in_a_rank_says_why(project):
    run = project.run("""
        import threading
        import pytest

        @pytest.fixture
        def mesh(rank): ...

        @pytest.fixture
        def guard():
            return threading.Lock()

        @pytest.fixture
        def guarded(rank, guard): ...

        @pytest.fixture
        def indirect(request):
            return request.getfixturevalue("rank")

        def test_no_ranks(mesh): ...

        def test_spawns(ranks, rank): ...

        @pytest.mark.ranks(2)
        def test_unsendable(guarded): ...

        @pytest.mark.ranks(2)
        def test_indirect(indirect): ...

        @pytest.mark.parametrize("rank", [7])
        def test_its_own_name(rank):
            assert rank == 7
    """)
    run.result.assert_outcomes(errors=3, failed=1, passed=1)
    run.result.stdout.fnmatch_lines_random(
        [
            "the fixture mesh needs `rank`, but the test has no ranks. Mark it with*",
            "this test needs `rank`, but a test with the `ranks` fixture runs in pytest's*",
            "guard, which guarded uses, (a lock) can't be pickled*",
            "the fixture indirect runs in pytest's own process, where rank has no value*",
        ]
    )


def test_a_rank_can_mark_its_test_and_record_a_property(project):
    source = """
        import pytest

        @pytest.mark.ranks(1)
        def test_it(request, record_property):
            record_property("loss", 3)
            request.applymarker(pytest.mark.xfail(reason="known"))
            assert False
    """
    project.run(source, "--junitxml=junit.xml").result.assert_outcomes(xfailed=1)
    assert 'name="loss" value="3"' in (project.path / "junit.xml").read_text()
