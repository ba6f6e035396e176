import dataclasses
import enum
import json
import re
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_samples import FROZEN, counts, entry, hostile_report, report, rich_report, seeded

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import codec, files, model
from pytest_raceprobe.report.formats.html import render as render_html
from pytest_raceprobe.report.formats.markdown import render as render_markdown
from pytest_raceprobe.report.runs.merge import merge_entries, merge_reports
from pytest_raceprobe.report.schema import schema_text
from pytest_raceprobe.report.text import terminal

SCHEMA = json.loads(resources.files("pytest_raceprobe.report").joinpath("schema.json").read_text())
MODELS = [value for value in vars(model).values() if dataclasses.is_dataclass(value)]


def paths(value, path=()):
    """The path to every value inside some JSON."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from paths(item, (*path, key))


def at(data, path):
    return at(data[path[0]], path[1:]) if path else data


def edited(path, value):
    data = codec.report_to_json(rich_report())
    at(data, path[:-1])[path[-1]] = value
    return data


entries = st.builds(
    model.Entry,
    nodeid=st.text(),
    requested=st.none() | st.integers(0, 10**6),
    seconds=st.floats(0, 1e9),
    natural=st.integers(0, 999).map(lambda n: model.Counts(n, n // 3)),
    skipped=st.none() | st.text(),
    xfail=st.none() | st.builds(model.Xfail, st.text(), st.booleans()),
    times=st.dictionaries(st.integers(-80, 80), st.integers(0, 99)),
    settings=st.dictionaries(st.text(), st.none() | st.floats(0, 1)),
    findings=st.lists(
        st.builds(model.Finding, count=st.integers(0, 99), notes=st.tuples(st.text())), max_size=2
    ).map(tuple),
)


@seeded
@given(entries)
def test_an_entry_survives_json(original):
    assert codec.entry_from_json(json.loads(json.dumps(codec.entry_to_json(original)))) == original


def test_every_field_survives_json():
    original = dataclasses.replace(rich_report(), shard=model.Shard(2, 3))
    assert (
        codec.report_from_json(json.loads(json.dumps(codec.report_to_json(original)))) == original
    )


def test_json_has_only_exact_builtin_types_and_valid_unicode():
    method = enum.StrEnum("Method", ["fork"])
    settings = {"m": method.fork, "focus": ("a",), "p": Path("x"), "timeout": float("inf")}
    assert codec.entry_to_json(entry(settings=settings))["settings"] == {
        "m": "fork",
        "focus": ["a"],
        "p": "x",
        "timeout": None,
    }
    data = codec.report_to_json(report(entry(settings=settings), *hostile_report().tests))
    builtin = {dict, list, str, int, float, bool, type(None)}
    assert {type(at(data, path)) for path in paths(data)} == builtin
    assert rb"\\udc80" in json.dumps(data, ensure_ascii=False).encode()


def test_json_holds_the_derived_counts():
    data = codec.entry_to_json(entry("1/60", "41/240"))
    assert (data["trials"], data["failures"]) == (300, 42)
    assert data["natural"]["interval"] == pytest.approx([0.00042, 0.0894], rel=0.01)
    assert codec.entry_to_json(entry())["natural"]["interval"] is None


@pytest.mark.parametrize("name", ["format-1.json", "format-1-minimal.json"])
def test_frozen_reports_still_open_and_match_the_schema(name):
    jsonschema.validate(json.loads((FROZEN / name).read_bytes()), SCHEMA)
    frozen = files.read_report(FROZEN / name)
    test = frozen.tests[0]
    assert (frozen.seed, test.natural, test.provoked) == (7, counts("1/60"), counts("41/240"))
    assert (test.findings[0].pauses[0].line, test.findings[0].replay.control) == (5, counts("0/20"))
    assert "fails 20/20 with that pause, 0/20 without" in render_html([frozen])


def test_what_is_written_matches_the_schema():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    merged = merge_reports([dataclasses.replace(rich_report(), shard=model.Shard(1, 2))])
    for written in (report(), rich_report(), merged):
        jsonschema.validate(codec.report_to_json(written), SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(edited(("tests", 0, "natural", "trials"), -1), SCHEMA)


def test_the_shipped_schema_is_the_generated_one():
    def keys(schema):  # the rest may vary with msgspec's version
        return {name: list(one["properties"]) for name, one in schema["$defs"].items()}

    cure = "run: raceprobe schema > pytest_raceprobe/report/schema.json"
    assert keys(SCHEMA) == keys(json.loads(schema_text())), cure


@pytest.mark.parametrize("cls", MODELS, ids=lambda cls: cls.__name__)
def test_the_docs_know_every_field(cls):
    docs = (Path(__file__).parents[2] / "docs/reference/report-format.md").read_text()
    assert {field.name for field in dataclasses.fields(cls)} <= set(re.findall(r"`(\w+)`", docs))


def test_unknown_keys_are_ignored_at_every_level():
    data = codec.report_to_json(rich_report())
    for path in [(), *paths(data)]:
        free = {"settings", "environment", "times", "ran"} & set(path)  # their keys are data
        if isinstance(at(data, path), dict) and not free:
            at(data, path)["added later"] = [{"x": 1}]
    assert codec.report_from_json(data) == rich_report()


def test_start_times_are_read_into_utc():
    data = edited(("started",), "2026-01-01T04:00:00.5+02:00")
    assert codec.report_from_json(data).started == "2026-01-01T02:00:00Z"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("tests",), {}, "Expected `array`, got `object` - at `$.tests`"),
        (("started",), "Monday", "datetime - at `$.started`"),
        (("shard",), {"index": 3, "count": 2}, "an index from 1 to 2, got 3 - at `$.shard`"),
        (("tests", 0), {"nodeid": "a"}, "missing required field `outcome` - at `$.tests[0]`"),
        (("tests", 0, "natural"), {}, "required field `trials` - at `$.tests[0].natural`"),
        (("tests", 1, "natural", "trials"), "20", "got `str` - at `$.tests[1].natural.trials`"),
        (("tests", 0, "missing"), True, "got `bool` - at `$.tests[0].missing`"),
        (("tests", 0, "missing"), -1, ">= 0 - at `$.tests[0].missing`"),
        (("tests", 0, "natural", "failures"), 61, "(61) than trials (60) - at `$.tests[0].natural"),
        (("tests", 0, "seconds"), float("nan"), "at `$.tests[0].seconds`"),
        (("tests", 0, "findings", 0, "kind"), "x", "'x' - at `$.tests[0].findings[0].kind`"),
        (("tests", 0, "settings", "max_rate"), "2%", "at `$.tests[0].settings.max_rate`"),
        (("tests", 0, "times"), {"99999": 1}, "<= 400 - at `key` in `$.tests[0].times`"),
        (("format",), 2, "has format 2, which is newer"),
        (("format",), "json", "is not a raceprobe report"),
    ],
)
def test_a_wrong_value_is_named_with_its_file_and_key(path, value, message):
    with pytest.raises(UsageError, match=f"^night.json .*{re.escape(message)}"):
        codec.report_from_json(edited(path, value), "night.json")


@seeded
@given(
    st.sampled_from(list(paths(codec.report_to_json(rich_report())))),
    st.sampled_from([None, True, 0, -1, 0.5, 10**400, "", "x", [], [[]], {}, {"a": None}]),
)
def test_a_damaged_report_is_refused_or_usable(path, value):
    try:
        damaged = codec.report_from_json(edited(path, value), "night.json")
    except UsageError as error:
        refusal = str(error)
    else:
        runs = [rich_report(), damaged]
        assert terminal.summary_lines(runs)
        assert render_markdown(runs, runs[0], 2**20)
        assert all(merge_entries([test, test]).nodeid == test.nodeid for test in damaged.tests)
        return
    assert refusal.startswith("night.json ")
