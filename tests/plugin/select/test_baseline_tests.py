"""A baseline proves nothing of a test that no longer exists."""

import pytest

FAILING = "def test_old(): assert False\ndef test_other(): ..."


@pytest.fixture
def baseline(project):
    project.run(FAILING, "--race-trials=1", "--race-explain=0")
    project.report_path.rename("before.json")
    return "--race-baseline=before.json"


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_a_renamed_test_fails_the_run(project, baseline, workers):
    probed = project.run("def test_new(): ...", baseline, *workers, plugins=["xdist"])
    assert probed.result.ret == 1
    probed.result.stdout.fnmatch_lines(["This run fails, since tests *", "  test_it.py::test_old"])


def test_so_does_a_file_that_is_gone(project, baseline):
    (project.path / "test_it.py").unlink()
    project.write("def test_new(): ...", "test_moved.py")
    assert project.run(None, baseline).result.ret == 1


def test_one_that_is_only_left_out_does_not(project, baseline):
    project.write("def test_new(): ...", "test_more.py")
    for selection in (["-k", "other"], ["test_it.py::test_other"], ["test_more.py"]):
        assert project.run(None, baseline, *selection).result.ret == 0
