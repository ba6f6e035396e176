"""Failures that come only after other tests, in real runs."""

import shlex

import psutil
import pytest
from plugin_support import junit

LEAKS = """
    import os, threading, time

    SEEN, METRICS = [], []

    def test_harmless():
        SEEN.append(1)

    def test_sets_variable():
        os.environ["WORLD"] = "4"

    def test_leaks_thread():
        def flush():
            while True:
                time.sleep(0.02)
                METRICS.clear()

        threading.Thread(target=flush, daemon=True).start()

    def test_reads_variable():
        assert os.environ.get("WORLD", "1") == "1"

    def test_counts():
        METRICS.clear()
        METRICS.append(1)
        assert METRICS == [1]
"""
HOOKS = "def pytest_sessionstart(): ..."


def earlier(finding):
    [condition] = finding["conditions"]
    assert condition["kind"] == "earlier_test"
    return [nodeid.partition("::")[2] for nodeid in condition["value"]]


def pasted(finding):
    return shlex.split(finding["replay"]["command"])[1:]


def running_in(project):
    found = psutil.process_iter(["cmdline"])
    return [one for one in found if str(project.report_path) in " ".join(one.info["cmdline"] or ())]


def test_a_whole_file_names_the_polluter_and_its_replay_fails_until_that_is_fixed(project):
    probed = project.run(LEAKS, "--race-trials=3", "-k", "harmless or variable")
    [finding] = probed["test_reads_variable"]["findings"]
    assert earlier(finding) == ["test_sets_variable"]
    assert finding["resource"] == "WORLD"
    assert [step["text"] for step in finding["order"]] == ['os.environ["WORLD"] = "4"']
    assert running_in(project) == []
    baseline = project.report_path.rename(project.path / "baseline.json")

    project.run(None, *pasted(finding), "--race-trials=1").result.assert_outcomes(1, failed=1)
    # Neither of these selects the polluter.
    victim = ("test_it.py::test_reads_variable", "--race-trials=1")
    project.run(None, *victim, pasted(finding)[-1]).result.assert_outcomes(failed=1)
    refused = project.run(None, "-k", "reads_variable", pasted(finding)[-1]).entry["error"]
    assert refused == "it runs after test_it.py::test_sets_variable, which this run deselects"
    renamed = LEAKS.replace("test_sets_variable", "test_renamed")
    fixed = LEAKS.replace('os.environ["WORLD"] = "4"', "pass")
    for source, verdict in ((LEAKS, "still_fails"), (renamed, "unknown"), (fixed, "fixed")):
        [recheck] = project.run(source, *victim, f"--race-baseline={baseline}").entry["rechecks"]
        assert recheck["verdict"] == verdict


def test_a_leaked_thread_is_found_with_its_pause(project):
    names = ("test_harmless", "test_leaks_thread", "test_counts")
    project.write(junit(*names, failed="test_counts", message="assert [] == [1]"), "ci.xml")
    probed = project.run(LEAKS, "--race-from=ci.xml", "--race-trials=5", "--race-seed=1")
    finding = probed.finding
    assert (probed.result.ret, probed.entry["target"]["reproduced"]) == (1, True)
    assert earlier(finding) == ["test_leaks_thread"]
    assert "leaves the thread flush running" in finding["cause"]
    assert finding["order"][0]["text"].startswith("threading.Thread(")
    assert finding["pauses"]
    assert not any("nothing ran concurrently" in note for note in probed.entry["notes"])
    assert finding["replay"]["failures"] > finding["replay"]["control"]["failures"] == 0


def test_a_polluter_is_found_under_xdist_past_a_test_that_cleans_up_and_one_that_crashes(project):
    source = """
        import os, pytest

        @pytest.fixture(scope="session")
        def server():
            os.mkdir("taken")  # as a fixed port would be
            yield
            os.rmdir("taken")

        def test_dirty(): os.environ["WORLD"] = "4"
        def test_clean(): os.environ.pop("WORLD", None)
        def test_crashes(): os._exit(1)
        def test_victim(server): assert "WORLD" not in os.environ, "set"
    """
    names = ("test_dirty", "test_clean", "test_crashes", "test_victim")
    project.write(junit(*names, failed="test_victim", message="AssertionError: set"), "ci.xml")
    probed = project.run(source, "--race-from=ci.xml", "-n1", plugins=["xdist"])
    assert earlier(probed.finding) == ["test_dirty"]
    probed.result.assert_outcomes(failed=1)


