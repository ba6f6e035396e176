import subprocess
import textwrap

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin.select.changed import Changes
from pytest_raceprobe.plugin.select.changes.definitions import edited_names

MODULE = """
    import pytest
    from os import getcwd
    from base import Base

    LIMIT = 1

    def helper():
        return LIMIT

    def test_untouched():
        assert getcwd()

    def test_body():
        assert "old body"

    @pytest.mark.parametrize("n", ["old"])
    def test_decorator(n): ...

    def test_helper():
        assert helper()

    def test_fixture(outer): ...

    class TestOne(Base):
        def test_method(self):
            assert "old method"

        def test_sibling(self): ...

    class TestTwo:
        def setup_method(self):
            self.value = "old setup"

        def test_set_up(self): ...
"""
CONFTEST = """
    import pytest

    @pytest.fixture
    def inner():
        return "old fixture"

    @pytest.fixture
    def outer(inner): ...
"""
BASE = """
    class Base:
        def test_inherited(self):
            assert "old base"
"""


@pytest.fixture
def git(project):
    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)

    git("init", "--initial-branch=main")
    project.write("report.json\nbasetemp\n__pycache__\nstd*", ".gitignore")
    return git


def test_new_and_edited_tests_are_probed_and_no_others(project, git):
    files = {"t é/test_it.py": MODULE, "t é/conftest.py": CONFTEST, "t é/base.py": BASE}
    files |= {"test_moved.py": "def test_moved(): ...", "test_main.py": "def test_main(): ..."}
    for name, source in files.items():
        project.write(source, name)
    git("add", ".")
    git("commit", "-m", "first")
    git("branch", "topic")
    project.write("def test_main(): 'edited on main only'", "test_main.py")
    git("commit", "-am", "main goes on")
    git("checkout", "topic")
    nothing = project.run(None, "--race-changed=main")
    assert (nothing.result.ret, nothing.report["tests"]) == (0, [])
    assert "--race-changed: 0 of 11 tests added or edited since main" in nothing.out

    project.write(CONFTEST.replace("old", "new"), "t é/conftest.py")
    git("mv", "test_moved.py", "test_renamed.py")
    git("commit", "-am", "committed")
    project.write(BASE.replace("old", "new"), "t é/base.py")
    edited = MODULE.replace("old", "new").replace("LIMIT = 1", "# lines move\n    LIMIT = 2")
    edited = edited.replace("import getcwd", "import getcwd, getpid")
    project.write(f"{edited}\n    def test_added():\n        assert getpid()", "t é/test_it.py")
    project.write("def test_untracked(): ...", "test_new.py")
    erred = '<testcase classname="test_main" name="test_main"><error/></testcase>'
    project.write(f"<testsuite>{erred}</testsuite>", "junit.xml")
    probed = project.run(None, "--race-changed=main", "--race-from=junit.xml", "--race-trials=1")
    assert {entry["nodeid"].rpartition("::test_")[2] for entry in probed.report["tests"]} == {
        *("body", "decorator[new]", "helper", "fixture", "method", "set_up", "inherited"),
        *("added", "untracked", "main"),
    }
    probed.result.assert_outcomes(passed=10, deselected=3)


def test_a_bad_ref_and_a_folder_outside_git_are_usage_errors(project, git, monkeypatch):
    probed = project.run("def test_it(): ...", "--race-changed=--nope")
    assert probed.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "git doesn't know the ref '--nope'" in probed.out
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(project.path))
    with pytest.raises(UsageError, match="outside isn't in a git checkout"):
        Changes("main", project.pytester.mkdir("outside"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="can't run git"):
        Changes("main", project.path)


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [
        ("\n", "\r\n", set()),
        ("CASES = [1]", "CASES = [1]\nCASES.append(2)", {"CASES", "test_a"}),
        ("import json as codec", "import pickle as codec", {"codec", "Box", "Sub", "Sub.test_b"}),
        ("size = 1", "size = 2", {"Box", "Sub", "Sub.test_b"}),
        ("return 3", "return 4", {"Box.test_c"}),
    ],
)
def test_an_edit_reaches_the_names_that_use_it(old, new, edited):
    source = textwrap.dedent("""
        try:
            import json as codec
        except ImportError:
            pass
        CASES = [1]
        def test_a(): return CASES
        class Box:
            size = 1
            def pack(self): return codec
            def test_c(self): return 3
        class Sub(Box):
            def test_b(self): return Box()
    """)
    assert edited_names(source.encode(), source.replace(old, new).encode()) == edited
