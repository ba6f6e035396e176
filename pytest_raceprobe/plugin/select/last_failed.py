"""--lf: keeps each failed test's findings in pytest's cache, and replays them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pytest

from pytest_raceprobe.config.options import FINDINGS_CACHE_KEY
from pytest_raceprobe.config.settings import RunSettings
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plugin.select.selection import Probed, find_probed, is_turned_off
from pytest_raceprobe.report import codec, verdict
from pytest_raceprobe.report.model import Entry, Finding


def remember(config: pytest.Config, entries: Iterable[Entry], replayed: Iterable[str]) -> None:
    """A test that fails its replay keeps the findings that it had, which were explained."""
    if not hasattr(config, "cache"):
        return
    before = _cached(config)
    after, replayed = dict(before), set(replayed)
    for entry in entries:
        findings = tuple(one for one in entry.findings if not verdict.only_warns(entry, one))
        is_replay = entry.nodeid in replayed or entry.settings.get("jitter") == "pinned"
        if entry.outcome == "failed" and findings and not (is_replay and entry.nodeid in before):
            after[entry.nodeid] = codec.entry_to_json(Entry(entry.nodeid, findings=findings))
        elif entry.outcome == "passed":
            after.pop(entry.nodeid, None)
    if after != before:
        config.cache.set(FINDINGS_CACHE_KEY, after)


def recall(config: pytest.Config) -> dict[str, list[Finding]]:
    """Under --lf, the findings of the tests that last failed by one."""
    if not config.getoption("lf", False):
        return {}
    try:
        entries = [codec.entry_from_json(one) for one in _cached(config).values()]
    except ValueError:
        return {}  # damaged, which pytest too takes for empty
    return {entry.nodeid: list(entry.findings) for entry in entries if entry.findings}


def _cached(config: pytest.Config) -> dict[str, object]:
    cached = config.cache.get(FINDINGS_CACHE_KEY, {})
    return cached if isinstance(cached, dict) else {}


def replaying(
    session: pytest.Session, run: RunSettings, findings: Mapping[str, Sequence[Finding]]
) -> list[Probed]:
    """Probe each of these tests until it fails: under its surest replay, or else by a search."""
    run = replace(run, options={"stop_after": 1, **run.options})
    found = []
    for nodeid in findings.keys() & {one.nodeid for one in session.items if not is_turned_off(one)}:
        token = _surest_token(findings[nodeid])
        settings = replace(run, replay=token, probes_everything=token is None)
        probed = find_probed(session, settings, has_repeat_alias=False)
        found += [one for one in probed if one.item.nodeid == nodeid]
    return found


def _surest_token(findings: Sequence[Finding]) -> Token | None:
    tokens = [one.confirmed.token for one in findings if one.confirmed]
    tokens += [one.schedule for one in findings if one.schedule]
    try:
        return Token.decode(tokens[0]) if tokens else None
    except UsageError:
        return None  # another release wrote it


def concluded(entry: Entry) -> Entry:
    """Say what --lf did. A fix may remove a pause's line, which mustn't keep the test red."""
    if entry.unreached:
        note = "--lf: its replay no longer applies, so search again with --race-trials=300"
    elif entry.failures or entry.settings.get("jitter") != "pinned":
        note = "--lf went after the failure that an earlier run found"
    else:
        note = "--lf: its replay passes, which alone proves no fix. --race-baseline searches afresh"
    return replace(entry, unreached=(), notes=(*entry.notes, note))
