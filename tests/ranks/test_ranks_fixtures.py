"""Fixtures that run in each rank, and pytest's own fixtures in a body that ranks run."""

import logging
import os
import sys
import warnings

import pytest

pytestmark = pytest.mark.ranks(2, start_method=["fork", "forkserver"])
SET_UP = []


@pytest.fixture(params=[10])
def shard(rank, request, tmp_path):
    SET_UP.append(os.getpid())
    return request.param + rank, tmp_path


@pytest.fixture
def doubled(shard):
    return 2 * shard[0]


def test_a_fixture_that_depends_on_rank_runs_once_in_each(rank, shard, doubled, tmp_path):
    assert rank == int(os.environ["RANK"])
    assert (shard, doubled) == ((10 + rank, tmp_path), 20 + 2 * rank)
    assert [os.getpid()] == SET_UP


class TestInAClass:
    @pytest.fixture(autouse=True)
    def remember(self, rank):
        self.rank = rank

    def test_it_shares_the_instance(self, request):
        assert self.rank == int(os.environ["RANK"])
        assert request.instance is self


def test_output_logs_and_warnings_are_the_ranks_own(rank, capfd, caplog, recwarn, monkeypatch):
    with caplog.at_level(logging.INFO, "library"):
        logging.getLogger("library").info("from %d", rank)
    os.write(1, b"native\n")
    print(rank, file=sys.stderr)
    warnings.warn("old", DeprecationWarning, stacklevel=1)
    monkeypatch.setenv("RANK", "none")
    assert caplog.record_tuples == [("library", logging.INFO, f"from {rank}")]
    assert f"from {rank}" in caplog.text
    assert capfd.readouterr() == ("native\n", f"{rank}\n")
    assert [str(warned.message) for warned in recwarn] == ["old"]


@pytest.fixture
def unnamed(rank):
    return -rank


@pytest.mark.filterwarnings("ignore:a mark's argument")
def test_request_answers_as_in_pytest(request, rank, pytestconfig, tmp_path_factory):
    assert request.node.name.startswith("test_request_answers_as_in_pytest[")
    assert request.node.get_closest_marker("filterwarnings").args == ("ignore:a mark's argument",)
    assert request.node.get_closest_marker("absent") is None
    assert "ranks" in [mark.name for mark in request.node.iter_markers()]
    assert request.config.getoption("capture") == pytestconfig.option.capture
    assert request.getfixturevalue("unnamed") == -rank
    assert not hasattr(request, "param")
    assert list(tmp_path_factory.mktemp("own").iterdir()) == []
