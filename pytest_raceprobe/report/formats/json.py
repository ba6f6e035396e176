"""The latest run as JSON, which docs/reference/report-format.md describes."""

import json
from collections.abc import Sequence

from pytest_raceprobe.report.codec import report_to_json
from pytest_raceprobe.report.model import Report


def render(runs: Sequence[Report], baseline: Report | None = None) -> str:
    return json.dumps(report_to_json(runs[-1]), indent=1) + "\n"
