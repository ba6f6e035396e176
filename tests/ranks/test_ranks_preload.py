"""Our forkserver preloads what the test imports, and that changes nothing but the time."""

import pytest

IMPORTS = {
    "plain": "",
    "reads_rank": "RANK = os.environ.get('RANK')",
    "reads_setting": "SETTING = os.getenv('SETTING')",
    "starts_thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "opens_file": "FILE = open(__file__)",
    "makes_lock": "import multiprocessing; LOCK = multiprocessing.get_context('fork').Lock()",
    "reads_file": "import pathlib; TEXT = pathlib.Path(__file__).read_text()",
    "notes_pid": "PID = os.getpid()",
    "makes_id": "import uuid; ID = uuid.uuid4()",
    "seeds": "import random; random.seed(0)",
}
# posix.getpid, because it's os.getpid that is watched.
MODULE = "import os, posix, threading\nIMPORTED_BY = posix.getpid()\n{}\n"


def test_only_modules_that_import_the_same_everywhere_are_preloaded(project):
    for name, statement in IMPORTS.items():
        project.write(MODULE.format(statement), f"{name}.py")
    run = project.run(f"""
        import multiprocessing, multiprocessing.forkserver, os, sys
        import {", ".join(IMPORTS)}

        def preloaded(rank):
            return [n for n in {list(IMPORTS)} if sys.modules[n].IMPORTED_BY != os.getpid()]

        def test_preloaded(ranks):
            assert ranks.spawn(preloaded)[0].value == ["plain"]

        def swap(rank, value):
            before = getattr(plain, "value", None)
            plain.value = value
            return before

        def test_no_state_is_carried_over(ranks):
            assert [ranks.spawn(swap, args=(n,))[0].value for n in (1, 2)] == [None, None]

        def test_the_programs_own_server_is_untouched(ranks):
            ranks.spawn(preloaded)
            server = multiprocessing.forkserver._forkserver
            assert (server._forkserver_pid, server._preload_modules) == (None, ["__main__"])

        def test_a_killed_server_is_started_again(ranks):
            server = ranks.spawn(lambda rank: os.getppid())[0].value
            os.kill(server, 9)
            os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT)
            assert ranks.spawn(lambda rank: os.getppid())[0].value != server
    """)
    run.result.assert_outcomes(passed=4)


def test_a_variable_read_at_import_is_the_ranks_own(project, monkeypatch):
    library = project.write("import os; MODE = os.getenv('MODE')", "site-packages/library.py")
    monkeypatch.setenv("PYTHONPATH", str(library.parent))
    deep = project.path / ("a-socket-path-has-a-limit-" * 5)
    deep.mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    run = project.run("""
        import os, library

        def test_it(ranks, monkeypatch):
            def ask(**env):
                return ranks.spawn(lambda rank: (library.MODE, os.getppid()), env=env)[0].value

            mode, server = ask()
            assert (mode, ask(UNREAD="1")) == (None, (None, server))
            assert ask(MODE="given")[0] == "given"
            assert ask(TORCH_CPP_LOG_LEVEL="INFO")[1] != server
            assert ask() == (None, server)
            monkeypatch.setenv("MODE", "patched")
            assert ask()[0] == "patched"
    """)
    run.result.assert_outcomes(passed=1)


def test_no_part_of_torch_that_starts_the_driver_is_preloaded(project):
    # A stand-in, since a CPU build has no driver to start.
    project.write("from torch import cuda", "torch/__init__.py")
    project.write(
        """
        import os
        STARTED_IN = None
        _is_compiled = lambda: True
        _is_in_bad_fork = lambda: STARTED_IN not in (None, os.getpid())
        """,
        "torch/cuda.py",
    )
    project.write(MODULE.format(""), "torch/heavy.py")
    project.write("import os, torch; torch.cuda.STARTED_IN = os.getpid()", "torch/extension.py")
    project.write("import torch.heavy, torch.extension", "torch/harness.py")
    project.write(
        """
        import sys
        from pytest_raceprobe.processes.warm import fork_safety
        from pytest_raceprobe.processes.warm import preload

        preload.preload(["torch.harness"])
        loaded = sorted(name for name in sys.modules if name.startswith("torch."))
        print(fork_safety.fork_breaks_cuda(), *loaded)
        """,
        "check.py",
    )
    assert project.pytester.runpython("check.py").outlines == ["False torch.cuda torch.heavy"]


@pytest.mark.torch
@pytest.mark.slow
def test_a_seed_set_at_import_holds_in_the_ranks(project):
    project.write("import numpy; numpy.random.seed(0)", "seeds_numpy.py")
    project.write("import torch; torch.manual_seed(0)", "seeds_torch.py")
    run = project.run("""
        import seeds_numpy, seeds_torch

        def draw(rank):
            return seeds_numpy.numpy.random.rand(), seeds_torch.torch.rand(1).item()

        def test_it(ranks):
            assert [result.value for result in ranks.spawn(draw)] == [draw(0)] * 2
    """)
    run.result.assert_outcomes(passed=1)
