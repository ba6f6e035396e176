"""--race-changed: the tests that run edited code, and cases that no edit of a test shows."""

import subprocess
import textwrap

import pytest

from pytest_raceprobe.plugin.select.changed import Changes
from pytest_raceprobe.plugin.select.changes.code_edits import code_edits
from pytest_raceprobe.plugin.select.changes.imports import ImportGraph


def git(folder, *arguments):
    who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    local = ("-c", "protocol.file.allow=always")
    subprocess.run(["git", *who, *local, *arguments], cwd=folder, check=True, capture_output=True)


def commit(folder):
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "a commit")


STORE = """
    import threading

    def publish():
        shelf = {}
        writer = threading.Thread(target=lambda: shelf.update(value=1))
        writer.start()
        writer.join()
        value = shelf.get("value")
        return value

    def describe():
        return "a store"
"""
TESTS = """
    from shop import add, describe, publish

    def test_publish():
        assert publish() == 1

    def test_describe():
        assert describe()

    def test_add():
        assert add(1, 1) == 2

    def test_last():
        assert "old"
"""


def test_a_deleted_join_is_found_by_imports_or_by_the_history(project):
    project.write("*.json\nbasetemp\n__pycache__\nstd*", ".gitignore")
    project.write("[pytest]\npythonpath = src", "tox.ini")
    init = "from .store import describe, publish\nfrom .sums import add"
    project.write(init, "src/shop/__init__.py")
    project.write("def add(a, b): return a + b", "src/shop/sums.py")
    project.write(STORE, "src/shop/store.py")
    project.write(TESTS)
    commit(project.path)
    before = project.run(None, "--race-trials=2")
    assert before["test_publish"]["ran"]["shop.store"] == ["publish"]
    project.report_path.rename(project.path / "night.json")

    project.write(STORE.replace("        writer.join()\n", ""), "src/shop/store.py")
    project.write("def add(a, b): return a + b  # a comment is no edit", "src/shop/sums.py")
    project.write(TESTS.replace("old", "new"))
    by_imports = project.run(None, "--race-changed=HEAD", "--collect-only", "-q")
    chosen = [f"test_it.py::test_{name}" for name in ("last", "publish", "describe")]
    assert by_imports.result.outlines[:4] == [*chosen, ""]
    assert "test_last: added or edited" in by_imports.out
    assert "UNFINISHED" not in by_imports.out
    assert "test_describe: imports src/shop/store.py (edited: publish)" in by_imports.out

    options = ("--race-history=night.json", "--race-trials=8", "--race-explain=0")
    by_history = project.run(None, "--race-changed=HEAD", *options)
    by_history.result.assert_outcomes(failed=1, passed=1, deselected=2)
    assert "test_publish: runs src/shop/store.py (edited: publish), as its" in by_history.out
    store = str(project.path / "src/shop/store.py")
    leads = Changes("HEAD", project.path).leads
    assert {line for file, line in leads if file == store} == {6, 7}


@pytest.mark.parametrize(
    ("file", "text", "chosen"),
    [
        ("backends/store.py", "LIMIT = 2", 2),
        ("backends/tables/limits.csv", "2", 2),
        ("backends/store.py", "LIMIT = 1  # a comment", 0),
        ("backends/__pycache__/store.pyc", "", 0),
        ("backends/test_store.py", "CASES = 2", 0),
        ("notes.txt", "2", 0),
    ],
)
def test_an_edit_in_a_package_that_no_test_names_chooses_every_test(project, file, text, chosen):
    project.write("", "backends/__init__.py")
    project.write("LIMIT = 1", "backends/store.py")
    project.write("""
        def test_loads(): __import__("back" + "ends.sto" + "re")
        def test_other(): ...
    """)
    commit(project.path)
    project.write(text, file)
    run = project.run(None, "test_it.py", "--race-changed=HEAD", "--collect-only", "-q")
    assert run.out.count(f"may load {file}") == chosen
    assert ("no test was selected" in run.out) == (not chosen)


LOADER = """
    class Loader:
        def __len__(self): return 1
        def close(self): self._drain()
        def _drain(self): self.worker.join()

    def version(): ...
"""
OF_LOADER = """
    import loader, pytest

    @pytest.fixture
    def closing():
        yield (one := loader.Loader())
        one.close()

    def test_version(): loader.version()
    def test_length(): len(loader.Loader())

    @pytest.mark.parametrize("n", range(3))
    def test_many(n): loader.Loader().close()

    def test_fixture(closing): ...
    def test_drain(): loader.Loader()._drain()
"""


def test_of_those_that_import_an_edit_the_nearest_callers_come_first(project):
    project.write(LOADER, "loader.py")
    project.write(OF_LOADER)
    commit(project.path)
    project.write(LOADER.replace("self.worker.join()", "pass"), "loader.py")
    run = project.run(None, "--race-changed=HEAD", "--race-budget=1m", "--collect-only", "-q")
    order = [line.partition("::test_")[2] for line in run.result.outlines[:7]]
    assert order == ["drain", "many[0]", "many[1]", "fixture", "many[2]", "length", "version"]
    assert "test_fixture: imports loader.py (edited: Loader._drain), and uses close" in run.out


def test_many_tests_and_no_budget_are_told_of_before_they_run(project):
    project.write(LOADER, "loader.py")
    project.write(OF_LOADER.replace("range(3)", "range(30)"))
    commit(project.path)
    project.write(LOADER.replace("self.worker.join()", "pass"), "loader.py")
    run = project.run(None, "--race-changed=HEAD", "--race-trials=1")
    run.result.stdout.fnmatch_lines(["*chose 34 tests*--race-budget=TIME*", "test_it.py .*"])


