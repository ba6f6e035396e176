"""--race-from: the tests that failed in some JUnit XML files, and which items those are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from pytest_raceprobe.errors import UsageError

# torch's runner writes <rerun>. The last four are from Surefire's schema, which others borrow.
_TROUBLE = {"failure", "error", "rerun", "rerunFailure", "rerunError", "flakyFailure", "flakyError"}
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# What runners add to a name: xdist its group, and xmlrunner a subtest's description.
_NAME = re.compile(r"[^\[@ ]+(\[.*\])?", re.DOTALL)
_SECONDS = re.compile(r"\d{1,9}(\.\d*)?")
_PART = re.compile(r"[^./\\]+")

_Address = tuple[str, ...]


class Case(NamedTuple):
    """A test as a <testcase> names it."""

    classname: str
    name: str
    file: str

    def __str__(self) -> str:
        file = "" if "." in self.classname else self.file
        return "::".join(filter(None, (file, self.classname, self.name)))


class Trouble(NamedTuple):
    """A <failure>, an <error> or a rerun."""

    message: str = ""
    text: str = ""
    type: str = ""


class Ran(NamedTuple):
    """A test that wasn't skipped."""

    case: Case
    seconds: float
    troubles: list[Trouble]


def red_suites(suites: Sequence[ElementTree.Element]) -> list[list[Ran]]:
    """List the tests of each suite in which any failed, in the file's order."""
    red = []
    for suite in suites:
        if failed := set(_failures_in(suite)):
            cases = list(filter(_has_run, suite.findall("{*}testcase")))
            red.append([_ran(one, has_failed=case_of(one) in failed) for one in cases])
    return red


def _has_run(element: ElementTree.Element) -> bool:
    """One subtest may be skipped, and another fail."""
    tags = set(map(_tag, element))
    return "skipped" not in tags or not tags.isdisjoint(_TROUBLE)


def _ran(element: ElementTree.Element, *, has_failed: bool) -> Ran:
    troubles = [
        Trouble(one.get("message", ""), "".join(one.itertext()), one.get("type", ""))
        for one in element
        if _tag(one) in _TROUBLE
    ]
    seconds = float(time) if _SECONDS.fullmatch(time := element.get("time", "")) else 0.0
    return Ran(case_of(element), seconds, troubles or [Trouble()] * has_failed)


def failures(suites: Sequence[ElementTree.Element]) -> list[Case]:
    """The tests that failed, erred or were rerun."""
    return list(dict.fromkeys(case for suite in suites for case in _failures_in(suite)))


def read(paths: Sequence[Path]) -> tuple[list[ElementTree.Element], list[str]]:
    """Return each element that may hold <testcase>s, and what is wrong with each file left out.

    Each path is a file, or a folder to search. A job that was killed leaves its file cut off, which
    mustn't cost the others.
    """
    suites: list[ElementTree.Element] = []
    damaged: list[str] = []
    for path in paths:
        found = sorted(path.rglob("*.[xX][mM][lL]")) if path.is_dir() else [path]
        roots, damaged_before = [], len(damaged)
        for file in (file for file in found if not file.is_dir()):
            try:
                roots.append(ElementTree.parse(file).getroot())
            except OSError as error:
                raise UsageError(f"--race-from: can't read {file}: {error.strerror}") from None
            except (ElementTree.ParseError, ValueError, LookupError) as error:
                damaged.append(f"{file} isn't well-formed XML: {error}")
        # A folder of CI artifacts may hold other XML, such as coverage.xml.
        roots = [root for root in roots if _tag(root) in ("testsuites", "testsuite")]
        if not roots and len(damaged) == damaged_before:
            problem = "holds no JUnit XML file" if path.is_dir() else "isn't JUnit XML"
            raise UsageError(f"--race-from: {path} {problem}. Write one with --junitxml=PATH")
        suites += [one for root in roots for one in (root, *root.iterfind(".//{*}testsuite"))]
    if damaged and not suites:
        raise UsageError(f"--race-from: {damaged[0]}")
    return suites, damaged


