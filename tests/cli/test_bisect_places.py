"""Where bisect runs a test: it loses no work in the checkout, and a copy uses none of its files."""

import py_compile
import re
from pathlib import Path

import pytest
from repositories import commit as commit
from repositories import git as git
from repositories import install_editable, state

from pytest_raceprobe.cli.bisect.checkout import Checkout
from pytest_raceprobe.cli.bisect.in_copy import InCopy
from pytest_raceprobe.cli.bisect.in_place import InPlace
from pytest_raceprobe.cli.bisect.place import Unusable
from pytest_raceprobe.cli.bisect.repository import GitError
from pytest_raceprobe.errors import UsageError


def texts(*names):
    return [Path(name).read_text() for name in names]


@pytest.fixture
def told():
    return []


@pytest.fixture
def in_place(told):
    return lambda: InPlace(Checkout(), told.append)


def stashes(told):
    return re.findall(r"git stash apply (\w+)", "\n".join(told))


@pytest.mark.parametrize("from_head", [[], ["lib.py"]])
def test_an_ignored_file_that_an_old_commit_tracks_stays(
    project, git, commit, in_place, told, from_head
):
    old = commit("one", {"data.txt": "old", "lib.py": "1"})
    git("rm", "-q", "data.txt")
    commit("two", {".gitignore": "data.txt", "lib.py": "2"})
    project.write("mine", "data.txt")
    before, place = state(git), in_place()
    with place.borrowed(), pytest.raises(GitError, match=r"data\.txt"):
        place.go_to(old, from_head)
    assert (state(git), texts("data.txt", "lib.py"), told) == (before, ["mine", "2"], [])


@pytest.mark.parametrize("mark", ["--assume-unchanged", "--skip-worktree"])
def test_a_hidden_edit_stays_and_stays_hidden(project, git, commit, in_place, told, mark):
    oldest = commit("one", {"settings.ini": "first", "test_it.py": "1", "unedited.ini": "1"})
    old = commit("two", {"settings.ini": "default"})
    commit("three", {"test_it.py": "3", "unedited.ini": "3"})
    project.write("my own", "settings.ini")
    git("update-index", mark, "settings.ini", "unedited.ini")
    before, place = state(git), in_place()
    with place.borrowed():
        place.go_to(old, ["test_it.py"])
        assert texts("settings.ini", "test_it.py", "unedited.ini") == ["my own", "3", "1"]
        project.write("edited meanwhile", "test_it.py")
        with pytest.raises(GitError, match=r"settings\.ini"):
            place.go_to(oldest)
    assert (state(git), texts("settings.ini", "unedited.ini")) == (before, ["my own", "3"])
    assert [git("show", f"{one}:test_it.py") for one in stashes(told)] == ["edited meanwhile"]


@pytest.mark.parametrize("is_last_move", [False, True])
def test_edits_made_meanwhile_come_back_by_the_printed_command(
    project, git, commit, in_place, told, is_last_move
):
    oldest = commit("one", {"lib.py": "1", "staged.py": "", "unstaged.py": "", "removed.py": ""})
    old = commit("two", {"lib.py": "2"})
    commit("three", {"lib.py": "3"})
    before, place = state(git), in_place()
    names = ("staged.py", "new.py", "unstaged.py", "announced.py")
    with place.borrowed():
        place.go_to(old)
        for name in names:
            project.write("draft", name)
        git("add", "staged.py", "new.py")
        git("add", "-N", "announced.py")
        project.write("second draft", "staged.py")
        Path("removed.py").unlink()
        if not is_last_move:
            place.go_to(oldest)
            assert texts("lib.py", "unstaged.py") == ["1", ""]
    assert state(git) == before
    [stash] = stashes(told)
    git("gc", "-q", "--prune=now")
    git("stash", "apply", "-q", "--index", stash)
    assert texts(*names, "lib.py") == ["second draft", "draft", "draft", "draft", "3"]
    assert (git("show", ":staged.py"), Path("removed.py").exists()) == ("draft", False)


def test_a_new_file_in_the_way_back_is_set_aside(project, git, commit, in_place, told):
    old = commit("one", {".gitignore": "version.py"})
    commit("two", {".gitignore": "", "version.py": "2"})
    before, place = state(git), in_place()
    with place.borrowed():
        place.go_to(old)
        project.write("mine", "version.py")
    assert (state(git), texts("version.py")) == (before, ["2"])
    assert [git("show", f"{one}:version.py") for one in stashes(told)] == ["mine"]


def test_a_commit_made_meanwhile_is_not_left_behind(git, commit, in_place, told):
    oldest, old, _ = commit("one"), commit("two"), commit("three")
    place = in_place()
    with place.borrowed():
        place.go_to(old)
        mine = commit("mine", {"work.py": "hours of it"})
        with pytest.raises(Unusable, match="someone else has committed"):
            place.go_to(oldest)
    assert (git("rev-parse", "HEAD"), texts("work.py")) == (mine, ["hours of it"])
    assert f"left at {mine}. `git checkout main` goes back" in told[0]


def test_a_way_back_that_git_refuses_is_told_and_not_forced(project, git, commit, in_place, told):
    old = commit("one", {"lib.py": "1"})
    commit("two", {"lib.py": "2"})
    place = in_place()
    with place.borrowed():
        place.go_to(old)
        git("update-index", "--assume-unchanged", "lib.py")
        project.write("hidden", "lib.py")
    assert texts("lib.py") == ["hidden"]
    assert re.search(r"(?s)can't be put back.*lib\.py.*run `git checkout main`", told[0])


