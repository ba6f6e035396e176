import codecs
import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from report_samples import FROZEN, hostile_report, report, rich_report

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import files
from pytest_raceprobe.report.environment import describe_environment

MINIMAL = (FROZEN / "format-1-minimal.json").read_text(encoding="utf-8")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "night.json"


@pytest.mark.parametrize(
    "saved",
    [
        MINIMAL.encode("utf-8-sig"),
        MINIMAL.replace("\n", "\r\n").encode(),
        MINIMAL.encode("utf-16"),
        MINIMAL.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + MINIMAL.encode("utf-16-be"),
    ],
    ids=["BOM", "CRLF", "UTF-16", "UTF-16 without BOM", "UTF-16 big-endian"],
)
def test_a_report_saved_another_way_reads_the_same(path, saved):
    path.write_bytes(saved)
    assert files.read_report(path) == files.read_report(FROZEN / "format-1-minimal.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_report_cut_anywhere_is_refused(path, encoding):
    whole = MINIMAL.rstrip().encode(encoding)
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match=r"night\.json is not whole, valid JSON"):
            files.read_report(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "valid JSON: Expecting value: line 1 column 1"),
        (b"<testsuites/>", "valid JSON: Expecting value: line 1 column 1"),
        (b"PK\x03\x04\xff\xfe\xfd", "can't decode byte 0xff"),
        (b"[1, 2]", 'no "format" number'),
        (b'{"created": 1, "tests": []}', 'no "format" number'),
        (b'{"format": 99}', "Upgrade pytest-raceprobe"),
        (b'{"format": 1,, "seed": 1}', "valid JSON: .* line 1 column 14"),
        (b'{"format": 1}{"format": 1}', "valid JSON: Extra data"),
        (b'{"seed": ' + b"9" * 9000 + b"}", "value has 9000 digits"),
        (b'{"format": 1, "x": ' + b"[" * 34 + b"]" * 34 + b"}", "deeper than the limit of 32"),
        (b"[" * 1_000_000, "valid JSON: .*(recursion|overflow)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_the_cause(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(UsageError, match=rf"night\.json .*{cause}"):
        files.read_report(path)


def test_a_file_past_the_size_limit_is_refused(path):
    path.touch()
    os.truncate(path, files.SIZE_LIMIT + 1)
    with pytest.raises(UsageError, match="larger than the limit of 256 MiB"):
        files.read_report(path)


def test_a_small_report_is_read_without_allocating_the_size_limit():
    tracemalloc.start()
    try:
        files.read_report(FROZEN / "format-1.json")
        assert tracemalloc.get_traced_memory()[1] < files.SIZE_LIMIT
    finally:
        tracemalloc.stop()


def test_an_absent_file_is_named(path):
    with pytest.raises(UsageError, match=r"can't read .*night\.json: No such file"):
        files.read_report(path)


def test_every_writer_takes_surrogates_and_control_characters(tmp_path):
    files.write_json(hostile_report(), tmp_path / "r.json")
    files.write("html", [hostile_report()], tmp_path / "r.html")
    files.write("markdown", [hostile_report()], tmp_path / "r.md")
    assert "\x00" in files.read_report(tmp_path / "r.json").tests[0].nodeid
    for name in ("r.html", "r.md"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert r"\x00\x07" in text
        assert not {"\x00", "\x07", "\x1b"} & set(text)


def test_a_failed_write_leaves_the_old_report_and_nothing_else(path, monkeypatch):
    files.write_json(rich_report(), path)

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(UsageError, match="No space left on device"):
        files.write_json(report(), path)
    assert files.read_report(path) == rich_report()
    assert list(path.parent.iterdir()) == [path]


def test_a_writable_file_in_a_read_only_folder_is_written_in_place(path, monkeypatch):
    path.write_text("old")
    inode = path.stat().st_ino
    monkeypatch.setattr(os, "access", lambda name, mode: name == path)  # modes don't bind root
    files.check_writable(path, "--race-json")
    files.write_json(report(), path)
    assert (files.read_report(path), path.stat().st_ino) == (report(), inode)


def test_a_symlink_is_written_through_and_the_mode_is_kept(tmp_path, path):
    path.touch(0o600)
    link = tmp_path / "latest.json"
    link.symlink_to(path)
    files.write_json(rich_report(), link)
    assert link.is_symlink()
    assert (files.read_report(path), path.stat().st_mode & 0o777) == (rich_report(), 0o600)


def test_dev_stdout_follows_what_a_redirected_log_already_holds(tmp_path):
    script = (
        "import sys; from pytest_raceprobe.report import files, model\n"
        "files.check_writable('/dev/stdout', '--race-json')\n"
        "print('before')\n"
        "files.write_json(model.Report(7, '2026-01-01T02:00:00Z'), '/dev/stdout')\n"
        "print('jinja2' in sys.modules)\n"
    )
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
    before, *written, jinja_imported = (tmp_path / "log").read_text().splitlines()
    assert (before, json.loads("".join(written))["seed"], jinja_imported) == ("before", 7, "False")


def test_a_named_pipe_is_written_to_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.check_writable(path, "--race-json")
        files.write_json(report(), path)
        assert json.load(reader)["seed"] == 7
    assert path.is_fifo()


def test_checking_makes_the_folders_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files.check_writable("~/a/b/r.json", "--race-json")
    assert list((tmp_path / "a" / "b").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "the path is empty"),
        (".", "is a directory"),
        ("new/", "is a directory"),
        ("file/deeper/r.json", "file is a file, not a directory"),
        ("loop", "symbolic links"),
        ("x" * 300, "File name too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_path_that_cannot_work_is_refused(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UsageError, match=f"^--race-json: .*{cause}"):
        files.check_writable(name, "--race-json")


def test_markdown_is_appended_within_the_step_summary_limit(path):
    earlier = "x" * (2**20 - 1500)
    path.write_text(earlier)
    files.write("markdown", [rich_report()], path)
    added = path.read_text().removeprefix(earlier)
    assert path.stat().st_size <= 2**20
    assert added.startswith("\n\n## raceprobe: 6 tests")
    assert "Left out to fit the size limit" in added


def test_a_full_step_summary_is_left_alone_with_a_warning(path, capsys):
    path.write_text("x" * 2**20)
    files.write("markdown", [rich_report()], path)
    assert path.stat().st_size == 2**20
    assert "is full" in capsys.readouterr().err


def test_the_environment_names_the_commit_and_nothing_private(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert describe_environment(tmp_path, [])["commit"] is None

    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ("init -q", "commit -q --allow-empty --no-gpg-sign -m first"):
        subprocess.run([*git, *command.split()], check=True)
    described = describe_environment(tmp_path, ("GPU-0",))
    assert described["commit"] == subprocess.check_output([*git, "rev-parse", "@"]).decode().strip()
    assert (described["pytest"], described["gpus"]) == (pytest.__version__, ["GPU-0"])
    keys = "python pytest raceprobe torch platform commit uncommitted cpus gpus"
    assert " ".join(described) == keys

    (tmp_path / "lib.py").touch()
    assert describe_environment(tmp_path, [])["uncommitted"] is False  # as a report's file is
    subprocess.run([*git, "add", "lib.py"], check=True)
    assert describe_environment(tmp_path, [])["uncommitted"] is True