def case_of(element: ElementTree.Element) -> Case:
    return Case(element.get("classname", ""), element.get("name", ""), element.get("file", ""))


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _failures_in(suite: ElementTree.Element) -> Iterator[Case]:
    """pytest-rerunfailures leaves no mark but a further, empty <testcase> for each rerun."""
    elements = suite.findall("{*}testcase")
    runs: Counter[Case] = Counter()
    for element in elements:
        case = case_of(element)
        tags = set(map(_tag, element))
        runs[case] += "skipped" not in tags
        if tags & _TROUBLE:
            yield case
    # --dist=each repeats every test too, but counts them all, where a rerun isn't counted.
    # Subtests only add to that count.
    fewest, counted = min(filter(None, runs.values()), default=1), suite.get("tests", "")
    is_counted = len(runs) > 1 and counted.isdecimal() and int(counted) >= fewest * len(runs)
    usual = fewest if is_counted else 1
    yield from (case for case, count in runs.items() if count > usual)


def match(
    cases: Sequence[Case], items: Sequence[pytest.Item], root: Path
) -> tuple[set[pytest.Item], list[Case]]:
    """The items that the cases name, and the cases that name none."""
    index = Index(items, root)
    chosen: set[pytest.Item] = set()
    unmatched = []
    for case in cases:
        if found := index.named(case):
            chosen.update(found)
        else:
            unmatched.append(case)
    return chosen, unmatched


class _Candidate(NamedTuple):
    """An item as JUnit would name it."""

    item: pytest.Item
    name: str
    address: _Address  # the folders from the top of the disk, the module, and the classes
    from_root: int  # how many of those are in its node id
    from_module: int


class Index:
    """The items by name, module and classes. The folders above may differ between checkouts."""

    def __init__(self, items: Sequence[pytest.Item], root: Path) -> None:
        self._by_module: dict[tuple[str, _Address], list[_Candidate]] = defaultdict(list)
        self._by_class: dict[tuple[str, str], list[pytest.Item]] = defaultdict(list)
        for one in map(_candidate, items):
            self._by_module[one.name, one.address[-one.from_module :]].append(one)
            self._by_class[one.name, one.address[-1]].append(one.item)
        self._lengths = {len(address) for _, address in self._by_module}
        self._folders = {path.name for path in root.iterdir() if path.is_dir()}

    def named(self, case: Case) -> list[pytest.Item]:
        return self.find(case, case.name) or self.find(case, _plain(case.name))

    def find(self, case: Case, name: str) -> list[pytest.Item]:
        """Those that fit best. If several do, probing them all is the safe choice."""
        addresses = _addresses(case)
        fits = [
            (fit, candidate.item)
            for address in addresses
            for length in self._lengths
            for candidate in self._by_module.get((name, address[-length:]), ())
            if (fit := self._fit(candidate, address))
        ]
        if fits:
            best = max(fit for fit, _ in fits)
            return [item for fit, item in fits if fit == best]
        # A script that runs its own tests gives only the class.
        is_bare = not case.file and addresses and len(addresses[0]) == 1
        return self._by_class.get((name, addresses[0][0]), []) if is_bare else []

    def _fit(self, candidate: _Candidate, address: _Address) -> tuple[bool, int] | None:
        most = min(len(address), len(candidate.address))
        shared = next((n for n in range(most) if address[~n] != candidate.address[~n]), most)
        # If it starts in our root folder and then goes another way, it's another file.
        if shared < min(len(address), candidate.from_root) and address[0] in self._folders:
            return None
        return shared == len(address) == candidate.from_root, shared


def _candidate(item: pytest.Item) -> _Candidate:
    head, bracket, parameters = item.nodeid.partition("[")
    path, *names = head.split("::")
    # A plugin's item may be a whole file, and then JUnit has its path for a name.
    name = names.pop() + bracket + parameters if names else item.name
    if ungrouped := re.fullmatch(rf"({re.escape(item.name)})@.*", name, re.DOTALL):
        name = ungrouped[1]
    name = _NOT_IN_XML.sub(lambda character: f"#x{ord(character[0]):02X}", name)
    classes = _parts(".".join(names))
    address = _module_parts(str(item.path)) + classes
    from_root = len(_module_parts(path)) + len(classes)
    return _Candidate(item, name, address, from_root, len(classes) + 1)


def _addresses(case: Case) -> list[_Address]:
    """torch's runner leaves only the class in `classname`, and moves the rest to `file`."""
    dotted = _parts(case.classname.removeprefix("__main__."))
    with_file = _module_parts(case.file) + dotted if case.file and len(dotted) < 2 else ()
    return [address for address in (dotted, with_file) if address]


def _plain(name: str) -> str:
    found = _NAME.match(name)
    return found[0] if found else name


def _module_parts(path: str) -> _Address:
    return _parts(path.removesuffix(".py"))


def _parts(text: str) -> _Address:
    return tuple(_PART.findall(text))