@pytest.fixture
def submodule_commits(project, git, commit):
    """Three commits, at which sub/lib.py is 1, 2 and 3. Only the first has sub/data.txt."""
    git("init", "-q", "-b", "main", "sub")
    commits = []
    for number in "123":
        project.write(number, "sub/lib.py")
        project.write("old", "sub/data.txt")
        if number != "1":
            Path("sub/data.txt").unlink()
            project.write("data.txt", "sub/.gitignore")
        git("-C", "sub", "add", "-A")
        git("-C", "sub", "commit", "-qm", number)
        if number == "1":
            git("submodule", "-q", "add", "./sub")
        commits.append(commit(number))
    return commits


def test_a_submodule_follows_and_loses_nothing(project, git, submodule_commits, in_place, told):
    git("config", "submodule.recurse", "true")
    project.write("mine", "sub/data.txt")
    before, place = state(git), in_place()
    with place.borrowed():
        place.go_to(submodule_commits[1])
        assert texts("sub/lib.py") == ["2"]
        project.write("edited meanwhile", "sub/lib.py")
        with pytest.raises(GitError, match=r"data\.txt"):
            place.go_to(submodule_commits[0])
    assert (state(git), texts("sub/lib.py", "sub/data.txt")) == (before, ["3", "mine"])
    assert git("-C", "sub", "branch", "--show-current") == "main"
    [stash] = stashes(told)
    assert git("-C", "sub", "show", f"{stash}:lib.py") == "edited meanwhile"


def test_an_edit_in_a_submodule_that_status_hides_is_refused(project, git, submodule_commits):
    git("config", "submodule.sub.ignore", "all")
    project.write("edited", "sub/lib.py")
    with pytest.raises(UsageError, match="uncommitted edits in sub"):
        Checkout().refuse_if_unfit()


def test_a_copy_has_the_commit_and_the_repository_stays_untouched(
    project, git, commit, submodule_commits, tmp_path, monkeypatch
):
    git("tag", "-am", "first", "v1", submodule_commits[0])
    commit("four", {"test_it.py": "new"})
    monkeypatch.setenv("GIT_DIR", str(project.path / ".git"))  # as in a hook
    monkeypatch.setenv("GIT_WORK_TREE", str(project.path))

    def everything():
        return {path: path.read_bytes() for path in project.path.rglob("*") if path.is_file()}

    before, place = everything(), InCopy(Checkout(), tmp_path)
    place.go_to(submodule_commits[1])
    (place.path(project.path) / "left by a test").touch()
    place.go_to(submodule_commits[0], ["test_it.py"])
    copy = place.path(project.path)
    assert texts(copy / "sub/lib.py", copy / "test_it.py") == ["1", "new"]
    assert not list(tmp_path.rglob("left by a test"))
    assert git(f"--git-dir={copy}/.git", "describe", "HEAD~") == "v1"
    assert everything() == before


def test_a_partial_clone_cannot_be_copied(project, git, commit, tmp_path, monkeypatch):
    old = commit("one", {"lib.py": "1"})
    commit("two", {"lib.py": "2"})
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "-q", "--filter=blob:none", project.path.as_uri(), tmp_path / "partial")
    monkeypatch.chdir(tmp_path / "partial")
    with pytest.raises(Unusable, match="can't be copied"):
        InCopy(Checkout(), tmp_path / "copies").go_to(old)


def test_an_editable_install_rules_out_a_copy(project, commit, tmp_path, monkeypatch):
    commit("one", {"packages/lib/lib.py": ""})
    monkeypatch.syspath_prepend(install_editable(project.path / "packages/lib", tmp_path))
    with pytest.raises(Unusable, match="lib is installed from the checkout"):
        InCopy(Checkout(), tmp_path)


LOAD = "importlib.machinery.SourceFileLoader('lib', '{top}/src/lib.py').get_code('lib')"


@pytest.mark.parametrize(
    ("line", "used"),
    [
        ("import lib; assert lib.VERSION == 1; open('{top}/untracked.json').close()", None),
        ("sys.path.append('{top}/src')", "src"),
        (LOAD, "src/lib.py"),
        ("open('{outside}/link.py').close()", "src/lib.py"),
        ("subprocess.run(['cat', Path('{top}/src/lib.py')])", "src/lib.py"),
        ("subprocess.run([sys.executable, '-V'], env=dict(PYTHONPATH='/none:{top}/src'))", "src"),
    ],
)
def test_a_copy_is_given_up_if_the_test_reaches_the_checkout(
    project, commit, tmp_path, monkeypatch, line, used
):
    line = line.format(top=project.path, outside=tmp_path)
    imports = "import importlib.machinery, subprocess, sys\nfrom pathlib import Path"
    old = commit(
        "one", {"src/lib.py": "VERSION = 1", "test_it.py": f"{imports}\ndef test(): {line}"}
    )
    commit("two", {"src/lib.py": "VERSION = 2"})
    project.write("{}", "untracked.json")
    py_compile.compile("src/lib.py")  # so that an import opens only the bytecode
    (tmp_path / "link.py").symlink_to(project.path / "src/lib.py")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "src"))
    place = InCopy(Checkout(), tmp_path)
    place.go_to(old)
    if used:
        with pytest.raises(Unusable, match=re.escape(f"uses {project.path / used}, in the")):
            place.run_pytest("test_it.py", ["--race-trials=1"])
    else:
        assert place.run_pytest("test_it.py", ["--race-trials=1"]).outcome == "passed"
