"""The report as one self-contained HTML page."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from pytest_raceprobe.report import charts, remarks, stats, terminal, words
from pytest_raceprobe.report.collectives import side_by_side
from pytest_raceprobe.report.compare import compare, headline
from pytest_raceprobe.report.model import Report
from pytest_raceprobe.report.trend import histories, latest_run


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
        words=words,
        side_by_side=side_by_side,
        stack_lines=terminal.stack_lines,
    )
    templates.filters.update(plain=_plain, rate=stats.rate)
    return templates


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
