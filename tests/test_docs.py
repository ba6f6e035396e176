"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from pytest_raceprobe.config.options import PER_RUN, PER_TEST

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("benchmarks/**/*.md")]
EXAMPLES = {
    name: source
    for page in PAGES
    for source, name in re.findall(r"```python\n(# (test_\w+\.py)\n.*?)```", page.read_text(), re.S)
}
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
RACY, FIXED, PIN = re.findall(r"```python\n(.*?)```", TUTORIAL, re.S)
CHECKPOINT = "test_checkpoint.py"


@pytest.mark.slow
def test_the_examples_pass(project):
    for name, source in EXAMPLES.items():
        project.write(source, name)
    probed = project.run(None, f"--ignore={CHECKPOINT}")
    assert probed.result.ret == 0, probed.out
    assert probed.result.parseoutcomes()["passed"] >= 6


def pinned(source, pin):
    return source.replace("@pytest.mark.ranks", pin + "@pytest.mark.ranks")


def test_the_tutorials_bug_fails_under_its_pin(project):
    project.write(pinned(RACY, PIN), CHECKPOINT)
    probed = project.run(None, "--race-trials=2")
    assert probed.finding["summary"].startswith("FileNotFoundError in rank1")
    assert probed.entry["failures"] == 2


@pytest.mark.parametrize("way", ["pin", "token"])
def test_the_tutorials_fix_passes_under_the_pause_that_broke_it(project, way):
    project.write(pinned(FIXED, PIN) if way == "pin" else FIXED, CHECKPOINT)
    replay = re.findall(r"--race-replay=\S+", TUTORIAL) if way == "token" else []
    entry = project.run(None, "--race-trials=2", *replay).entry
    assert (entry["outcome"], entry["provoked"]) == ("passed", {"trials": 2, "failures": 0})
    assert len(entry["ruled_out"]) == 1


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
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [one.flag for one in (*PER_TEST, *PER_RUN) if one.flag not in reference] == []
