import fnmatch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe.agent.accesses.functions import Function
from pytest_raceprobe.agent.adapters.processes.commands import program_name
from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.agent.session.actors import matches
from pytest_raceprobe.agent.session.log import FileLog, read_log
from pytest_raceprobe.agent.session.shared_state import SharedState
from pytest_raceprobe.model.records import Note
from pytest_raceprobe.system import source

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PIECES = ["a", "b", "1", "/", "#", "*", "?", "[ab]", "[!a]", "[0-9]"]


@quick
@given(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), st.text("ab1/#", max_size=6))
def test_globs_mean_what_they_do_to_fnmatch(pattern, name):
    assert matches(pattern, name) == fnmatch.fnmatchcase(name, pattern)


@quick
@given(texts=st.lists(st.sampled_from(["a()", "b(a())", "a() ", "x = '::'", "é"]), max_size=6))
def test_a_spelled_site_is_found_after_lines_are_added_above(tmp_path_factory, texts):
    def function(*above):
        file = tmp_path_factory.mktemp("spelling") / "module.py"
        text = "\n".join([*above, "def f():", *(f"  {text}" for text in texts), "  pass"])
        file.write_text(text, encoding="utf-8")
        return Function(compile(text, file, "exec").co_consts[0], str(file), "f", is_own=True)

    before, after = function(), function("a()", "# new")
    for line in before.lines:
        assert after.position(before.site(line)) == line + 2
        for site in before.sites_inside(line):
            assert after.site(after.position(site)) == site


def test_a_module_is_named_by_its_packages(tmp_path):
    (tmp_path / "pkg" / "sub").mkdir(parents=True)
    (tmp_path / "pkg" / "__init__.py").touch()
    (tmp_path / "pkg" / "sub" / "__init__.py").touch()
    assert source.module_name(str(tmp_path / "pkg" / "sub" / "mod.py")) == "pkg.sub.mod"
    assert source.module_name(str(tmp_path / "pkg" / "__init__.py")) == "pkg"
    assert source.same_module("tests.test_x", "test_x")
    assert not source.same_module("my_test_x", "test_x")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/usr/bin/python3 -u tools/serve.py --port 1", "serve"),
        ("python -m http.server", "http.server"),
        ("python -c pass other.py", "python"),
        ("/bin/sleep 5", "sleep"),
    ],
)
def test_a_command_is_named_by_what_it_runs(command, name):
    assert program_name(command.split()) == name


@pytest.mark.parametrize("env", [{}, {"PYTHONPATH": "a:b"}])
def test_marking_an_environment_is_undone(env):
    marked = environ.for_child(env, "address")
    assert marked[environ.VARIABLE] == "address"
    environ.unmark(marked)
    assert marked == env


@quick
@given(pauses=st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), max_size=20))
def test_pauses_that_overlap_count_once(tmp_path_factory, pauses):
    shared = SharedState(str(tmp_path_factory.mktemp("shared")), create=True)
    for began, seconds in sorted(pauses):
        shared.spend(began, began + seconds)
    held = {second for began, seconds in pauses for second in range(began, began + seconds)}
    assert shared.spent() == len(held)


def test_a_full_log_keeps_what_fitted(tmp_path):
    path = str(tmp_path / "log")
    log = FileLog(path)
    log.write(Note("first"))
    log.write(Note("x" * (20 << 20)))
    log.write(Note("last"))
    assert read_log(path) == [
        Note("first"),
        Note("a process wasn't recorded to its end: its log was full"),
    ]
