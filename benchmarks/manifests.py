"""Read a manifest of another project's test, set the test up, and judge a finding by its labels.

wild/README.md describes the keys.
"""

import ast
import hashlib
import importlib.metadata
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import venv
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

CACHE = Path(tempfile.gettempdir()) / "raceprobe-wild"
DRIVERS = Path(__file__).resolve().parent / "wild" / "drivers"
NO_BYTECODE = shutil.ignore_patterns("__pycache__")
# Kinds of flake whose cause is a condition of the report, and no line.
CONDITIONS = {
    "random-draw": "random_seed",
    "hash-order": "hash_seed",
    "clock": "wall_clock",
    "resource": "port_taken",
    "second-run": "earlier_trial",
}


@dataclass(frozen=True)
class Manifest:
    """One test of a release, and the truth about its flake."""

    name: str
    source: str
    story: str
    kind: str
    real: str
    test: str
    symptom: str
    blame: list[str]
    sdist: str = ""
    wheel: str = ""
    copied: str = ""
    needs: list[str] = field(default_factory=list)
    needs_alone: list[str] = field(default_factory=list)
    path: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    in_site_packages: bool = False
    env: dict[str, str] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)
    faults: str = ""
    torchrun: bool = False
    delete: str = ""
    edits: list[list[str]] = field(default_factory=list)
    fixed: str = ""
    fixes: dict = field(default_factory=dict)  # the fixed_… keys, without that prefix

    def corrected(self):
        """The same test without the flake, or None if no release has that."""
        if self.delete or self.edits:
            return replace(self, delete="", edits=[])
        if not self.fixed:
            return None
        upgraded = {
            key: [self.fixed if pin == self.sdist else pin for pin in getattr(self, key)]
            for key in ("needs", "needs_alone")
        }
        return replace(self, sdist=self.fixed, **upgraded | self.fixes)

    def has_symptom(self, finding):
        # Not the whole traceback, whose source lines hold the messages of asserts that passed.
        exception = finding["summary"].partition(" ")[0]
        raised = re.findall(r"^E +(.*)", finding["traceback"], re.MULTILINE)
        texts = [f"{exception}: {finding['message']}", finding["summary"], *raised]
        return any(re.search(self.symptom, text) for text in texts)

    def is_blamed(self, place):
        for label in self.blame:
            file, _, lines = label.partition(":")
            first, _, last = lines.partition("-")
            is_within = int(first) <= place["line"] <= int(last or first)
            if is_within and PurePath(place["file"]).match(file):
                return True
        return False

    def is_right(self, finding):
        if self.kind in CONDITIONS:
            return any(one["kind"] == CONDITIONS[self.kind] for one in finding["conditions"])
        if self.before:
            earlier = [one for one in finding["conditions"] if one["kind"] == "earlier_test"]
            return any(one["value"] == self.before for one in earlier)
        if any(PurePath(step["file"]).name == "mock.py" for step in finding["order"]):
            return False
        places = [*finding["order"], *filter(None, [finding["timer"]])]
        places += [place["via"] for place in places if place["via"]]
        return any(map(self.is_blamed, places))

    def prepare(self):
        """Download and install what the test needs. Returns its folder and its import path."""
        for file in self.stale:
            Path(file).unlink(missing_ok=True)
        packages = installed(self.needs, self.needs_alone)
        root = unpacked(self.sdist) if self.sdist else self.beside_driver(packages)
        if self.delete:
            root = mutated(root, self.delete)
        if self.edits:
            root = edited(root, self.edits)
        return root, [*(root / folder for folder in self.path), packages]

    def beside_driver(self, packages):
        """A folder with the test's file from drivers/, and the copied part of the wheel."""
        name, _, version = self.wheel.partition("==")
        driver = DRIVERS / self.test.partition("::")[0]

        def build(folder):
            found = importlib.metadata.distributions(name=name, path=[str(packages), *sys.path])
            release = next(found, None)
            if release is None or release.version.partition("+")[0] != version:
                sys.exit(f"{self.name} is labelled for {self.wheel}, which isn't installed")
            source = Path(release.locate_file(self.copied))
            shutil.copytree(source, folder / name / source.name, ignore=NO_BYTECODE)
            shutil.copy(driver, folder / name)

        return cached(f"{self.wheel}-{digest((self.copied, driver.read_bytes()))}", build) / name


def read_manifest(path):
    keys = tomllib.loads(path.read_text(encoding="utf-8"))
    fixes = {k.removeprefix("fixed_"): keys.pop(k) for k in list(keys) if k.startswith("fixed_")}
    return Manifest(path.stem, **keys, fixes=fixes)


def pip(*args):
    command = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check", *map(str, args)]
    subprocess.run(command, check=True)


def cached(name, build):
    """The folder of that name, which `build` fills once."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        # Renamed only when whole, so that an interrupted build isn't taken for a finished one.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            build(draft)
            draft.rename(folder)
    return folder


def digest(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()[:10]


def unpacked(release):
    def build(folder):
        pip("download", "--no-deps", "--no-binary", release.split("==")[0], "-d", folder, release)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")

    return next(path for path in cached(release, build).iterdir() if path.is_dir())


def installed(needs, needs_alone):
    def build(folder):
        if needs:
            pip("install", "--target", folder, *needs)
        if needs_alone:
            pip("install", "--target", folder, "--no-deps", *needs_alone)

    return cached(f"site-{digest((needs, needs_alone))}", build)


def python_that_imports(folders):
    """A Python that has this one's packages, and finds these folders without PYTHONPATH."""
    lines = [*map(str, folders)]
    lines += [f"import site; site.addsitedir({path!r})" for path in site.getsitepackages()]

    def build(folder):
        venv.create(folder, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "case.pth").write_text("\n".join(lines) + "\n")

    return cached(f"python-{digest(lines)}", build) / "bin" / "python"


def mutated(root, place):
    """A copy of the release without the statement at `place`: FILE:LINE, or FILE:LINE,LINE."""
    file, _, lines = place.partition(":")

    def build(folder):
        target = shutil.copytree(root, folder / root.name, ignore=NO_BYTECODE) / file
        source = target.read_text(encoding="utf-8")
        for line in lines.split(","):
            source = without_statement(source, int(line))
        target.write_text(source, encoding="utf-8")

    return cached(f"mutant-{digest((root.parent.name, place))}", build) / root.name


def edited(root, edits):
    """A copy of the release with each edit made in turn: FILE:LINE, old text and new text."""

    def build(folder):
        copy = shutil.copytree(root, folder / root.name, ignore=NO_BYTECODE)
        for place, old, new in edits:
            file, _, line = place.partition(":")
            lines = (copy / file).read_text(encoding="utf-8").split("\n")
            if lines[int(line) - 1].count(old) != 1:
                raise ValueError(f"{place} doesn't have {old!r} exactly once")
            lines[int(line) - 1] = lines[int(line) - 1].replace(old, new)
            (copy / file).write_text("\n".join(lines), encoding="utf-8")

    return cached(f"edited-{digest((root.parent.name, edits))}", build) / root.name


def without_statement(source, line):
    """Put `pass` in place of the call that starts on this line. Every line keeps its number."""
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Expr))
    call = next((node for node in calls if node.lineno == line), None)
    if call is None:
        raise ValueError(f"line {line} starts no statement that is only a call")
    lines = source.split("\n")
    indent = lines[line - 1][: call.col_offset]
    lines[line - 1 : call.end_lineno] = [f"{indent}pass"] + [""] * (call.end_lineno - line)
    return "\n".join(lines)
