"""The pass that finds which one of a trial's short reads does the harm."""

from dataclasses import replace

from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.short_read import EVERY_READ, ShortRead

_MOST_TRIED = 12


def one_short_read(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Cut only the first read of each actor, then only the second, while there are any."""
    conditions = attempt.schedule.conditions
    cut = ShortRead.from_plain(conditions["short_read"]) if "short_read" in conditions else None
    if cut is None or cut.read != EVERY_READ:
        return None
    for read in range(1, _MOST_TRIED + 1):
        single = {**conditions, "short_read": cut._replace(read=read).plain()}
        tried = experiments.run(replace(attempt.schedule, conditions=single))
        if not any(fault.kind == "short_read" for fault in tried.trace.faults):
            break
        if experiments.shows(tried):
            return tried
    return None
