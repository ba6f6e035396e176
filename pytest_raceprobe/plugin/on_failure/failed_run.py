"""What the run that failed tells the process that probes, and what it gets back."""

import contextlib
import pickle
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from pytest_raceprobe.model.target import AsSeen
from pytest_raceprobe.plugin.select.junit import Case, Ran
from pytest_raceprobe.plugin.worker import mailbox
from pytest_raceprobe.report.model import Entry


@dataclass(frozen=True)
class FailedTest:
    """A test that failed at least once."""

    nodeid: str
    case: Case
    message: str
    target: AsSeen | None
    passed_on_rerun: bool

    @property
    def group(self) -> Hashable:
        """Equal for tests that failed in the same way: by one exception at one line."""
        target = self.target
        if target is None or target.kind != "error":
            return self.nodeid.partition("[")[0]
        return target.name, target.place or re.sub(r"\d+", "", target.text)


def in_turn(tests: Sequence[FailedTest]) -> tuple[list[FailedTest], list[FailedTest]]:
    """Return one test of each group, and the others. In both, those that a rerun passed lead."""
    sizes = Counter(test.group for test in tests)
    ordered = sorted(tests, key=lambda test: (not test.passed_on_rerun, sizes[test.group]))
    firsts = {test.group: test for test in reversed(ordered)}
    return (
        [test for test in ordered if firsts[test.group] is test],
        [test for test in ordered if firsts[test.group] is not test],
    )


@dataclass(frozen=True)
class FailedRun:
    """It passes between the two processes through a folder."""

    tests: Sequence[FailedTest]
    orders: Sequence[Sequence[Ran]]  # the tests of each worker, as they ran
    deadline: float  # by `now`, which all of a host's processes share

    def give(self, folder: str) -> None:
        mailbox.post(f"{folder}/run", pickle.dumps(self))

    @staticmethod
    def take(folder: str) -> "FailedRun":
        run: FailedRun = pickle.loads(mailbox.read(f"{folder}/run"))
        return run

    def answer(self, folder: str, test: FailedTest, entry: Entry) -> None:
        mailbox.post(f"{folder}/answer-{self.tests.index(test)}", pickle.dumps(entry))

    def answers(self, folder: str) -> Iterator[tuple[FailedTest, Entry]]:
        for number, test in enumerate(self.tests):
            with contextlib.suppress(FileNotFoundError):
                yield test, pickle.loads(mailbox.read(f"{folder}/answer-{number}"))
