"""Adds each test's answer to its entries in the JUnit file that pytest has written."""

from collections.abc import Mapping
from xml.etree import ElementTree

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.on_failure.failed_run import FailedTest
from pytest_raceprobe.plugin.output.result import junit_properties
from pytest_raceprobe.plugin.select.junit import case_of
from pytest_raceprobe.report import files, words
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.report.text import terminal


def add(config: pytest.Config, entries: Mapping[FailedTest, Entry]) -> None:
    """Properties are for scripts, and the output for the pages that show a JUnit file."""
    if (path := internals.junit_file(config)) is None or not path.is_file():
        return
    try:
        root = ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError) as error:
        raise UsageError(f"the answers weren't added to {path}: {error}") from None
    prefix = config.getoption("junitprefix")
    by_names = {
        (".".join(filter(None, (prefix, test.case.classname))), test.case.name): entry
        for test, entry in entries.items()
    }
    for element in root.iter("testcase"):
        if (entry := by_names.get(case_of(element)[:2])) is not None:
            _add_to(element, entry)
    text = ElementTree.tostring(root, encoding="unicode")
    files.replace_whole(path, f'<?xml version="1.0" encoding="utf-8"?>{text}')


def _add_to(testcase: ElementTree.Element, entry: Entry) -> None:
    if (properties := testcase.find("properties")) is None:
        testcase.insert(0, properties := ElementTree.Element("properties"))
    for name, value in junit_properties(entry):
        ElementTree.SubElement(properties, "property", name=name, value=words.printable(str(value)))
    if (output := testcase.find("system-out")) is None:
        output = ElementTree.SubElement(testcase, "system-out")
    output.text = "\n".join([*filter(None, [output.text]), *terminal.entry_lines(entry)])