@pytest.mark.parametrize(
    ("text", "leads_there"),
    [
        ("shop", True),
        ("from shop import store; store.publish()", True),
        ("exec python -m shop.store --fast", True),
        ("python shop/store.py 1", True),
        ("tool", True),
        ("shop.sums", False),
        ("a store, from the shop", False),
    ],
)
def test_a_string_leads_to_a_module_as_a_command_or_a_lazy_import_does(tmp_path, text, leads_there):
    sources = {
        "shop/__init__.py": "def __getattr__(name): return import_module('.store', __name__)",
        "tool/__main__.py": "BACKENDS = {'disk': 'shop.store:Store'}",
        **dict.fromkeys(["shop/store.py", "shop/sums.py", "tool/__init__.py"], ""),
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    graph = ImportGraph(tmp_path / name for name in sources)
    named = graph.named_by(text, tmp_path / "test_it.py")
    assert any(tmp_path / "shop/store.py" in graph.distances(one) for one in named) == leads_there


CASES = """
    import json, pathlib, sys
    import pytest
    from sizes import SIZES

    LISTED = []
    for count in (1,):
        LISTED.append(count)

    def pytest_generate_tests(metafunc):
        if "threads" in metafunc.fixturenames:
            metafunc.parametrize("threads", (1,))

    @pytest.fixture
    def inner():
        return (1,)

    @pytest.fixture
    def size(inner): ...

    def test_generated(threads): ...

    @pytest.mark.parametrize("count", LISTED)
    def test_listed(count): ...

    @pytest.mark.parametrize("count", SIZES)
    def test_imported(count): ...

    @pytest.mark.parametrize("count", json.loads(pathlib.Path("cases.json").read_text()))
    def test_from_a_file(count): ...

    def test_dynamic(request):
        request.getfixturevalue("size")

    if len((1,)) > 1:
        def test_enabled(): ...

    class TestMade:
        def test_same_method(self): ...

    for number in (1,):
        setattr(TestMade, f"test_made_{number}", lambda self: None)

    @pytest.mark.parametrize("count", [1])
    def test_same(count): ...
"""
SKIPPED = "import pytest\npytest.skip('later', allow_module_level=True)\ndef test_unskipped(): ..."
SET_UP = "def setup_function(): (1,)\ndef test_set_up(): ..."
INNER = "def test_inner(): (1,)\ndef test_same_inner(): ..."


def test_new_cases_are_chosen_however_they_are_made_and_in_submodules(project, tmp_path):
    (tmp_path / "test_inner.py").write_text(INNER)
    commit(tmp_path)
    git(project.path, "init", "--initial-branch=main")
    git(project.path, "submodule", "add", str(tmp_path), "vendor")
    files = {"test_it.py": CASES, "test_set_up.py": SET_UP, "vendor/test_inner.py": INNER}
    files |= {"sizes.py": "SIZES = (1,)", "cases.json": "[1]", "test_skipped.py": SKIPPED}
    for name, source in files.items():
        project.write(source, name)
    commit(project.path)
    files |= {"cases.json": "[1, 8]", "test_skipped.py": "def test_unskipped(): ..."}
    for name, source in files.items():
        project.write(source.replace("(1,)", "(1, 8)"), name)
    git(project.path / "vendor", "commit", "-am", "the submodule moves on")

    run = project.run(None, "--race-changed=HEAD", "--collect-only", "-q")
    chosen = {line.rpartition("::test_")[2] for line in run.result.outlines if " " not in line}
    assert chosen >= {
        *("generated[8]", "listed[8]", "imported[8]", "from_a_file[8]", "dynamic", "enabled"),
        *("made_8", "unskipped", "set_up", "inner"),
    }
    assert not [name for name in chosen if "same" in name]


def test_a_shallow_clone_is_told_how_to_fetch_more(tmp_path):
    origin = tmp_path / "origin"
    origin.mkdir()
    (origin / "test_it.py").write_text("def test_it(): ...")
    commit(origin)
    git(origin, "branch", "topic")
    git(origin, "commit", "--allow-empty", "-m", "main goes on")
    git(tmp_path, "clone", "--depth=1", "--no-single-branch", "-btopic", origin.as_uri(), "clone")
    said = " ".join(Changes("origin/main", tmp_path / "clone").warnings)
    assert "compared with the tip of origin/main" in said
    assert "git fetch --unshallow" in said
    git(tmp_path / "clone", "fetch", "--unshallow")
    assert Changes("origin/main", tmp_path / "clone").warnings == []


@pytest.mark.parametrize(
    ("old", "new", "names", "lines"),
    [
        ("\n", "\r\n", [], set()),
        ("Saves.", "Saves it all.", [], set()),
        ("import os", "import os, sys", [], set()),
        ("LIMIT = 1", "LIMIT = 2", ["LIMIT"], set()),
        ("        barrier()\n", "", ["Store.save"], {6, 7}),
        ("            second,", "            third,", ["Store.save"], {8, 12}),
        ("class Store:\n", "class Store:\n    def close(self): ...\n", ["Store.close"], {4}),
    ],
)
def test_an_edit_has_its_functions_and_the_lines_around_it(old, new, names, lines):
    source = textwrap.dedent('''\
        import os
        LIMIT = 1
        class Store:
            def save(self):
                """Saves."""
                write()
                barrier()
                rename(
                    first,
                    second,
                )
                return LIMIT
    ''')
    assert code_edits(source.encode(), source.replace(old, new).encode()) == (names, lines)
