"""What the janitor is to write into the JSON report, if it has to kill a pytest that is stuck."""

import contextlib
import json

from pytest_raceprobe.system.unpatched import os

# Stands in the text for the stacks, which only the janitor will know.
STACKS = "<the stacks of the stuck trial>"


def leave(root: str, path: str, offset: int, text: str) -> None:
    """`text` is JSON, to go at `offset` in the file at `path` in place of all that follows."""
    with contextlib.suppress(OSError):
        file = os.open(f"{root}/scratch/will", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            os.write(file, json.dumps([path, offset, text]).encode())
        finally:
            os.close(file)


def revoke(root: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{root}/scratch/will")


def execute(root: str, stacks: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        with open(f"{root}/scratch/will", "rb") as will:
            path, offset, text = json.load(will)
        with open(path, "r+b") as report:
            report.seek(offset)
            report.write(text.replace(STACKS, json.dumps(stacks)[1:-1]).encode())
            report.truncate()
