"""What each Python does in its own way."""

import runpy
import signal
import sys

import pytest

from pytest_raceprobe.processes import alarm


@pytest.mark.gil("its race also comes by itself, in other orders")
def test_start_and_join_order_everything_and_one_line_loops_are_entered(project):
    probed = project.run(
        """
        import threading
        import pytest

        def test_ordered():
            box = {"a": 1}
            def work():
                box["b"] = box["a"]
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            assert box["b"] == 1

        def listed(table):
            return [key for key in table]

        def summed(table):
            return sum(value for value in table.values())

        @pytest.mark.parametrize("read", [listed, summed])
        def test_loop(read):
            table, out = {n: n for n in range(5)}, []
            def add():
                table["new"] = 1
            threads = [threading.Thread(target=lambda: out.append(read(table)))]
            threads.append(threading.Thread(target=add))
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            assert out
        """,
        *("--race-trials=15", "--race-stop-after=1", "--race-max-pause=50ms", "--race-seed=1"),
    )
    assert probed["test_ordered"]["pairs"]["seen"] == 0
    for name in ("listed", "summed"):
        [finding] = probed[f"test_loop[{name}]"]["findings"]
        assert "main/add writes table before main/lambda iterates over it" in finding["cause"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="there are no eager tasks")
def test_an_eager_tasks_first_step_is_its_own(project):
    probed = project.run(
        """
        import asyncio
        import pytest
        from pytest_raceprobe import Pause

        async def listen(subscribers):
            await asyncio.sleep(0.001)
            subscribers.append("inbox")

        async def main():
            asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
            subscribers = []
            task = asyncio.create_task(listen(subscribers))
            await asyncio.sleep(0)
            await task

        site = "test_it::listen::await asyncio.sleep(0.001)"
        pause = Pause(actor="main/task:listen", at=site, ms=1)

        @pytest.mark.raceprobe(2, pauses=[pause])
        def test_it():
            asyncio.run(main())
        """
    )
    assert (probed.entry["outcome"], probed.entry["unreached"]) == ("passed", [])


def test_our_own_forks_raise_no_warning(project):
    probed = project.run(
        """
        import threading
        import pytest

        @pytest.fixture(scope="module", autouse=True)
        def server():
            threading.Thread(target=threading.Event().wait, daemon=True).start()

        @pytest.mark.raceprobe(2, isolate=True)
        def test_isolated(): ...

        @pytest.mark.ranks(2, start_method="fork")
        def test_ranks(): ...
        """,
        "-Werror",
    )
    probed.result.assert_outcomes(passed=2, warnings=0)


def test_a_python_that_cannot_spawn_into_a_new_session_will_do(project):
    project.write(
        """
        import posix
        from pytest_raceprobe.system import unpatched

        def spawn(*args, setsid=False, **kwargs):
            if setsid:
                raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
            return posix.posix_spawn(*args, **kwargs)

        unpatched.os.posix_spawn = spawn
        """,
        "conftest.py",
    )
    assert project.run("def test_it(): ...", "--race-trials=2").entry["outcome"] == "passed"


def test_the_signals_of_macos_are_none_that_python_ignores(monkeypatch):
    monkeypatch.delattr(signal, "SIGRTMAX")
    names = runpy.run_path(alarm.__file__)
    numbers = {names[f"{name}_SIGNAL"] for name in ("INTERRUPT", "NUDGE", "EXIT")}
    assert len(numbers) == 3
    assert not numbers & {signal.SIGXFSZ, signal.SIGPIPE}
