"""The search and the explanation, against programs that are only functions of their pauses."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe.agent.actors import matches
from pytest_raceprobe.agent.source import LIBRARY, OWN
from pytest_raceprobe.diagnose.evidence import Evidence, Function, Paused, Visit
from pytest_raceprobe.model.seeds import Part
from pytest_raceprobe.plan import Hold, Place, Plan, Site
from pytest_raceprobe.search.atlas import Atlas
from pytest_raceprobe.search.candidates import Sample
from pytest_raceprobe.search.explain import Explainer
from pytest_raceprobe.search.lab import Run, total_ms
from pytest_raceprobe.search.shrink import ddmin, last_true
from pytest_raceprobe.search.strategies import Search

quick = settings(derandomize=True, database=None, deadline=None)
ACTORS = ("main/left", "main/right")


def own(line):
    return Place("app", "run", line)


def library(line):
    return Place("lib", "save", line)


# Each actor runs its own lines 1 to 10, and line 5 calls a library.
PATH = [*map(own, range(1, 6)), *map(library, range(1, 31)), *map(own, range(6, 11))]


def surveyed(part=None, cuda=()):
    atlas = Atlas(part or Part())
    evidence = Evidence(
        functions={
            ("app", "run"): Function("app.py", OWN, range(1, 11)),
            ("lib", "save"): Function("lib.py", LIBRARY, range(1, 31)),
        },
        visits=[
            Visit(Site(actor, place, 1), step, place.module == "lib")
            for actor in ACTORS
            for step, place in enumerate(PATH)
        ],
        lives={actor: [0, 100] for actor in ACTORS},
        on_cuda=set(cuda),
    )
    atlas.learn(evidence)
    return atlas


def delay(plan, actor, places):
    return sum(h.ms for h in plan.holds if matches(h.actor, actor) and h.place in places)


def explain(fails, *failing_holds):
    pauses = [
        Paused(Site(h.actor, h.place, 1), 0, h.ms / 1000, None, "host") for h in failing_holds
    ]

    def run(plan):
        paused = frozenset(actor for actor in ACTORS if delay(plan, actor, PATH))
        return Run(fails(plan), fails(plan), 0.01, total_ms(plan), paused)

    explainer = Explainer(run, lambda: 60, surveyed(), random.Random(1), 1000)
    return explainer.explain([Sample(Plan(), pauses)], [])


def noise(count):
    return [Hold("main/right", place, 1, 3) for place in PATH[:count]]


def test_a_pause_deep_in_a_library_is_moved_to_the_users_line_and_shortened():
    def fails(plan):
        return delay(plan, "main/left", PATH[:20]) - delay(plan, "main/right", PATH[:20]) >= 4

    cause = explain(fails, Hold("main/left", library(9), 1, 70), *noise(8))
    [hold] = cause.plan.holds
    assert (cause.reliable, hold.actor, hold.place) == (True, "main/left", own(5))
    assert 4 <= cause.shortest_ms <= 6
    assert cause.shortest_ms < hold.ms <= 25


def test_a_window_inside_a_library_stays_there():
    def fails(plan):
        return any(delay(plan, actor, map(library, [12])) >= 2 for actor in ACTORS)

    [hold] = explain(fails, Hold("main/left", library(12), 1, 9), *noise(5)).plan.holds
    assert hold.place == library(12)


def test_a_race_that_either_of_two_copies_can_lose_is_pinned_for_both():
    atlas = surveyed()
    for actor in ("rank0", "rank1"):
        atlas.by_scope[("app", "run")].append(Site(actor, own(1), 1))
    assert atlas.for_siblings(Hold("rank1", own(3), 1, 5)).actor == "rank*"
    assert atlas.for_siblings(Hold("main/left", own(3), 1, 5)) is None


def test_a_plan_that_only_lined_the_actors_up_leads_to_the_real_window():
    cause = explain(lambda plan: delay(plan, "main/left", [own(8)]) >= 1, *noise(6))
    assert [(hold.actor, hold.place) for hold in cause.plan.holds] == [("main/left", own(8))]


def test_two_pauses_are_found_among_many():
    def fails(plan):
        return min(delay(plan, "main/left", [own(7)]), delay(plan, "main/right", [own(9)])) >= 2

    needed = [Hold("main/left", own(7), 1, 3), Hold("main/right", own(9), 1, 3)]
    cause = explain(fails, *noise(20), *needed)
    assert {hold.place for hold in cause.plan.holds} == {own(7), own(9)}
    assert len(cause.plan.holds) == 2


def test_only_a_long_pause_is_measured_closely():
    cause = explain(
        lambda plan: delay(plan, "main/left", PATH) >= 300, Hold("main/left", own(2), 1, 700)
    )
    assert not cause.fails_when_short
    assert 300 <= cause.shortest_ms <= 335


def test_nothing_is_blamed_for_a_failure_that_never_comes_back():
    assert explain(lambda plan: False, *noise(5)) is None


def plans(atlas, count, seed=1):
    search, rng = Search(atlas, 1000), random.Random(seed)
    return [search.plan(rng) for _ in range(count)]


@pytest.mark.parametrize("seed", range(3))
def test_the_search_mixes_its_strategies_and_covers_every_site(seed):
    drawn = plans(surveyed(), 240, seed)
    holds = [hold for plan in drawn for hold in plan.holds]
    assert {hold.place for hold in holds} == set(PATH)
    assert all(0 < hold.ms <= 1000 and hold.on == "host" for hold in holds)
    assert {1, 2, 3} <= {len(plan.holds) for plan in drawn}
    assert any(hold.until for hold in holds)
    assert any(plan.dense for plan in drawn)
    assert any(plan.one_cpu for plan in drawn)
    assert any(plan.switch_interval for plan in drawn)
    assert 2 <= sum(plan.survey for plan in drawn) <= 10


def test_streams_are_stalled_where_cuda_is_in_use():
    drawn = plans(surveyed(cuda=["main"]), 40)
    assert any(hold.on == "cuda" for plan in drawn for hold in plan.holds)


def test_workers_lean_to_different_sites():
    def favourites(number):
        scores = surveyed(Part(number, 2)).scores
        return {site for site in scores if scores[site] == surveyed().scores[site]}

    assert favourites(0).isdisjoint(favourites(1))
    assert favourites(0) | favourites(1) == set(surveyed().scores)


@quick
@given(
    st.integers(1, 40).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=3))
    )
)
def test_ddmin_keeps_exactly_what_is_needed(case):
    count, needed = case
    assert set(ddmin(range(count), lambda kept: needed <= set(kept))) == needed


@quick
@given(st.integers(0, 100), st.integers(0, 100))
def test_last_true_finds_the_end_of_a_run(length, rest):
    assert last_true(length + rest, lambda index: index < length) == length - 1


def test_a_short_pause_that_strikes_now_and_then_is_tried_longer_before_any_other():
    atlas, tried = surveyed(), []
    atlas.note_runtime(0.2)

    def run(plan):
        tried.append(plan.holds[0])
        fails = len(tried) == 1 or delay(plan, "main/left", [own(3)]) > 100
        return Run(fails, fails, 0.01, total_ms(plan))

    sample = Sample(Plan(), [Paused(Site("main/left", own(3), 1), 0, 0.05, None, "host")])
    Explainer(run, lambda: 60, atlas, random.Random(1), 1000).explain([sample], [])
    assert [(hold.place, hold.ms) for hold in tried[1:3]] == [(own(3), 80), (own(3), 400)]
    assert tried[3:8] == [tried[2]] * 5


@pytest.mark.parametrize("lucky", ["a glob", "a later line"])
def test_one_lucky_failure_of_a_dear_test_does_not_become_the_cause(lucky):
    seen = set()

    def run(plan):
        [hold] = plan.holds
        is_glob, is_first = "*" in hold.actor, plan not in seen
        seen.add(plan)
        is_lucky = is_glob if lucky == "a glob" else hold.place == own(4)
        fails = hold.ms >= 40 and (is_first if is_lucky else hold.place == own(3) and not is_glob)
        return Run(fails, fails, 5.0, hold.ms, frozenset(ACTORS))

    atlas = surveyed()
    atlas.by_scope["app", "run"].append(Site("main/left#2", own(1), 1))
    sample = Sample(Plan(), [Paused(Site("main/left", own(3), 1), 0, 0.03, None, "host")])
    cause = Explainer(run, lambda: 60, atlas, random.Random(1), 1000).explain([sample], [])
    assert [(hold.actor, hold.place) for hold in cause.plan.holds] == [("main/left", own(3))]
