"""Tell the cause of each recorded failure again, and score it against its case's labels.

No test is run, so a change to explain/contested.py or story.py is scored in seconds. The traces
hold other projects' source lines, so each developer records their own, with these benchmarks:

    STORIES=/tmp/stories python benchmarks/wild.py -- -pstory_recorder
    STORIES=/tmp/stories python benchmarks/find_races.py --seeds 1 --no-fixed -- -pstory_recorder

The files are pickles, so give it only a folder that you have recorded.
"""

import argparse
import pickle
from collections import Counter
from pathlib import Path, PurePath

import msgspec
from case_files import read_case
from harness import BENCHMARKS, print_header, print_row
from manifests import read_manifest

from pytest_raceprobe.engine import findings
from pytest_raceprobe.explain import lateness


def case_of(test, finding):
    """Return the labelled case that a failure belongs to, or None."""
    file = PurePath(test.partition("::")[0]).name
    for manifest in map(read_manifest, sorted((BENCHMARKS / "wild").rglob("*.toml"))):
        if manifest.test.endswith(test) and manifest.has_symptom(finding):
            return manifest
    paths = BENCHMARKS.glob(f"*/{file}") if test.endswith("test_racy") else ()
    return next(map(read_case, paths), None)


def told(arguments):
    """Return the types of its causes, and the finding as the JSON report has it."""
    explained = findings.of_replay(*arguments)
    kinds = [type(cause).__name__ for cause in explained.causes]
    attempt, locator = arguments[2], arguments[4]
    if (late := lateness.estimate(attempt)) is not None:
        explained = findings.with_timer(explained, late, locator, is_timing=False)
    return kinds, msgspec.json.decode(msgspec.json.encode(explained.in_words()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    print_header("case", "right", "cause")
    right, kinds = [], Counter()
    for path in sorted(parser.parse_args().folder.glob("*.pickle")):
        test, arguments = pickle.loads(path.read_bytes())
        types, finding = told(arguments)
        if (case := case_of(test, finding)) is not None:
            right.append(case.is_right(finding))
            kinds[types[-1] if types else "no story"] += 1
            print_row(case.name, "yes" if right[-1] else "**no**", finding["cause"])
    print(f"\n{sum(right)} of {len(right)} blame a right line")
    print(", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))


if __name__ == "__main__":
    main()
