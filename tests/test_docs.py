"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from repositories import git as git

from pytest_raceprobe.config.options import PER_RUN, PER_TEST

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("benchmarks/**/*.md")]
EXAMPLES = {
    name: source
    for page in PAGES
    for source, name in re.findall(r"```python\n(# (test_\w+\.py)\n.*?)```", page.read_text(), re.S)
}
TUTORIAL = (ROOT / "docs" / "start" / "tutorial.md").read_text()
CHECKPOINT = "test_checkpoint.py"


@pytest.mark.slow
def test_the_examples_pass(project):
    for name, source in EXAMPLES.items():
        project.write(source, name)
    probed = project.run(None, f"--ignore={CHECKPOINT}")
    assert probed.result.ret == 0, probed.out
    assert probed.result.parseoutcomes()["passed"] >= 6


def gist(text):
    """Leave out what differs from run to run: numbers, commits and widths."""
    return re.sub(r" +", " ", re.sub(r"\b[0-9a-f]{40}\b|\d+", "N", text)).strip()


@pytest.mark.slow
def test_the_tutorial_runs_as_written(project, git, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    runs, shown = [], []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL, re.S):
        if kind == "python":
            project.write(block, re.match(r"# (\w+\.py)", block)[1])
        elif kind == "sh":
            runs.append(subprocess.run(["bash", "-ec", block], capture_output=True, text=True))
        else:
            shown.append(block)
    first, found, *others = runs
    assert git("log", "--format=%s").count("\n") == 2, first.stderr  # its test is a flaky one
    assert [run.returncode for run in (found, *others)] == [1, 0, 0, 0], runs

    # The counts of a search vary, and so may the lines that it blames.
    for line in ("FileNotFoundError in main at store.py:21", "from pytest_raceprobe import Pause"):
        assert line in shown[0]
        assert line in found.stdout
    for block, run in zip(shown[1:], others, strict=True):
        printed = list(map(gist, run.stdout.splitlines()))
        missing = [line for line in block.splitlines() if gist(line) not in printed]
        assert [line for line in missing if "cause's" not in line] == [], run.stdout
    assert "**with uncommitted edits**" in (project.path / "proof.md").read_text()

    git("checkout", "store.py")
    broken_again = project.run(None, "-x")
    assert broken_again.finding["summary"] == "FileNotFoundError in main at store.py:21"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_option():
    reference = (ROOT / "docs" / "reference" / "options.md").read_text()
    assert [one.flag for one in (*PER_TEST, *PER_RUN) if one.flag not in reference] == []
