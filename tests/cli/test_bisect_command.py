import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from repositories import commit as commit
from repositories import git as git
from repositories import install_editable, state

from pytest_raceprobe import cli
from pytest_raceprobe.cli.bisect.checkout import Checkout
from pytest_raceprobe.cli.bisect.examining import Examiner, Result
from pytest_raceprobe.cli.bisect.narrowing import CannotTell, Narrowing
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.processes.by_id import has_pid
from pytest_raceprobe.report import files
from pytest_raceprobe.report.model import Counts, Entry, Finding, Replay, Report, Step, Symptom

LIBRARY = """
    import threading, time

    def save(box):
        def write():
            text = "done"
            box["state"] = text
        writer = threading.Thread(target=write)
        writer.start()
        writer.join()
        time.sleep(0.03)
    # far
    # from
    # the
    # cause
    # indeed
    # so
    def other():
        return 1
"""
TEST = """
    import lib

    def test_save(box):
        lib.save(box)
        assert box["state"]
"""


@pytest.fixture
def bisect(capsys):
    def bisect(*arguments):
        capsys.readouterr()
        return cli.main(["bisect", *map(str, arguments)]), "".join(capsys.readouterr())

    return bisect


def write_report(*nodeids):
    at, until = 'lib::save.<locals>.write::box["state"] = body', 'assert box["state"]'
    pause = Pause(actor="main/write", at=at, until=f"test_it::test_save::{until}")

    def entry(nodeid):
        finding = Finding(
            *("1", "error", 1, "KeyError in main at tests/test_it.py:5"),
            order=(Step("main/write", "src/lib.py", 6, "save.<locals>.write"),),
            replay=Replay(Token(nodeid, Schedule((pause,))).encode(), 20, 20),
            symptom=Symptom("KeyError", until),
        )
        return Entry(nodeid, "failed", provoked=Counts(3, 1), findings=(finding,))

    report = Report(1, "2026-01-31T02:00:00Z", tests=tuple(map(entry, nodeids)))
    files.write_json(report, "races.json")


@pytest.mark.slow
@pytest.mark.parametrize("is_editable", [False, True])
def test_it_sees_past_a_rename_a_broken_commit_and_a_test_that_is_newer(
    project, git, commit, bisect, monkeypatch, tmp_path, is_editable
):
    monkeypatch.setenv("PYTHONPATH", str(project.path / "src"))
    if is_editable:
        monkeypatch.syspath_prepend(install_editable(project.path, tmp_path))
    racy = LIBRARY.replace("        writer.join()\n", "").replace("return 1", "return 2")
    good = commit("Import", {"src/lib.py": LIBRARY})
    culprit = commit("Drop the join", {"src/lib.py": racy})
    commit("Break it", {"src/lib.py": "def save(:"})
    commit("Mend it", {"src/lib.py": racy})
    fixture = "import pytest\n@pytest.fixture\ndef box(): return {}"
    renamed = racy.replace("text", "body")
    commit("Test", {"src/lib.py": renamed, "tests/test_it.py": TEST, "tests/conftest.py": fixture})
    write_report("tests/test_it.py::test_save")
    before = state(git)
    monkeypatch.chdir("tests")  # which the earlier commits lack
    status, out = bisect("../races.json", "--good", good)
    assert (status, Path("test_it.py").exists()) == (0, True), out
    monkeypatch.chdir("..")
    assert f"\n{culprit} Drop the join\n" in out
    assert "skip: the test can't run: SyntaxError" in out
    assert "\n  -    writer.join()\n" in out
    assert "return 2" not in out
    assert ("Moving the checkout itself" in out) == ("checkout:" in git("reflog")) == is_editable
    assert state(git) == before


class Scripted:
    """Judges each commit by the first letter of its subject."""

    file = "test_it.py"

    def __init__(self, checkout):
        self.checkout, self.seen, self.may_carry = checkout, [], True

    def examine(self, commit, *, thoroughly=False):
        self.seen.append(letter := self.checkout.describe(commit, "%s")[0])
        return {
            "g": Result("good", ""),
            "b": Result("bad", ""),
            "s": Result("skip", "it's broken"),
            "r": Result("bad" if thoroughly else "good", ""),  # rare
            "u": Result("good", "probably", is_sure=False),
            "f": Result("good" if thoroughly else "bad", ""),  # a fluke
            "o": Result("bad", "", was_carried=True),  # and its cause isn't in the test
            "n": Result("bad", "", was_carried=True) if self.may_carry else Result("good", ""),
        }[letter]


