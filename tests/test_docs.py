"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from pytest_raceprobe.options import PER_RUN, PER_TEST

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("benchmarks/**/*.md")]
EXAMPLES = {
    name: source
    for page in PAGES
    for source, name in re.findall(r"```python\n(# (test_\w+\.py)\n.*?)```", page.read_text(), re.S)
}
RACY = "test_checkpoint.py"


def test_the_examples_pass(project):
    for name, source in EXAMPLES.items():
        project.write(source, name)
    probed = project.run(None, f"--ignore={RACY}")
    assert probed.result.ret == 0, probed.out
    assert probed.result.parseoutcomes()["passed"] >= 6


def test_the_tutorials_bug_fails_under_the_pause_that_fixes_are_pinned_with(project):
    """Held until the reader has failed, so that no load can change the order."""
    [pause] = re.findall(r"at='(.*?)'", EXAMPLES["test_checkpoint_fixed.py"])
    at = pause.replace("test_checkpoint_fixed", "test_checkpoint")
    marker = f"@pytest.mark.raceprobe(2, pauses=[Pause(actor='rank0', at={at!r}, ms=60_000)])\n"
    source = EXAMPLES[RACY].replace("@pytest.mark.ranks", marker + "@pytest.mark.ranks")
    project.write("from pytest_raceprobe import Pause\n" + source, RACY)
    probed = project.run()
    assert probed.finding["summary"].startswith("FileNotFoundError in rank1")
    assert probed.entry["failures"] == 2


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
