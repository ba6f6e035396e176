"""The benchmark's cases have their labels, and a finding is scored by them."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
read_case = runpy.run_path(str(BENCHMARKS / "case_files.py"))["read_case"]
manifests = runpy.run_path(str(BENCHMARKS / "manifests.py"))
FOLDERS = ["races", "other_causes", "unseen", "distributed"]
SOURCE = '''"""A race.

Racy: one==1 two==2
Fixed: none
Window: pool.py: self.closed = True
Cause: hash_seed
"""
class TestPool:
    def test_racy(self): ...
'''
RIGHT = {"file": "/lib/pool.py", "text": "self.closed = True  # for good"}
WRONG = {"file": "/lib/pool.py", "text": "if self.closed:"}


@pytest.fixture
def case(tmp_path):
    (tmp_path / "test_pool.py").write_text(SOURCE)
    return read_case(tmp_path / "test_pool.py")


def test_a_case_gives_its_tests_and_packages(case):
    assert case.tests == {"racy": f"{case.path}::TestPool::test_racy"}
    assert (case.pins("Racy"), case.pins("Fixed")) == (["one==1", "two==2"], [])


@pytest.mark.parametrize(
    ("blamed", "right"),
    [
        ({}, False),
        ({"order": [WRONG, RIGHT]}, True),
        ({"order": [{**WRONG, "via": RIGHT}]}, True),
        ({"order": [{**WRONG, "via": None}], "pauses": [WRONG]}, False),
        ({"pauses": [RIGHT]}, True),
        ({"pauses": [{**RIGHT, "file": "/lib/threadpool.py"}]}, False),
        ({"conditions": [{"kind": "hash_seed"}]}, True),
        ({"conditions": [{"kind": "random_seed"}]}, False),
    ],
)
def test_only_a_labelled_line_or_condition_is_right(case, blamed, right):
    assert case.is_right({"order": [], "pauses": [], "conditions": [], **blamed}) is right


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_case_can_be_scored(folder):
    cases = [read_case(path) for path in (BENCHMARKS / folder).glob("test_*.py")]
    assert cases
    for case in cases:
        assert "fixed" in case.tests, case.name
        assert case.labels("Source"), case.name
        assert "racy" not in case.tests or case.labels("Window") or case.labels("Cause"), case.name
        lines = [line.strip() for line in case.path.read_text().splitlines()]
        for file, _, text in (window.partition(": ") for window in case.labels("Window")):
            assert file != case.path.name or any(line.startswith(text) for line in lines), text


@pytest.fixture
def manifest():
    real = manifests["read_manifest"](BENCHMARKS / "wild" / "otel_reset_timeout.toml")
    return replace(real, blame=["pool.py:7", "lib/__init__.py:20-22"], symptom="Error: late")


def place(file, line, via=None):
    return {"file": file, "line": line, "via": via}


@pytest.mark.parametrize(
    ("blamed", "right"),
    [
        ({}, False),
        ({"order": [place("pool.py", 8), place("/src/pool.py", 7)]}, True),
        ({"order": [place("pool.py", 8), place("threadpool.py", 7)]}, False),
        ({"order": [place("lib/__init__.py", 22)]}, True),
        ({"order": [place("lib/__init__.py", 23), place("other/__init__.py", 22)]}, False),
        ({"order": [place("queue.py", 1, via=place("pool.py", 7))]}, True),
        ({"timer": place("pool.py", 7)}, True),
        ({"order": [place("pool.py", 7), place("unittest/mock.py", 1)]}, False),
        ({"conditions": [{"kind": "random_seed"}]}, False),
    ],
)
def test_a_manifest_takes_only_its_own_lines(manifest, blamed, right):
    assert manifest.is_right({"order": [], "timer": None, "conditions": [], **blamed}) is right


def test_a_draw_needs_its_condition_and_no_line(manifest):
    draw = replace(manifest, kind="random-draw")
    assert draw.is_right({"conditions": [{"kind": "random_seed"}]})
    assert not draw.is_right({"conditions": [], "order": [place("pool.py", 7)]})


def test_an_earlier_test_must_be_the_labelled_one_and_no_other(manifest):
    def is_right(*tests):
        finding = {"conditions": [{"kind": "earlier_test", "value": list(tests)}]}
        return replace(manifest, before=["t.py::a"]).is_right(finding)

    assert is_right("t.py::a")
    assert not is_right("t.py::b")
    assert not is_right("t.py::a", "t.py::b")


@pytest.mark.parametrize(
    ("told", "alike"),
    [
        ({"message": "late"}, True),
        ({"traceback": ">   wait()\nE   OSError: late"}, True),
        ({"traceback": "    assert done, 'Error: late'\nE   OSError: early"}, False),
    ],
)
def test_the_symptom_is_what_was_raised(manifest, told, alike):
    finding = {"summary": "OSError in main at pool.py:7", "message": "", "traceback": "", **told}
    assert manifest.has_symptom(finding) is alike


def test_the_corrected_case_installs_the_fixed_release(manifest):
    plain = replace(manifest, sdist="a==1", fixed="a==2", needs=["a==1", "b==1"], fixes={})
    assert (plain.corrected().sdist, plain.corrected().needs) == ("a==2", ["a==2", "b==1"])
    assert replace(plain, fixes={"needs": ["c==1"]}).corrected().needs == ["c==1"]
    assert replace(plain, fixed="").corrected() is None
    assert replace(plain, delete="a.py:1").corrected() == plain


def test_a_deletion_keeps_the_numbers_of_other_lines():
    source = "if ranks:\n    barrier(\n        group,\n    )\nsave()\n"
    assert manifests["without_statement"](source, 2) == "if ranks:\n    pass\n\n\nsave()\n"
    with pytest.raises(ValueError, match="line 1 starts no statement"):
        manifests["without_statement"](source, 1)


def test_every_manifest_can_be_scored():
    cases = [manifests["read_manifest"](path) for path in (BENCHMARKS / "wild").rglob("*.toml")]
    assert len({case.name for case in cases}) == len(cases) > 0
    for case in cases:
        assert not re.search(case.symptom, ""), case.name
        assert case.blame, case.name
        assert all(re.fullmatch(r"\S+\.py:\d+(-\d+)?", one) for one in case.blame), case.name
        releases = filter(None, [case, case.corrected()])
        pins = [
            pin
            for one in releases
            for pin in (one.sdist or one.wheel, *one.needs, *one.needs_alone)
        ]
        assert all("==" in pin for pin in pins), case.name
