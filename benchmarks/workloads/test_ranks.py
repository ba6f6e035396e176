"""raceprobe's side of the all-reduce rows."""

import json
import os

import pytest
from stopwatch import lap
from workloads.collective import all_reduce


@pytest.mark.ranks(backend="gloo", **json.loads(os.environ.get("RANKS_MARKER", "{}")))
def test_all_reduce(ranks):
    lap()
    ranks.spawn(all_reduce)