def test_a_target_that_no_earlier_test_brings_on_gets_all_its_trials(project):
    names = ("test_gone", "test_harmless", "test_counts")
    project.write(junit(*names, failed="test_counts", message="KeyError: 1"), "ci.xml")
    options = ("--race-from=ci.xml", "--race-trials=12", "--race-jitter=off")
    entry = project.run("def test_harmless(): ...\ndef test_counts(): ...", *options).entry
    assert (entry["outcome"], entry["trials"], entry["target"]["reproduced"]) == (
        "passed",
        12,
        False,
    )
    assert entry["target"]["tried"][-1].endswith("after 1 other test")
    assert "1 of the tests before this one" in entry["target"]["next_steps"][0]


def test_a_file_that_an_earlier_test_made_is_named(project):
    source = """
        import os

        def test_locks(tmp_path): open("job.lock", "w").close(), (tmp_path / "own").touch()
        def test_starts(): assert not os.path.exists("job.lock"), "locked"
    """
    names = ("test_locks", "test_starts")
    project.write(junit(*names, failed="test_starts", message="AssertionError: locked"), "ci.xml")
    finding = project.run(source, "--race-from=ci.xml", "--race-trials=2").finding
    assert earlier(finding) == ["test_locks"]
    assert not (project.path / "job.lock").exists()
    [note] = finding["notes"]
    assert note.endswith("outside the process: test_it.py::test_locks made job.lock")


def test_files_that_some_of_the_earlier_tests_change_are_put_back(project):
    source = """
        import os, pathlib, shutil, subprocess

        def test_edits():
            os.environ["WORLD"] = "4"
            pathlib.Path("settings").write_text("edited")
            shutil.rmtree("data")
            os.makedirs("made/below")
            os.rename("moved", "made/below/aside")
            os.rename("folder", "other")
            subprocess.run("mv kept/precious kept/away", shell=True)
            open("kept/precious", "w").write(open("kept/away").read())
            os.remove("kept/away")

        def test_victim(): assert "WORLD" not in os.environ, "set"
    """
    names = ("settings", "data/deep/rows", "moved", "folder/file", "kept/precious")
    for name in names:
        project.write("mine", name)
    project.write(
        junit("test_edits", "test_victim", failed="test_victim", message="E: set"), "ci.xml"
    )
    options = ("--race-from=ci.xml", "--race-trials=1", "--race-match=set")
    assert earlier(project.run(source, *options).finding) == ["test_edits"]
    assert [(project.path / name).read_text() for name in names] == ["mine"] * len(names)
    assert not (project.path / "made").exists()


def test_a_port_that_an_import_has_bound_is_not_kept_from_a_later_test(project):
    source = """
        import socket

        server = socket.create_server(("127.0.0.1", 0))
        address = server.getsockname()

        def test_stops_it(): server.close()
        def test_starts_it_again(): socket.create_server(address).close()
    """
    project.run(source, "--race-trials=1").result.assert_outcomes(passed=2)


@pytest.mark.parametrize(
    "conftest", [pytest.param("", marks=pytest.mark.slow), HOOKS], ids=["new", "fork"]
)
def test_a_module_that_pollutes_as_it_is_imported_is_named_and_none_of_it_run(project, conftest):
    project.write(conftest, "conftest.py")
    other = 'import os\nos.environ["WORLD"] = "4"\ndef test_other(): os.system("touch ran")'
    project.write(other, "test_other.py")
    finding = project.run(LEAKS, "--race-trials=2", "-k", "reads_variable").finding
    assert finding["conditions"] == [{"kind": "earlier_test", "value": ["test_other.py"]}]
    assert "test_other.py has been imported" in finding["cause"]
    project.run(None, *pasted(finding), "--race-trials=1").result.assert_outcomes(failed=1)
    assert not (project.path / "ran").exists()


def test_only_selected_tests_that_the_file_lists_before_the_failure_are_run(project):
    source = """
        import os

        def ran(name): os.system(f"echo {name} >> ran")  # which isn't undone

        def test_before(): ran("before")
        def test_deselected(): ran("deselected")
        def test_dropped_by_conftest(): ran("dropped")
        def test_skipped_by_conftest(): ran("skipped")
        def test_unlisted(): ran("unlisted")
        def test_victim(): ...
        def test_after(): ran("after")
    """
    conftest = """
        def pytest_collection_modifyitems(items):
            items[:] = [item for item in items if "dropped" not in item.name]
            for item in items:
                if "skipped" in item.name:
                    item.add_marker("skip")
    """
    project.write(conftest, "conftest.py")
    before = ("test_before", "test_deselected", "test_dropped_by_conftest")
    names = (*before, "test_skipped_by_conftest", "test_victim", "test_after")
    project.write(junit(*names, failed="test_victim", message="KeyError: 1"), "ci.xml")
    options = ("--race-from=ci.xml", "--race-trials=2", "--race-jitter=off", "-k", "not deselected")
    target = project.run(source, *options).entry["target"]
    assert set((project.path / "ran").read_text().split()) == {"before"}
    assert "2 of the tests before this one are deselected" in target["next_steps"][0]
