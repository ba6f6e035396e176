"""Correct tests, written to trip over an agent that isn't careful."""


def test_correct_tests_pass_under_the_search(project):
    probed = project.run(
        """
        import gc, multiprocessing, os, pickle, random, subprocess, sys, threading, time, warnings
        import weakref
        from unittest import mock
        import pytest

        def run(worker):
            worker.start()
            worker.join()

        def test_write_to_a_cell_during_a_pause():
            count = 0
            def add():
                nonlocal count
                count += 1
            thread = threading.Thread(target=add)
            thread.start()
            locals()
            other = 1
            thread.join()
            assert count == other

        def test_objects_die_when_they_should():
            class Thing: pass
            def use(thing):
                return weakref.ref(thing)
            gc.disable()
            try:
                reference = use(Thing())
                assert reference() is None
            finally:
                gc.enable()

        def test_mocked_primitives():
            with (
                mock.patch("time.sleep") as sleep,
                mock.patch("os.write") as write,
                mock.patch("builtins.open") as opened,
                mock.patch("time.monotonic", side_effect=AssertionError),
            ):
                run(threading.Thread(target=lambda: sum(range(3))))
            assert not (sleep.called or write.called or opened.called)

        def test_random_is_untouched():
            random.seed(5)
            run(threading.Thread(target=lambda: None))
            assert random.random() == random.Random(5).random()

        def test_no_thread_of_ours_shows():
            assert threading.enumerate() == [threading.main_thread()]

        def test_warnings_are_errors():
            with warnings.catch_warnings(action="error"):
                run(threading.Thread(target=lambda: None))

        def test_recursion_to_the_limit():
            def down(): down()
            with pytest.raises(RecursionError):
                down()

        def test_child_closes_every_descriptor(tmp_path):
            if (pid := os.fork()) == 0:
                os.closerange(3, 2048)
                files = [open(tmp_path / str(number), "w") for number in range(20)]
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
            assert {path.read_text() for path in tmp_path.iterdir()} == {""}

        def test_terminate_at_once():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -15

        def test_exact_environment_stays_exact():
            code = "import os; print(*[name for name in os.environ if name != 'LC_CTYPE'])"
            for command in (["env"], [sys.executable, "-c", code]):
                assert b"PATH" not in subprocess.check_output(command, env={"ONLY": "1"})

        def test_patched_functions_pickle():
            assert pickle.loads(pickle.dumps(os.system)) is os.system

        def test_odd_objects_are_looked_at_without_running_them():
            import asyncio
            class Mixin: pass
            class Mixed(Mixin, asyncio.Future): pass
            class Touchy:
                def __getattribute__(self, name): raise AssertionError(name)
                def __hash__(self): raise AssertionError
            loop = asyncio.new_event_loop()
            mixed, touchy = Mixed(loop=loop), Touchy()
            mixed.mark = 1
            assert mixed.mark or touchy.anything or {touchy: 1}[touchy]
            loop.close()

        def test_hot_loop_in_many_threads():
            def spin():
                for step in range(20_000):
                    pass
            threads = [threading.Thread(target=spin) for _ in range(8)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        """,
        *("--race-trials=12", "--race-seed=1", "--race-max-pause=60ms", "--race-explain=0"),
    )
    probed.result.assert_outcomes(passed=13)
    assert all(not entry["findings"] for entry in probed.report["tests"])


def test_nothing_stays_patched_or_traced(project):
    probed = project.run(
        """
        import _thread, multiprocessing.process, os, subprocess, sys, threading
        import pytest

        def state():
            monitoring = getattr(sys, "monitoring", None)
            return [
                dict(vars(threading.Thread)),
                dict(vars(subprocess.Popen)),
                dict(vars(multiprocessing.process.BaseProcess)),
                (os.system, os._exit, os.posix_spawn, _thread.start_new_thread, sys.excepthook),
                (sys.gettrace(), threading.gettrace(), list(sys.meta_path)),
                (sys.getswitchinterval(), os.sched_getaffinity(0)),
                {name: os.environ.get(name) for name in ("PYTHONPATH", "RACEPROBE_TRIAL")},
                monitoring and [monitoring.get_tool(tool) for tool in range(6)],
            ]

        BEFORE = []

        def test_before():
            BEFORE.extend(state())

        @pytest.mark.raceprobe(100, max_pause="5ms")
        def test_probed():
            thread = threading.Thread(target=lambda: None)
            thread.start()
            thread.join()

        def test_after():
            assert state() == BEFORE
        """
    )
    probed.result.assert_outcomes(passed=3)


def test_natural_trials_are_neither_traced_nor_paused(project):
    probed = project.run(
        """
        import sys
        from pytest_raceprobe.agent.session import state

        def test_it():
            monitoring = getattr(sys, "monitoring", None)
            is_traced = sys.gettrace() is not None or (monitoring and monitoring.get_tool(4))
            assert not is_traced and state.probe.provoker is None
        """,
        *("--race-trials=20", "--race-jitter=random", "--race-explain=0", "--race-max-pause=1ms"),
    )
    assert (probed.entry["natural"]["trials"], probed.entry["natural"]["failures"]) == (4, 0)
    assert probed.entry["provoked"] == {"trials": 16, "failures": 16}


def test_another_sitecustomize_still_runs(project, monkeypatch):
    project.write("import builtins\nbuiltins.customized = True", "site_dir/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site_dir"))
    probed = project.run(
        """
        import subprocess, sys

        def test_it():
            subprocess.run([sys.executable, "-c", "assert customized"], check=True)
        """,
        "--race-trials=2",
    )
    assert probed.entry["outcome"] == "passed"


def test_exceptions_in_threads(project):
    probed = project.run(
        """
        import threading
        import pytest
        from pytest_raceprobe.agent.session import state

        pytestmark = pytest.mark.raceprobe(10, explain=0, max_pause="1ms")

        def raise_in_thread():
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start()
            thread.join()

        def test_always():
            raise_in_thread()

        @pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
        def test_always_and_filtered():
            raise_in_thread()

        def test_only_when_provoked():
            if state.probe.provoker:
                raise_in_thread()

        calls = []

        def test_shown_by_a_later_natural_trial():
            calls.append(1)
            if len(calls) > 1:
                raise_in_thread()
        """
    )
    assert probed["test_always"]["failures"] == 0
    assert probed["test_always_and_filtered"]["failures"] == 10
    assert probed["test_shown_by_a_later_natural_trial"]["failures"] == 0
    [finding] = probed["test_only_when_provoked"]["findings"]
    assert finding["count"] == 8
    assert finding["summary"].startswith("ZeroDivisionError in main/lambda at test_it.py:")


def test_raw_threads_and_simulated_signals_act_as_they_do_unprobed(project):
    probed = project.run(
        """
        import _thread, queue, signal, sys
        import pytest

        def task():
            raise ValueError("failed")

        def what_the_hook_sees():
            seen, earlier = queue.SimpleQueue(), sys.unraisablehook
            sys.unraisablehook = seen.put
            try:
                _thread.start_new_thread(task, ())
                details = seen.get()
            finally:
                sys.unraisablehook = earlier
            return type(details), details.exc_value.args, details.err_msg, details.object

        UNPROBED = what_the_hook_sees()

        @pytest.mark.raceprobe(3)
        def test_it():
            assert what_the_hook_sees() == UNPROBED
            _thread.interrupt_main(signal.SIGTERM)  # it has no handler, so this does nothing
        """
    )
    probed.result.assert_outcomes(passed=1)
