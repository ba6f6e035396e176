"""The soak's tests, which depend on their order. soak.py runs them and judges the results."""

import gc
import json
import os
import time
from collections import Counter
from pathlib import Path

import pytest
from workloads import census, faults

TRIALS = int(os.environ["SOAK_TRIALS"])
TIMEOUT = float(os.environ["SOAK_TIMEOUT"])

each_start_method = pytest.mark.ranks(2, start_method=os.environ["SOAK_METHODS"].split(","))
trials_begun = Counter()


def spawn(ranks, trial, fault):
    ranks.spawn(faults.run_rank, args=(trial, fault, ranks.context.Barrier(2)))


def save_census(name):
    gc.collect()
    time.sleep(1)  # for what is already on its way out
    Path(name).write_text(json.dumps(census.take()))


# Starts what rightly lasts the session: the fork server, the resource tracker, the shared heap.
@pytest.mark.raceprobe(trials=3, jitter="off", explain=0)
@each_start_method
def test_warm_up(ranks):
    spawn(ranks, trial=0, fault=None)


def test_census_before():
    save_census("before.json")


@pytest.mark.raceprobe(trials=TRIALS, jitter="off", explain=0, timeout=TIMEOUT)
@each_start_method
def test_faults(ranks):
    trial = trials_begun[ranks.start_method]
    trials_begun[ranks.start_method] += 1
    spawn(ranks, trial, faults.fault_of(trial))


def test_census_after():
    save_census("after.json")
