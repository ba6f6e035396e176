"""The benchmark's cases have their labels, and a finding is scored by them."""

import runpy
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
read_case = runpy.run_path(str(BENCHMARKS / "case_files.py"))["read_case"]
FOLDERS = ["races", "other_causes", "unseen"]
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
