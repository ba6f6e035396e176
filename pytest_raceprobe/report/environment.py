"""What a run ran on. Reports get shared, so this holds no variable, host name or path."""

import os
import platform
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any


def describe_environment(root: Path, gpus: Sequence[str]) -> dict[str, Any]:
    edits = _git(root, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    return {
        "python": platform.python_version(),
        "pytest": _installed_version("pytest"),
        "raceprobe": _installed_version("pytest-raceprobe"),
        "torch": _installed_version("torch"),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "commit": _git(root, "rev-parse", "--verify", "--quiet", "HEAD"),
        "uncommitted": None if edits is None else bool(edits),
        "cpus": len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        "gpus": list(gpus),
    }


def _installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _git(root: Path, *arguments: str) -> str | None:
    try:
        git = subprocess.run(
            ["git", *arguments],
            cwd=root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=5,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return git.stdout.strip()
