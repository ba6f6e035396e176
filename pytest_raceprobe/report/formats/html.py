"""The report as one self-contained HTML page."""

import base64
import functools
import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from pytest_raceprobe.report import badges, charts, stats, verdict, words
from pytest_raceprobe.report.model import Entry, Finding, Recheck, Report, Stack, Symptom
from pytest_raceprobe.report.runs.compare import compare, headline
from pytest_raceprobe.report.runs.trend import Trend, histories, latest_run
from pytest_raceprobe.report.text import remarks, terminal
from pytest_raceprobe.report.text.collectives import side_by_side

_QUOTED = re.compile(r"""(?<!\w)b?(['"])(?:(?!\1)[^\\\n]|\\.)*+\1""")
_ESCAPE = re.compile(r"\\.")
_ACTORS_IN_TITLE = 8


def render(reports: Sequence[Report], baseline: Report | None = None) -> str:
    latest = latest_run(reports)
    tests = [_against(baseline, test) for test in histories(reports)]
    # Of the baseline's tests, the page has only those that ran again.
    comparisons = {one.nodeid: one for one in compare(baseline, latest)} if baseline else {}
    compared = []
    for test in tests:
        if test.current and (comparison := comparisons.get(test.entry.nodeid)):
            test.lineage.add_baseline(test.last_run, test.entry, comparison.fates)
            warnings = [one.recheck for one in test.lineage.findings if badges.still_warns(one)]
            fates = tuple(fate for fate in comparison.fates if fate.recheck not in warnings)
            compared.append(replace(comparison, fates=fates))
    scripts = {name: _asset(f"{name}.js") for name in ("theme", "page")}
    page = _templates().get_template("page.html")
    return page.render(
        runs=reports,
        latest=latest,
        tests=tests,
        marks=[badges.badges(test, comparisons.get(test.entry.nodeid)) for test in tests],
        baseline=baseline,
        comparisons=comparisons,
        verdicts=badges.verdict_counts(tests),
        against_baseline=headline(compared),
        not_run_again=len(comparisons) - len(compared),
        style=Markup(_asset("page.css")),
        scripts={name: Markup(script) for name, script in scripts.items()},
        # The page's policy lets only these scripts run, and lets nothing be fetched.
        script_hashes=Markup(" ".join(map(_policy_hash, scripts.values()))),
    )


def _against(baseline: Report | None, test: Trend) -> Trend:
    """Mark a test as a new flake if it fails now, and was clean in the baseline."""
    then = (one for one in baseline.tests if one.nodeid == test.entry.nodeid) if baseline else ()
    was_clean = any(one.trials and not one.failures and one.outcome == "passed" for one in then)
    is_new = was_clean and test.current and test.entry.failures > 0
    return replace(test, new_flake=True) if is_new else test


def _policy_hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _asset(name: str) -> str:
    return resources.files("pytest_raceprobe.report").joinpath("templates", name).read_text("utf-8")


@functools.cache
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
        badges=badges,
        charts=charts,
        remarks=remarks,
        verdict=verdict,
        words=words,
        link=_link,
        replay_command=_replay_command,
        side_by_side=side_by_side,
        stack_lines=terminal.stack_lines,
    )
    templates.filters.update(
        likeness=_likeness,
        plain=_plain,
        rate=stats.rate,
        standing=verdict.standing,
        unfolded=_unfolded,
        stacks=_stacks,
    )
    return templates


def _link(entry: Entry, finding: Finding | None = None) -> str:
    """By name and not by place, so that it leads to the same finding in tomorrow's page."""
    names = {"test": entry.nodeid}
    if finding:
        names |= {"finding": finding.id, "like": _likeness(finding.summary, finding.symptom)}
    return "#" + urlencode({key: words.one_line(name) for key, name in names.items()}, safe=":/")


def _likeness(summary: str, symptom: Symptom | None) -> str:
    """Name a finding without its line numbers, for a page that has no run with its old id.

    The symptom's part comes last, so that it still matches a finding known by its summary alone.
    """
    parts = [re.sub(r"\d+", "", summary), *([symptom.statement] if symptom else [])]
    return "".join(hashlib.sha256(ascii(part).encode()).hexdigest()[:5] for part in parts)


def _replay_command(entry: Entry, recheck: Recheck) -> str:
    return shlex.join(["pytest", entry.nodeid, f"--race-replay={recheck.found or recheck.token}"])


def _unfolded(message: str) -> str:
    """Breaks the lines of a quoted string, such as a child's output in a failed assert."""

    def unfold(quoted: re.Match[str]) -> str:
        return _ESCAPE.sub(lambda escape: "↵\n" if escape[0] == r"\n" else escape[0], quoted[0])

    return _QUOTED.sub(unfold, message)


def _stacks(finding: Finding) -> list[tuple[str, Stack, bool]]:
    """List the stacks with their titles, and whether to open them. Those who are stuck come first.

    The finding's title names them. Other stacks may be those of idle or leftover threads.
    """
    named = set(re.split(r"[\s,;]+", finding.summary))
    in_trial = {span.actor for span in finding.timeline}
    is_evidence = finding.kind != "error" or bool(finding.collectives) or badges.is_hang(finding)
    listed = []
    for stack in sorted(finding.stacks, key=lambda stack: named.isdisjoint(stack.actors)):
        own = [one for one in stack.actors if one in named or one in in_trial or not in_trial]
        shown = own[:_ACTORS_IN_TITLE] or list(stack.actors[:1])
        more = f" and {rest} more" if (rest := len(stack.actors) - len(shown)) else ""
        listed.append((f"Stack of {', '.join(shown)}{more}", stack, is_evidence and bool(own)))
    return listed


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
