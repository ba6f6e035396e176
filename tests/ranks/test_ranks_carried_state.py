"""What fixtures set in pytest's process holds in the ranks, or is named."""

import multiprocessing
import warnings

import pytest

EVERY_METHOD = 'pytest.mark.ranks(2, start_method=["fork", "spawn", "forkserver"])'


def test_warning_filters_reach_the_ranks_and_their_warnings_come_back(project):
    project.write("[pytest]\nfilterwarnings = error::library.Gone", "pytest.ini")
    project.write("class Gone(Warning): ...", "library.py")
    source = f"""
        import warnings
        import pytest

        pytestmark = {EVERY_METHOD}

        def test_ini():
            from library import Gone
            warnings.warn("gone", Gone)

        def test_option():
            warnings.warn("future", FutureWarning)

        @pytest.mark.filterwarnings("ignore::FutureWarning")
        def test_marker():
            warnings.warn("ignored", FutureWarning)

        def test_shown():
            warnings.warn("old api", DeprecationWarning)
    """
    run = project.run(source, "-Werror::FutureWarning")
    run.result.assert_outcomes(failed=6, passed=6, warnings=3)
    run.result.stdout.fnmatch_lines(["*test_it.py:18: DeprecationWarning: old api"])


@pytest.mark.ranks(2, reuse=True)
def test_pytest_warns_sees_a_ranks_warning(ranks):
    with pytest.warns(UserWarning, match="slow") as seen:
        ranks.spawn(lambda rank: warnings.warn("slow", stacklevel=1))
    assert [one.message.args for one in seen] == [("slow",)]


@pytest.mark.ranks(1, initializer=lambda: warnings.simplefilter("error"))
def test_an_initializer_has_the_last_word(ranks):
    [result] = ranks.spawn(lambda rank: warnings.warn("slow", stacklevel=1), check=False)
    assert type(result.exception) is UserWarning


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "options"),
    [(["fork", "forkserver"], []), (["fork", "forkserver"], ["--race-trials=3"]), (["spawn"], [])],
    ids=["plain", "probed", "spawn"],
)
def test_seeds_and_settings_hold_and_unseeded_ranks_draw_apart(project, methods, options):
    source = f"""
        import logging, random
        from random import seed
        import numpy, pytest, torch
        from torch import manual_seed

        pytestmark = pytest.mark.ranks(2, start_method={methods})

        def draw(rank=None):
            return random.random(), numpy.random.rand(), torch.rand(1).item()

        def seed_all():
            seed(5), numpy.random.seed(5), manual_seed(5)

        def draws_after(skipped):
            generator = torch.Generator().manual_seed(5)
            own = random.Random(5), numpy.random.RandomState(5)
            for _ in range(skipped + 1):
                last = own[0].random(), own[1].rand(), torch.rand(1, generator=generator).item()
            return last

        @pytest.fixture
        def seeded():
            seed_all()
            draw()

        @pytest.fixture
        def drawing():
            draw()

        @pytest.fixture
        def settings(caplog):
            caplog.set_level(logging.DEBUG, "library")
            torch.set_default_dtype(torch.float64)
            torch.backends.cudnn.benchmark = True
            with torch.no_grad(), numpy.errstate(divide="raise"):
                yield
            torch.set_default_dtype(torch.float32)
            torch.backends.cudnn.benchmark = False

        def test_seeded(seeded, settings):
            assert draw() == draws_after(1)
            assert torch.initial_seed() == 5
            assert (torch.ones(1).dtype, torch.is_grad_enabled()) == (torch.float64, False)
            assert torch.backends.cudnn.benchmark and numpy.geterr()["divide"] == "raise"
            assert logging.getLogger("library").level == logging.DEBUG

        def test_unseeded_and_then_seeded(ranks, drawing):
            one, other = (result.value for result in ranks.spawn(draw))
            assert all(a != b for a, b in zip(one, other))
            seed_all()
            assert [result.value for result in ranks.spawn(draw)] == [draws_after(0)] * 2

        @pytest.fixture(scope="module")
        def seeded_once():
            seed_all()

        def test_wider(seeded_once):
            assert draw() == draws_after(0)
    """
    # `torch.rand` draws otherwise in float64.
    source = source.replace("rand(1)", "rand(1, dtype=torch.float32)")
    source = source.replace("generator=generator", "generator=generator, dtype=torch.float32")
    source = source.replace("def test_wider(", "@pytest.mark.ranks(2)\n        def test_wider(")
    project.run(source, *options).result.assert_outcomes(passed=2 * len(methods) + 1, warnings=0)


def test_a_patch_that_the_ranks_lack_is_named_once_and_fails_nothing(project):
    project.write("LIMIT = 1\nOPTIONS = {}", "library.py")
    source = """
        import os, queue
        from unittest import mock
        import library, pytest

        @pytest.fixture(scope="module")
        def wide():
            with mock.patch.object(queue.LifoQueue, "qsize"):  # which it inherits
                yield

        def test_without_ranks(wide): ...

        @pytest.fixture
        def patched(monkeypatch, wide):
            monkeypatch.setattr(library, "LIMIT", 2)
            monkeypatch.setitem(library.OPTIONS, "secret", 2)
            monkeypatch.setattr(os, "cpu_count", lambda: 64)
            monkeypatch.setenv("CARRIED", "1")

        @pytest.mark.ranks(2, start_method="fork")
        def test_fork(patched): ...

        @pytest.mark.ranks(2)
        def test_first(patched): ...

        @pytest.mark.ranks(2)
        def test_second(patched): ...
    """
    for options in (["-Werror"], ["--race-trials=3"]):
        run = project.run(source, *options)
        run.result.assert_outcomes(passed=4, warnings=1)
        names = "library.LIMIT, library.OPTIONS, os.cpu_count, queue.LifoQueue.qsize"
        assert run.out.count(f"the ranks don't see the change to {names}, which") == 1


def default_method(rank):
    return multiprocessing.get_start_method(allow_none=True)


def test_ranks_that_name_no_start_method_leave_the_default_as_it_is(ranks):
    assert {result.value for result in ranks.spawn(default_method)} == {default_method(0)}


@pytest.mark.ranks(1, start_method="forkserver")
def test_a_start_method_that_is_named_is_the_default_in_the_ranks(ranks):
    assert ranks.spawn(default_method)[0].value == "forkserver"


@pytest.mark.torch
@pytest.mark.slow
def test_what_ranks_import_of_torch_is_ready_for_that_tests_later_trials(project):
    source = """
        import sys
        import pytest, torch

        def note(name):
            with open("log", "a") as log:
                print(name, "torch._dynamo" in sys.modules, file=log)

        @pytest.mark.raceprobe(3)
        @pytest.mark.ranks(1)
        def test_step():
            note("step")
            torch.optim.SGD([torch.ones(1)])

        @pytest.mark.ranks(1)
        def test_other():
            note("other")
    """
    project.run(source).result.assert_outcomes(passed=2)
    first, *later, other = (project.path / "log").read_text().splitlines()
    assert (first, set(later), other) == ("step False", {"step True"}, "other False")
