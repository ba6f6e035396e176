"""The report as one self-contained HTML page."""

import base64
import hashlib
import re
from collections.abc import Sequence
from importlib import resources
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from pytest_raceprobe.report import charts, stats, verdict, words
from pytest_raceprobe.report.model import Entry, Finding, Report, Stack
from pytest_raceprobe.report.runs.compare import compare, headline
from pytest_raceprobe.report.runs.trend import histories, latest_run, run_name
from pytest_raceprobe.report.text import remarks, terminal
from pytest_raceprobe.report.text.collectives import side_by_side

_QUOTED = re.compile(r"""(?<!\w)b?(['"])(?:(?!\1)[^\\\n]|\\.)*+\1""")
_ESCAPE = re.compile(r"\\.")


def render(reports: Sequence[Report], baseline: Report | None = None) -> str:
    latest = latest_run(reports)
    comparisons = compare(baseline, latest) if baseline else []
    script = _asset("page.js")
    page = _templates().get_template("page.html")
    return page.render(
        runs=reports,
        latest=latest,
        tests=histories(reports),
        baseline=baseline,
        comparisons={comparison.nodeid: comparison for comparison in comparisons},
        against_baseline=headline(comparisons),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        # The page's policy lets only this script run, and lets nothing be fetched.
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _asset(name: str) -> str:
    return resources.files("pytest_raceprobe.report").joinpath("templates", name).read_text("utf-8")


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        charts=charts,
        remarks=remarks,
        verdict=verdict,
        words=words,
        link=_link,
        run_name=run_name,
        side_by_side=side_by_side,
        stack_lines=terminal.stack_lines,
    )
    templates.filters.update(
        plain=_plain,
        rate=stats.rate,
        standing=verdict.standing,
        unfolded=_unfolded,
        stuck_first=_stuck_first,
    )
    return templates


def _link(entry: Entry, finding: Finding | None = None) -> str:
    """By name and not by place, so that it leads to the same finding in tomorrow's page."""
    names = {"test": entry.nodeid} | ({"finding": finding.id} if finding else {})
    return "#" + urlencode({key: words.one_line(name) for key, name in names.items()}, safe=":/")


def _unfolded(message: str) -> str:
    """Breaks the lines of a quoted string, such as a child's output in a failed assert."""

    def unfold(quoted: re.Match[str]) -> str:
        return _ESCAPE.sub(lambda escape: "↵\n" if escape[0] == r"\n" else escape[0], quoted[0])

    return _QUOTED.sub(unfold, message)


def _stuck_first(finding: Finding) -> list[Stack]:
    """The title names who is stuck. The other stacks may be those of idle threads."""
    named = set(re.split(r"[\s,;]+", finding.summary))
    return sorted(finding.stacks, key=lambda stack: named.isdisjoint(stack.actors))


def _printable(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return words.printable(str(value)) if is_text else value


def _plain(value: object) -> str:
    """A setting or a fact about the environment, without Python's brackets and quotes."""
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_plain(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_plain, value)) or "none"
    return "none" if value is None else str(value)
