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
from pytest_raceprobe.report.codec import ADVICE, report_from_json
from pytest_raceprobe.report.formats import FORMATS, renderer
from pytest_raceprobe.report.model import Report

SIZE_LIMIT = 256 * 2**20

PathLike = str | os.PathLike[str]


def read_report(path: PathLike) -> Report:
    name = os.fspath(path)
    try:
        data = json.loads(_read_bytes(name))  # from UTF-8, -16 or -32, with or without a BOM
    except OSError as error:
        raise UsageError(f"can't read {name}: {error.strerror}. {ADVICE}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not whole, valid JSON: {error}. {ADVICE}") from None
    return report_from_json(data, name)


def write(
    format_name: str, runs: Sequence[Report], path: PathLike, baseline: Report | None = None
) -> None:
    """Writes one run, or several as a trend, in one of FORMATS."""
    render, limit = renderer(format_name), FORMATS[format_name].appends_up_to
    if limit is None:
        replace_whole(path, render(runs, baseline))
        return
    with _writing(path) as target:
        held = target.stat().st_size if target.is_file() else 0
        separator = "\n\n" if held else ""
        if text := render(runs, baseline, limit - held - len(separator)):
            _append(target, (separator + text).encode())
        else:
            full = f"{target} is full at {limit / 2**20:g} MiB"
            print(f"raceprobe: {full}; nothing was added", file=sys.stderr)


def write_json(report: Report, path: PathLike) -> None:
    write("json", [report], path)


def check_writable(path: PathLike, option_name: str) -> None:
    """Makes the parent folders, and refuses now a path that would fail after the trials."""
    with _writing(path, option_name) as target:
        if not target.exists():
            tempfile.TemporaryFile(dir=Path(os.path.realpath(target)).parent).close()
        elif standard_stream(target) is None and not os.access(target, os.W_OK):
            raise PermissionError("the file is read-only")


def _read_bytes(name: str) -> bytearray:
    """In pieces: a pipe has no size to check first, and one read allocates all that it asks for."""
    raw = bytearray()
    with open(os.path.expanduser(name), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while max(size, len(raw)) <= SIZE_LIMIT:
            if not (piece := file.read(2**16)):
                return raw
            raw += piece
    raise UsageError(f"{name} is larger than the limit of {SIZE_LIMIT // 2**20} MiB for a report.")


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


def replace_whole(path: PathLike, text: str) -> None:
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
