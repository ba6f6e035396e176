"""Reads and writes report files."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report.codec import report_from_json, report_to_json
from pytest_raceprobe.report.model import Report

SIZE_LIMIT = 256 * 2**20
NESTING_LIMIT = 32
STEP_SUMMARY_LIMIT = 2**20  # GitHub drops a larger step summary whole

PathLike = str | os.PathLike[str]


def read_report(path: PathLike) -> Report:
    name = os.fspath(path)
    too_deep = UsageError(
        f"{name} is not a raceprobe report: it nests deeper than the limit of {NESTING_LIMIT}."
    )
    raw = _read_bytes(name)
    try:
        data = json.loads(raw)  # given bytes, this reads UTF-8, -16 and -32, with or without BOM
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UsageError(f"{name} {_why_not_json(error)}") from None
    if _nests_deeper(data, NESTING_LIMIT):
        raise too_deep
    return report_from_json(data, name)


def write_json(report: Report, path: PathLike) -> None:
    _replace(path, json.dumps(report_to_json(report), indent=1) + "\n")


def write_html(reports: Sequence[Report], path: PathLike, baseline: Report | None = None) -> None:
    """One page for one run, or for several as a trend."""
    from pytest_raceprobe.report.page import render_html  # Jinja2 would slow pytest's start

    _replace(path, render_html(reports, baseline))


def write_markdown(
    reports: Sequence[Report], path: PathLike, baseline: Report | None = None
) -> None:
    """Appends, and leaves out tests as needed to keep the file within STEP_SUMMARY_LIMIT."""
    from pytest_raceprobe.report.markdown import render_markdown

    with _writing(path) as target:
        held = target.stat().st_size if target.is_file() else 0
        separator = "\n\n" if held else ""
        text = render_markdown(reports, baseline, STEP_SUMMARY_LIMIT - held - len(separator))
        if text:
            _append(target, (separator + text).encode())
        else:
            print(f"raceprobe: {target} is full at 1 MiB; nothing was added", file=sys.stderr)


def check_writable(path: PathLike, option_name: str) -> None:
    """Makes the parent folders, and refuses now a path that would fail after the trials."""
    with _writing(path, option_name) as target:
        if not target.exists():
            tempfile.TemporaryFile(dir=Path(os.path.realpath(target)).parent).close()
        elif standard_stream(target) is None and not os.access(target, os.W_OK):
            raise PermissionError("the file is read-only")


def _read_bytes(name: str) -> bytes:
    try:
        with open(os.path.expanduser(name), "rb") as file:
            if os.fstat(file.fileno()).st_size <= SIZE_LIMIT:
                raw = file.read(SIZE_LIMIT + 1)  # a pipe has no size to check first
                if len(raw) <= SIZE_LIMIT:
                    return raw
    except OSError as error:
        raise UsageError(
            f"can't read {name}: {error.strerror}. Give a file written by --race-json."
        ) from None
    raise UsageError(f"{name} is larger than the limit of {SIZE_LIMIT // 2**20} MiB for a report.")


def _why_not_json(error: ValueError) -> str:
    truncated = "is truncated: its JSON ends early. Copy it again, or rerun the job that wrote it."
    advice = "Give a file written by --race-json or `raceprobe merge`."
    if isinstance(error, UnicodeDecodeError):
        if error.reason in ("unexpected end of data", "truncated data"):
            return truncated
        return f"is not a raceprobe report: it isn't UTF-8 or UTF-16 text. {advice}"
    if not isinstance(error, json.JSONDecodeError):
        return f"is not a raceprobe report: it holds a number that is too long. {advice}"
    if not error.doc.strip():
        return f"is empty. {advice}"
    if not error.doc.lstrip().startswith("{"):
        return f"is not a raceprobe report: it isn't JSON. {advice}"
    if error.msg.startswith("Unterminated string") or "}" not in error.doc[error.pos :]:
        return truncated
    return f"is not valid JSON: {error.msg}, at line {error.lineno}, column {error.colno}."


def _nests_deeper(data: object, limit: int) -> bool:
    level = [data]
    for _ in range(limit):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
            if isinstance(child, dict | list)
        ]
    return bool(level)


@contextmanager
def _writing(path: PathLike, option_name: str = "") -> Iterator[Path]:
    """Yields the path with its folders made, and words any OSError for the user."""
    name = os.fspath(path)
    prefix = f"{option_name}: " if option_name else ""
    # The shell leaves the tilde in --race-json=~/report.json alone.
    target = Path(os.path.expanduser(name))
    if not name:
        raise UsageError(f"{prefix}the path is empty. Give a file name.")
    try:
        if name.endswith(os.sep) or target.is_dir():
            raise UsageError(f"{prefix}{name} is a directory. Give the name of a file in it.")
        try:
            target.stat()
        except (FileNotFoundError, NotADirectoryError):
            folder = Path(os.path.realpath(target)).parent
            nearest = next(parent for parent in (folder, *folder.parents) if parent.exists())
            if not nearest.is_dir():
                raise NotADirectoryError(f"{nearest} is a file, not a directory") from None
            folder.mkdir(parents=True, exist_ok=True)
        yield target
    except OSError as error:
        raise UsageError(
            f"{prefix}can't write {name}: {error.strerror or error}. Choose another path."
        ) from None


def _replace(path: PathLike, text: str) -> None:
    """A reader sees the old file or the new one, never a part. A symlink stays a symlink."""
    data = text.encode()
    with _writing(path) as target:
        if _is_stream(target):
            _append(target, data)
            return
        real = Path(os.path.realpath(target))
        if not os.access(real.parent, os.W_OK):  # only the file itself is ours to write
            real.write_bytes(data)
            return
        partial = real.with_name(f".raceprobe-{os.urandom(6).hex()}.tmp")
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(real, partial)
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)


def _append(target: Path, data: bytes) -> None:
    descriptor = standard_stream(target)
    if descriptor is not None:
        sys.stdout.flush()
    # Opening /dev/stdout anew would get its own offset in a redirected file, and fail on a socket.
    with open(target if descriptor is None else os.dup(descriptor), "ab") as file:
        file.write(data)


def _is_stream(target: Path) -> bool:
    return standard_stream(target) is not None or (target.exists() and not target.is_file())


def standard_stream(target: Path) -> int | None:
    """1 or 2, if the path leads to this process's standard output or error."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(target.stat(), os.fstat(descriptor)):
                return descriptor
    return None
