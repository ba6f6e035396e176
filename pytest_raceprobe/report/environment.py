"""What a run ran on. Reports get shared, so this holds no variable, host name or path."""

import os
import platform
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any


def describe_environment(root: Path, gpus: Sequence[str]) -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "pytest": _installed_version("pytest"),
        "raceprobe": _installed_version("pytest-raceprobe"),
        "torch": _installed_version("torch"),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "commit": _commit(root),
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


def _commit(root: Path) -> str | None:
    try:
        git = subprocess.run(
            ["git", "rev-parse", "--verify", "--quiet", "HEAD"],
            cwd=root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=5,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return git.stdout.strip()
