"""What a test might feel of the tracer: its hooks being run, its objects kept, or its speed."""

import fnmatch
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe.agent.session.actors import matches


def test_none_of_the_tests_hooks_is_run_and_nothing_is_kept(project):
    probed = project.run(
        """
        import asyncio, gc, multiprocessing, os, socket, threading, weakref
        import pytest

        def run(worker):
            worker.start()
            worker.join()

        def test_a_class_is_collected():
            seen = []
            def use():
                class Temporary: pass
                thing = Temporary()
                thing.name = "it"
                seen.append(weakref.ref(Temporary))
            run(threading.Thread(target=use))
            gc.collect()
            assert seen[0]() is None

        def test_no_garbage_is_left():
            box = []
            def work():
                with threading.Lock():
                    box.append([number for number in range(3)])
            gc.collect()
            gc.disable()
            try:
                run(threading.Thread(target=work))
                assert gc.collect() == 0
            finally:
                gc.enable()

        asked = []

        class Spying(type):
            def __getattribute__(cls, name):
                asked.append(name)
                return super().__getattribute__(name)
            def __eq__(cls, other):
                asked.append("==")
                return cls is other
            __hash__ = type.__hash__

        class Job(metaclass=Spying):
            def __getattr__(self, name):
                asked.append(name)
                raise KeyError(name)
            def __call__(self):
                self.done = {self: 1}

        def test_no_hook_is_run():
            job, table = Job(), {}
            thread = threading.Thread(target=job, name="named")
            process = multiprocessing.get_context("fork").Process(target=job)
            asked.clear()
            run(thread), run(process)
            table[job] = job.done[job]
            assert (asked, process.exitcode) == ([], 0)

        @pytest.mark.raceprobe(faults="ports")
        def test_a_taken_port_is_no_descriptor():
            before = os.listdir("/proc/self/fd")
            with socket.socket() as server:
                server.bind(("127.0.0.1", 0))
            assert os.listdir("/proc/self/fd") == before

        class VirtualLoop(asyncio.SelectorEventLoop):
            def __init__(self):
                super().__init__()
                self.now, select = 0.0, self._selector.select
                def jump(timeout):
                    self.now += timeout or 0
                    return select(None if timeout is None else 0)
                self._selector.select = jump
            def time(self):
                return self.now

        def test_a_loop_with_its_own_clock():
            woke = []
            async def after(seconds):
                await asyncio.sleep(seconds)
                woke.append(asyncio.get_running_loop().time())
            async def main():
                await asyncio.gather(after(30), after(10), after(20))
            with asyncio.Runner(loop_factory=VirtualLoop) as runner:
                runner.run(main())
            assert woke == [10, 20, 30]
        """,
        *("--race-trials=12", "--race-max-pause=50ms", "--race-explain=0", "--race-seed=1"),
    )
    probed.result.assert_outcomes(passed=5)
    assert "raceprobe's doing" not in json.dumps(probed.report)


def test_a_failure_that_tracing_alone_brings_on_fails_nothing(project):
    probed = project.run(
        """
        import sys, threading

        def test_it():
            thread = threading.Thread(target=int)
            thread.start()
            thread.join()
            assert sys.gettrace() is None
            assert sys.version_info < (3, 12) or not sys.monitoring.get_tool(4)
        """,
        "--race-trials=8",
    )
    entry = probed.entry
    assert (entry["outcome"], entry["trials"], entry["findings"]) == ("passed", 8, [])
    assert entry["unprobed"] == ["the test's own code"]
    assert "came whenever the test was traced" in probed.out


def test_tracing_ends_once_no_rule_can_fire(project):
    probed = project.run(
        """
        import sys
        import pytest
        from pytest_raceprobe import Pause
        from pytest_raceprobe.agent.session import state

        def add_up():
            total = 0
            for number in range(200_000):
                total += number
            return total

        def pin(text, **more):
            pause = Pause(actor="main", at=f"test_it::add_up::{text}", ms=1, **more)
            return pytest.param(text, marks=pytest.mark.raceprobe(1, pauses=[pause]))

        @pytest.mark.parametrize("_", [pin("total += number", visit=3), pin("return total")])
        def test_it(_):
            add_up()
            [actor] = state.probe.actors.values()
            assert actor.events < 41_000
        """
    )
    probed.result.assert_outcomes(passed=2)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="only sys.settrace is at stake")
def test_threads_may_set_trace_functions_beside_the_audit_hook(project):
    probed = project.run(
        """
        import sys, threading

        def set_again_and_again():
            for _ in range(20_000):
                sys.settrace(None)

        def test_it():
            sys.setswitchinterval(1e-6)
            threads = [threading.Thread(target=set_again_and_again) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        """,
        *("--race-trials=3", "--race-explain=0", "-Werror"),
    )
    assert (probed.entry["outcome"], probed.entry["notes"]) == ("passed", [])


@pytest.mark.torch
@pytest.mark.slow
def test_torch_compiles_the_test_and_not_the_tracer(project):
    probed = project.run(
        """
        import threading, torch

        def model(x):
            return x.sin() + 1

        class Model(torch.nn.Module):
            def forward(self, x):
                return torch.cond(x.sum() < 1, model, torch.cos, (x,))

        def test_it():
            thread = threading.Thread(target=int)
            thread.start()
            thread.join()
            torch.compiler.reset()
            zeros = torch.zeros(2)
            assert torch.compile(model, backend="eager", fullgraph=True)(zeros).sum() == 2
            assert Model()(zeros).sum() == 2
            assert torch.export.export(Model(), (zeros,), strict=True).module()(zeros).sum() == 2
        """,
        *("--race-trials=3", "--race-explain=0"),
    )
    assert (probed.entry["outcome"], probed.entry["notes"]) == ("passed", [])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"ab*?", "[ab]", "[!a]"]), max_size=6), st.text("abc", max_size=6))
def test_globs_match_as_fnmatchs_do(parts, name):
    assert matches("".join(parts), name) == fnmatch.fnmatchcase(name, "".join(parts))
