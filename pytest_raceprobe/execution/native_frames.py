"""C and C++ frames through py-spy, where it's installed and the system lets it attach."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence

from pytest_raceprobe.diagnose.stacks import ThreadStack

_PROGRAM = "py-spy"
_MOST_PROCESSES = 4
_MOST_FRAMES = 12
_LONGEST_NAME = 120
_WAIT_SECONDS = 10


def add_native_frames(stacks: Sequence[ThreadStack]) -> list[ThreadStack]:
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    program = shutil.which(_PROGRAM, path=folders)
    if program is None:
        return list(stacks)
    # One process for each different stack, and this one only if the trial has no other.
    samples = {tuple(stack.frames): stack.pid for stack in reversed(stacks) if stack.pid}
    pids = sorted(set(samples.values()))[:_MOST_PROCESSES] or [0]
    native = {
        (pid, ident): frames
        for pid in pids
        for ident, frames in _dump(program, pid or os.getpid()).items()
    }
    return [stack._replace(native=native.get((stack.pid, stack.ident), ())) for stack in stacks]


def _without_arguments(name: str) -> str:
    """A C++ template's name can fill a screen."""
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", name)) != name:
        name = shorter
    return name[:_LONGEST_NAME]


def _dump(program: str, pid: int) -> dict[int, tuple[str, ...]]:
    command = [program, "dump", "--native", "--json", "--pid", str(pid)]
    try:
        output = subprocess.run(command, capture_output=True, timeout=_WAIT_SECONDS, check=True)
        threads = json.loads(output.stdout)
    except Exception:  # of any kind, since `subprocess` may be the test's mock, or gevent's
        return {}
    found = {}
    for thread in threads:
        below_python = []
        for frame in thread["frames"]:
            if frame["filename"].endswith(".py"):
                break
            if not frame["name"].startswith("0x"):
                name = _without_arguments(frame["name"])
                below_python.append(f"{name} ({os.path.basename(frame['filename'])})")
        found[thread["thread_id"]] = tuple(reversed(below_python[:_MOST_FRAMES]))
    return found
