"""ranks.python: a new interpreter per rank, through a full exit."""

import os
import signal
import threading

import pytest

from pytest_raceprobe import RankFailure
from pytest_raceprobe.errors import UsageError

SCRIPT = """
    import atexit, os, sys
    atexit.register(print, "exit", os.environ["RANK"], os.environ["WORLD_SIZE"])
    print(__name__, os.environ.get("GREETING"), len(sys.argv), file=sys.stderr)
"""


def test_source_text_runs_to_a_full_exit(ranks):
    results = ranks.python(SCRIPT, world_size=3, env={"GREETING": "hi"})
    assert [(r.rank, r.exitcode, r.stdout, r.stderr) for r in results] == [
        (rank, 0, f"exit {rank} 3\n", "__main__ hi 1\n") for rank in range(3)
    ]


@pytest.mark.ranks(1, initializer=lambda: os.environ.update(GREETING="first"))
def test_a_path_runs_after_the_initializer_and_imports_its_neighbours(ranks, tmp_path):
    (tmp_path / "neighbour.py").write_text("import os; print(os.environ['GREETING'])")
    (tmp_path / "script.py").write_text("import neighbour; print(__name__, __file__)")
    [result] = ranks.python(tmp_path / "script.py")
    assert result.stdout == f"first\n__main__ {tmp_path / 'script.py'}\n"


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("raise ValueError('no good')", ["rank1 raised ValueError: no good", "raise ValueError"]),
        ("sys.exit(3)", ["rank1 ended with exit status 3"]),
        ("atexit.register(os.abort)", ["rank1 died of SIGABRT"]),
        ("(", ["SyntaxError"]),
    ],
)
def test_a_failing_script_ends_the_others(ranks, statement, words):
    source = f"""
        import atexit, os, resource, sys, time
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.environ["RANK"] == "0":
            time.sleep(600)
        {statement}
    """
    with pytest.raises(RankFailure) as caught:
        ranks.python(source)
    assert [word for word in words if word not in str(caught.value)] == []


def test_without_check_the_results_say_what_happened(ranks):
    source = """
        import os
        if os.environ["RANK"] == "0":
            print("last words")
            os.kill(os.getpid(), 9)
        raise KeyError("lost")
    """
    killed, raised = ranks.python(source, check=False)
    assert (killed.exitcode, raised.exitcode) == (-signal.SIGKILL, 1)
    assert killed.stdout == "last words\n"
    assert "KeyError: 'lost'" in raised.stderr


def test_a_missing_file_is_named(ranks, tmp_path):
    with pytest.raises(UsageError, match=r"nowhere\.py"):
        ranks.python(tmp_path / "nowhere.py")


@pytest.mark.ranks(1, initializer=threading.Lock().acquire)
def test_an_unpicklable_initializer_is_named(ranks):
    with pytest.raises(UsageError, match="the initializer can't be pickled"):
        ranks.python("pass")
