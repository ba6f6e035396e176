"""Under the guard, code that prepares files works as usual, and changes none that was there."""

import importlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from pytest_raceprobe.plugin.worker import file_guard


def contents(folder):
    return {path: path.is_file() and path.read_text() for path in folder.rglob("*")}


def rewrite():
    Path("data/rows").write_text("new")
    assert Path("data/rows").read_text() == "new"


def append():
    with open("data/rows", "a") as file:
        file.write(" more")
    assert Path("data/rows").read_text() == "old more"


def replace_atomically():
    descriptor, name = tempfile.mkstemp(dir="data")
    os.write(descriptor, b"new")
    os.close(descriptor)
    os.replace(name, "data/rows")
    assert Path("data/rows").read_text() == "new"


def start_afresh():
    shutil.rmtree("data")
    os.makedirs("data/deeper/still")
    Path("data/deeper/still/made").write_text("new")


def move_aside():
    shutil.move("data/rows", "saved")
    os.rename("data", "other")
    assert Path("saved").read_text() == "old"


def lock_and_link():
    os.close(os.open("data/rows", os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    os.symlink("data/rows", "link")
    Path("link").write_text("through the link")
    os.truncate("data/rows", 0)


@pytest.mark.parametrize(
    "change", [rewrite, append, replace_atomically, start_afresh, move_aside, lock_and_link]
)
def test_the_users_files_are_left_as_they_were(tmp_path, monkeypatch, change):
    users, private = tmp_path / "users", tmp_path / "private"
    (users / "data").mkdir(parents=True)
    private.mkdir()
    (users / "data/rows").write_text("old")
    monkeypatch.chdir(users)
    before = contents(users)
    with file_guard.FileGuard(str(private)).up():
        change()
    file_guard.remove_what_was_made(str(private))
    assert contents(users) == before


def test_a_module_imported_under_the_guard_is_left_with_the_real_functions(pytester):
    pytester.syspathinsert(pytester.makepyfile(cleaner="from os import remove").parent)
    with file_guard.FileGuard(str(pytester.path)).up():
        cleaner = importlib.import_module("cleaner")
        assert cleaner.remove is os.remove
    assert cleaner.remove is os.remove