@pytest.mark.parametrize(
    ("history", "answer"),
    [
        ("gb", 1),
        ("gggsssgggbbbssb", 9),
        ("ggrrrrbb", 2),
        ("nnnnbb", 4),
        ("ggssbb", (1, 4)),
        ("gguubb", (0, 4)),
        ("ggfbb", (0, 4)),
        ("s" * 30 + "bb", (0, 30)),
        ("ggg", "doesn't come at HEAD"),
        ("bbb", "comes at --good too"),
        ("rrb", "comes at --good too"),
        ("obb", "If the fault is the test's own, see `git log"),
    ],
)
def test_it_names_a_commit_only_if_that_is_confirmed(git, commit, tmp_path, history, answer):
    commits = [commit(letter) for letter in history]
    checkout, before = Checkout(), state(git)
    examiner = Scripted(checkout)
    try:
        narrowing = Narrowing(checkout.lend_commits(tmp_path), examiner, commits[0], print)
        found = narrowing.run(is_in_the_test="o" not in history)
    except CannotTell as why:
        found = str(why)
    if isinstance(answer, int):
        assert found == commits[answer]
    elif isinstance(answer, tuple):
        assert f"..{commits[answer[1]][:7]}, of " in found
        start = found.partition("The range is ")[2][:7]
        assert [one[:7] for one in commits].index(start) in (answer[0], answer[0] + 1)
    else:
        assert answer in found
    assert len(examiner.seen) <= 14
    assert state(git) == before


def test_a_commit_on_a_merged_branch_is_found(git, commit, tmp_path):
    good = commit("g")
    git("checkout", "-qb", "side")
    _, culprit, _ = map(commit, ("g side", "b side", "b more"))
    git("checkout", "-q", "main")
    commit("g main")
    git("merge", "-q", "side", "-m", "b merge")
    checkout = Checkout()
    narrowing = Narrowing(checkout.lend_commits(tmp_path), Scripted(checkout), good, print)
    assert narrowing.run(is_in_the_test=False) == culprit


def test_a_test_that_needs_an_ignored_file_is_searched_in_place(
    project, git, commit, bisect, monkeypatch
):
    def examine(self, commit, *, thoroughly=False):
        self._place.go_to(commit)
        return Result(self._place.path(project.path / "mark").read_text(), "")

    monkeypatch.setattr(Examiner, "examine", examine)
    good = commit("one", {"mark": "good", "test_it.py": "def test_save(): open('built.json')"})
    culprit = commit("two", {"mark": "bad"})
    project.write("{}", "built.json")
    write_report("test_it.py::test_save")
    before = state(git)
    status, out = bisect("races.json", "--good", good)
    assert (status, state(git)) == (0, before), out
    assert "the test never passes there. It may need untracked files.\nMoving the checkout" in out
    assert f"\n{culprit} two\n" in out


def test_bad_usage_is_refused_with_the_cure(project, git, commit, bisect, monkeypatch):
    def refusal(*arguments):
        status, out = bisect(project.path / "races.json", *arguments)
        assert status == 2, out
        return out

    commit("one", {"test_it.py": "def test_a(): ..."})
    commit("two")
    write_report("test_it.py::test_a", "test_it.py::test_b")
    assert "Choose one with -k:\n  test_it.py::test_a: KeyError" in refusal("--good=HEAD~")
    assert "no finding matches 'zzz'" in refusal("--good=HEAD~", "-kzzz")
    assert "git fetch --tags" in refusal("--good=v9", "-ktest_a")
    assert "doesn't know the ref '--all'" in refusal("--good=--all", "-ktest_a")
    assert "isn't older than HEAD" in refusal("--good=main", "-ktest_a")
    project.write("edited", "test_it.py")
    assert "edits in test_it.py. Commit them" in refusal("--good=HEAD~", "-ktest_a")
    assert Path("test_it.py").read_text() == "edited"
    git("stash", "-q")
    git("bisect", "start")
    assert "git bisect reset" in refusal("--good=HEAD~", "-ktest_a")
    git("clone", "-q", "--depth=1", project.path.as_uri(), "shallow")
    monkeypatch.chdir("shallow")
    assert "git fetch --unshallow" in refusal("--good=HEAD~", "-ktest_a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "is_editable"),
    [
        (signal.SIGINT, True),
        (signal.SIGTERM, True),
        (signal.SIGINT, False),
        (signal.SIGKILL, False),
    ],
)
def test_a_signal_leaves_the_checkout_as_it_was_found(
    project, git, commit, monkeypatch, tmp_path, number, is_editable
):
    os.mkfifo(running := tmp_path / "running")
    stuck = f"""
        import os, time

        with open("{running}", "w") as file:
            file.write(f"{{os.getpid()}} {{os.getcwd()}}")
        time.sleep(600)
    """
    commit("one", {"test_it.py": stuck})
    commit("two")
    git("checkout", "-qb", "topic")
    write_report("test_it.py::test_save")
    if is_editable:
        monkeypatch.setenv("PYTHONPATH", str(install_editable(project.path, tmp_path)))
    before = state(git)
    command = [sys.executable, "-m", "pytest_raceprobe", "bisect", "races.json", "--good=HEAD~"]
    is_killed = number == signal.SIGKILL
    with subprocess.Popen(
        command, preexec_fn=lambda: is_killed or signal.signal(number, signal.SIG_DFL)
    ) as bisecting:
        pid, folder = running.read_text().split(" ", 1)
        branch = git("branch", "--show-current")
        bisecting.send_signal(number)
    assert (branch, Path(folder) == project.path) == ("" if is_editable else "topic", is_editable)
    assert (bisecting.returncode, state(git)) == (-number if is_killed else 130, before)
    deadline = time.monotonic() + 60 * is_killed  # the janitor cleans up after the kill
    while (has_pid(int(pid)) or Path(folder).exists()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (has_pid(int(pid)), Path(folder).exists()) == (False, is_editable)
