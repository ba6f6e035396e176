"""The teardown of a fixture that a failure has broken runs to its end, and its errors are shown."""

from plugin_support import logged, module

SERVER = """
    import multiprocessing

    def serve(line):
        while line.recv():
            line.send("answer")
        log("events", "stopped")

    @pytest.fixture(scope="module")
    def server():
        log("events", "up")
        line, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
        process.start()
        theirs.close()
        yield line, process
        {teardown}
        log("events", "down")

    @pytest.mark.raceprobe(3, jitter="off")
    def test_it(server):
        line, process = server
        line.send(True)
        assert line.recv() == "answer"
        {ending}
"""
DIES_ONCE = "if call() == 1: process.kill(); process.join(); assert False"


def run(project, teardown, ending):
    return project.run(module(SERVER.format(teardown=teardown, ending=ending)))


def test_it_gets_to_stop_a_process_that_still_runs(project):
    probed = run(project, "line.send(False); process.join()", "assert False")
    probed.result.assert_outcomes(failed=1)
    events = logged(project, "events")
    assert len(events) > 3
    assert events == ["up", "stopped", "down"] * (len(events) // 3)


def test_its_error_is_shown_though_the_last_teardown_has_none(project):
    teardown = "was_alive = process.is_alive(); process.kill(); assert was_alive, 'it had died'"
    probed = run(project, teardown, DIES_ONCE)
    probed.result.assert_outcomes(failed=1, errors=1)
    assert "AssertionError: it had died" in probed.out


def test_that_it_found_its_process_dead_is_a_note(project):
    probed = run(project, "line.send(False)", DIES_ONCE)
    probed.result.assert_outcomes(failed=1)
    assert any("stopped there, with BrokenPipeError" in note for note in probed.entry["notes"])


def test_one_that_waits_for_ever_is_cut_short_with_an_error(project):
    patience = "from pytest_raceprobe.plugin.kept import rebuilding as r; r._PATIENCE_SECONDS = 0.2"
    project.write(patience, "conftest.py")
    probed = run(project, "process.kill() if process.is_alive() else time.sleep(600)", DIES_ONCE)
    probed.result.assert_outcomes(failed=1, errors=1)
    assert "the teardown of server, after a failure in its processes, was cut short" in probed.out
