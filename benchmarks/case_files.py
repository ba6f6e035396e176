"""Read a case: its tests, the labels in its docstring, and the packages that it pins."""

import ast
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePath

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raceprobe-benchmarks"
PROCESS_IMPORTS = {"multiprocessing", "subprocess", "torch", "ProcessPool", "ProcessPoolExecutor"}


@dataclass(frozen=True)
class Case:
    """One file in the form that races/README.md describes."""

    path: Path
    docstring: str
    tests: dict[str, str]  # "racy" and "fixed", where the file has them, to pytest's ids
    imports: set[str]

    @property
    def name(self):
        return self.path.stem.removeprefix("test_")

    @property
    def kind(self):
        starts = self.labels("Start method") or self.imports & PROCESS_IMPORTS
        return "process" if starts else "thread"

    def labels(self, key):
        parts = (line.partition(": ") for line in self.docstring.splitlines())
        return [value.strip() for found, _, value in parts if found == key]

    def pins(self, key):
        return [pin for line in self.labels(key) for pin in line.split() if pin != "none"]

    def import_path(self, test, *, in_site_packages=False):
        """The folders with the packages for the "racy" or the "fixed" test."""
        wanted = [(self.pins(test.title()), ()), (self.pins("Needs"), ("--no-deps",))]
        folders = [install(pins, *options) for pins, options in wanted if pins]
        return [as_site_packages(folder) for folder in folders] if in_site_packages else folders

    def is_window(self, place):
        """Whether a step, a `via` or a pause of the JSON report is on a `Window:` line."""
        file = PurePath(place["file"].replace("python -c", "<string>")).name
        spelled = f"{file}: {place['text'].strip()}"
        return spelled.startswith(tuple(self.labels("Window")))

    def is_right(self, finding):
        steps = finding["order"]
        places = [*steps, *(step["via"] for step in steps if step.get("via")), *finding["pauses"]]
        kinds = {condition["kind"] for condition in finding["conditions"]}
        for pattern in self.labels("Must"):
            told = [finding["cause"], *(f"{step['actor']} {step['text']}" for step in steps)]
            if not re.search(pattern, "\n".join(told)):
                return False
        return any(map(self.is_window, places)) or not kinds.isdisjoint(self.labels("Cause"))


def read_case(path):
    path = path.resolve()
    module = ast.parse(path.read_bytes())
    scopes = {str(path): module}
    scopes |= {f"{path}::{one.name}": one for one in module.body if isinstance(one, ast.ClassDef)}
    tests = {
        node.name.removeprefix("test_"): f"{prefix}::{node.name}"
        for prefix, scope in scopes.items()
        for node in scope.body
        if getattr(node, "name", None) in ("test_racy", "test_fixed")
    }
    names = [node.name for node in ast.walk(module) if isinstance(node, ast.alias)]
    names += [node.module or "" for node in ast.walk(module) if isinstance(node, ast.ImportFrom)]
    imports = {name.partition(".")[0] for name in names}
    return Case(path, ast.get_docstring(module) or "", tests, imports)


def as_site_packages(folder):
    link = folder.with_name(f"{folder.name}.link") / "site-packages"
    if not link.exists():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(folder)
    return link


def install(pins, *options):
    """Install these packages once into a folder of their own, and return it."""
    folder = CACHE / sys.implementation.cache_tag / "_".join([*pins, *options])
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Renamed only when whole, so that an interrupted install isn't taken for a finished one.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch) / "packages"
            command = [sys.executable, "-m", "pip", "install", f"--target={target}", *options]
            pip = subprocess.run([*command, *pins], capture_output=True, text=True)
            if pip.returncode:
                sys.exit(f"{pip.stderr}\nCouldn't install {' '.join(pins)}")
            target.rename(folder)
    return folder
