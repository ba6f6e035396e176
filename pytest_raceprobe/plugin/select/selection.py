"""Which tests are probed, with what settings, and in how many shares."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import pytest

from pytest_raceprobe import values
from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.config.options import PER_RUN, PER_TEST
from pytest_raceprobe.config.settings import Layer, RunSettings, Settings, is_off, read_marker
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.ranks import launch_place, parameters
from pytest_raceprobe.plugin.ranks.resources import uses_ranks
from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.select.sightings import Sighting

_LEAST_SHARE = 2


@dataclass(frozen=True)
class Probed:
    """A test, or under xdist one share of its trials."""

    item: pytest.Item
    key: int
    settings: Settings
    error: str | None = None  # what's wrong with its markers
    share: int = 0
    shares: int = 1
    times_fixtures: bool = True  # or only the call counts against the timeout
    sighting: Sighting | None = None


def find_probed(
    session: pytest.Session, run: RunSettings, *, has_repeat_alias: bool, also: Collection[str] = ()
) -> list[Probed]:
    """`also` has the ids of tests that are probed even if they have no marker."""
    items, collected = session.items, collection.of(session.config)
    unprobed = {*collected.run_first, *(run.replay.after if run.replay else ())}
    seen = collected.sightings
    replayed = _replayed(items, run.replay) if run.replay else ()
    # If a file couldn't be collected, that is the error to show.
    if run.replay and not replayed and not session.testsfailed:
        raise UsageError(
            f"--race-replay: this token is for {run.replay.test}, "
            "which isn't among the selected tests"
        )
    found = []
    for key, item in enumerate(items):
        markers = _markers(item, has_repeat_alias=has_repeat_alias)
        is_asked = bool(markers) or run.probes_everything or item in replayed
        runs_once = run.off or (is_turned_off(item) and item not in replayed)
        if (is_asked or item.nodeid in also) and item.nodeid not in unprobed and not runs_once:
            try:
                replay = run.replay if item in replayed else None
                probed = _probed(item, key, run, _added_up(markers), replay)
                found.append(_aimed(probed, seen[item], run) if item in seen else probed)
            except UsageError as error:
                found.append(Probed(item, key, Settings(), str(error)))
    collected.may_need_others |= len(collected.items) > 1 and any(
        one.settings.explains or one.sighting for one in found
    )
    return found


def is_turned_off(item: pytest.Item) -> bool:
    closest = item.get_closest_marker("raceprobe")
    return closest is not None and is_off(closest.args, closest.kwargs)


def _markers(item: pytest.Item, *, has_repeat_alias: bool) -> list[pytest.Mark]:
    """The closest comes first. A `repeat` further out would turn its search off."""
    names = ("raceprobe", "repeat") if has_repeat_alias else ("raceprobe",)
    found = [mark for mark in item.iter_markers() if mark.name in names]
    return found[:1] + [mark for mark in found[1:] if mark.name == "raceprobe"]


def _added_up(markers: Sequence[pytest.Mark]) -> Layer:
    """Take each argument from the closest marker that has it."""
    layers = [_layer(marker) for marker in markers]
    pins = [layer for layer in layers if layer.get("pauses")]
    if len(pins) > 1:
        raise UsageError(
            "two raceprobe markers of this test have pauses=, and only one would be run. "
            "Keep one, or give each to a case of its own with pytest.param(marks=...)"
        )
    # A pin has no natural trial for another marker's max_rate to judge.
    return {
        name: value
        for layer in reversed(layers)
        for name, value in layer.items()
        if not (name == "max_rate" and pins and layer is not pins[0])
    }


def _layer(marker: pytest.Mark) -> Layer:
    if marker.name == "raceprobe":
        return read_marker(marker.args, marker.kwargs)
    count = values.bind_arguments("repeat", marker.args, marker.kwargs, ["count", "scope"]).get(
        "count"
    )
    return {"trials": values.read("repeat(n)", count, values.whole_number(1)), "jitter": "off"}


def _probed(
    item: pytest.Item, key: int, run: RunSettings, marker: Layer, replay: Token | None
) -> Probed:
    config = item.config
    exit_first = config.getoption("maxfail", 0) == 1 or config.getoption("usepdb", False)
    settings = run.for_test(marker, replay=replay, exit_first=exit_first)
    times_fixtures = True
    if settings.timeout is None and (timeout := internals.timeout_of(item)):
        settings = replace(settings, timeout=timeout)
        times_fixtures = not internals.timeout_is_of_call_only(item)
    if uses_ranks(item):
        parameters.rank_settings(item)  # raises for a bad marker
    return Probed(item, key, settings, times_fixtures=times_fixtures)


def _aimed(probed: Probed, seen: Sighting, run: RunSettings) -> Probed:
    """Give a test the target that another run had, unless --race-match gives one."""
    settings = probed.settings
    if "match" in run.options or (seen.target is None and settings.target is not None):
        seen = replace(seen, notes=())
    elif seen.target is not None:
        isolate = seen.target.kind == "crash" or settings.isolate  # or it would end this run too
        settings = replace(settings, target=seen.target, isolate=isolate)
    return replace(probed, settings=settings, sighting=seen)


def _replayed(items: Sequence[pytest.Item], token: Token) -> list[pytest.Item]:
    def without_folders(nodeid: str) -> tuple[str, str]:
        path, _, name = nodeid.partition("::")
        return os.path.basename(path), name

    # Another checkout may have another rootdir, and so other ids.
    return [item for item in items if item.nodeid == token.test] or [
        item for item in items if without_folders(item.nodeid) == without_folders(token.test)
    ]


def lay_out_shares(
    items: list[pytest.Item], probed: Sequence[Probed], workers: int, *, is_dealt: bool
) -> dict[pytest.Item, Probed]:
    """Adds an item for each further share of a test. xdist hands out neighbours together, so
    they go in one lane per worker, each with a share of every test and a slice of the rest.
    Where it deals the items out singly (`is_dealt`), a test's shares go side by side."""
    scheduled: dict[pytest.Item, Probed] = {}
    lanes: list[list[pytest.Item]] = [[] for _ in range(workers)]
    for one in probed:
        may_spread = (
            one.settings.spread and not one.error and not one.item.get_closest_marker("xdist_group")
        )
        most = workers if one.settings.trials is None else one.settings.trials // _LEAST_SHARE
        shares = max(1, min(workers, most)) if may_spread else 1
        for share in range(shares):
            item = internals.alias(one.item, f" (share {share + 1})") if share else one.item
            scheduled[item] = replace(one, share=share, shares=shares)
            if shares > 1:
                lanes[share].append(item)
    if not any(lanes):
        return scheduled
    spread = set(lanes[0])
    rest = [item for item in items if item not in spread]
    # With fewer than two items a worker, every mode deals them out.
    if is_dealt or sum(map(len, lanes)) + len(rest) < 2 * workers:
        items[:] = [item for item, one in scheduled.items() if one.shares > 1] + rest
        return scheduled
    for number, lane in enumerate(lanes):
        lane += rest[len(rest) * number // workers : len(rest) * (number + 1) // workers]
    items[:] = [item for lane in lanes for item in lane]
    return scheduled


def refuse_as_rank(config: pytest.Config, probed: Sequence[Probed]) -> None:
    size = os.environ.get("WORLD_SIZE") or "2"
    # Some clusters set these in every job, even one of a single process.
    if size == "1" or not environ.rank() or launch_place.of(config) is not None:
        return
    takes_value = {option.flag for option in (*PER_TEST, *PER_RUN) if option.metavar}
    ours: list[str] = []
    theirs: list[str] = []
    for word in map(str, config.invocation_params.args):
        is_ours = word.startswith("--race-") or (ours and ours[-1] in takes_value)
        (ours if is_ours else theirs).append(word)
    # The command knows nothing of markers.
    trials = probed[0].settings.trials
    if trials and not any(word.startswith(("--race-trials", "--race-replay")) for word in ours):
        ours.append(f"--race-trials={trials}")
    launcher = ["torchrun", f"--nproc-per-node={size}", "--master-addr=127.0.0.1"]
    launcher += ["--master-port={port}", "-m", "pytest"]
    command = shlex.join(["raceprobe", "run", *ours, "--", *launcher, *theirs])
    raise UsageError(
        "this pytest is itself a rank (RANK is set), and can't run in lockstep with the others: "
        "that needs all of them on one Linux host, WORLD_SIZE and MASTER_PORT set, and no xdist. "
        f"Probe the launcher instead:\n\n  {command}"
    )
