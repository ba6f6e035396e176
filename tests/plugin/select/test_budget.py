import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_raceprobe.plugin.select import budget
from pytest_raceprobe.plugin.select.budget import Budget
from pytest_raceprobe.plugin.select.claims import Claim, Record, claims

CONCURRENT, SEQUENTIAL = Claim(), Claim(is_concurrent=False)


@pytest.fixture
def spend(monkeypatch):
    """The seconds that each test uses, given its claim and the most that it needs."""
    clock = [1.0]
    monkeypatch.setattr(budget, "now", lambda: clock[0])

    def spend(seconds, tests, *args, only=None):
        shared = Budget(seconds, {n: claim for n, (claim, _) in enumerate(tests)}, *args)
        used = []
        for n in only or range(len(tests)):
            allowed = shared.take(n)
            used.append(min(allowed, tests[n][1] or allowed))
            clock[0] += used[-1]
            shared.settle(n, None, used_it_all=used[-1] == allowed)
        assert sum(used) <= seconds + 1e-6
        return used

    return spend


@pytest.mark.parametrize("claim", [CONCURRENT, SEQUENTIAL])
def test_tests_that_use_all_they_get_share_evenly_however_they_look(spend, claim):
    assert spend(120, [(claim, None)] * 4) == pytest.approx([30] * 4)


def test_time_goes_by_weight(spend):
    tests = [(Claim(weight), None) for weight in (1, 4, 0.5, 0.5)]
    assert spend(120, tests) == pytest.approx([20, 80, 10, 10])


@pytest.mark.parametrize("places", [(0, 1, 2), (0, 1000, 1999), (1997, 1998, 1999)])
def test_unused_time_goes_to_earlier_tests_as_well_as_later_ones(spend, places):
    tests = [(CONCURRENT, None) if n in places else (SEQUENTIAL, 0.01) for n in range(2000)]
    used = spend(120, tests)
    assert min(used[n] for n in places) > 20
    assert min(used) == 0.01


def test_tests_that_only_look_sequential_are_not_starved(spend):
    used = spend(120, [(CONCURRENT, None)] * 3 + [(SEQUENTIAL, None)] * 37)
    assert min(used) > 120 / 40 / 3


def test_a_worker_budgets_for_its_part_of_the_items_or_for_a_whole_batch(spend):
    tests = [(CONCURRENT, None)] * 4
    assert spend(120, tests, 2, only=[2, 3]) == pytest.approx([60, 60])
    assert spend(120, tests, 2, lambda n: n < 3, only=[0, 1, 2]) == pytest.approx([40] * 3)


def test_claims_come_from_the_history_or_else_from_the_code(pytester):
    pytester.makeini("[pytest]\naddopts = -pno:asyncio")
    items = pytester.getitems("""
        import threading, unittest

        class Server:
            def start(self):
                threading.Thread().start()

        def serve():
            return Server()

        def test_helper(): serve()
        def test_plain(): sorted([1])
        def test_flaked(): ...
        def test_much_probed(): ...
        def test_stopped_early(): serve()

        class Case(unittest.TestCase):
            def launch(self): serve()
            def test_method(self): self.launch()
            def test_plain(self): self.assertEqual(1, 1)
    """)
    records = {
        items[2].nodeid: Record(True, 900),
        items[3].nodeid: Record(False, 9000, True),
        items[4].nodeid: Record(False, 5, False),
    }
    asked = claims(items, records, {}, {})
    assert [claim.is_concurrent for claim in asked] == [1, 0, 1, 1, 0, 1, 0]
    assert [claim.weight for claim in asked[:4]] == [2, 2, 4, 0.5]
    assert {claim.weight for claim in claims(items, {}, {}, {})} == {1}
    _, near, *far = items
    asked = claims(items, {}, {}, {near: 2} | dict.fromkeys(far, 9))
    assert [claim.weight for claim in asked] == [10, 5, 1, 1, 1, 1, 1]


@pytest.fixture
def plan(monkeypatch):
    """The trials of each test, given its claim and what its trials take. And the time in all."""
    clock = [1.0]
    monkeypatch.setattr(budget, "now", lambda: clock[0])

    def run_trials(shared, n, cost, first=None):
        began, least = clock[0], first or cost
        clock[0] += least
        trials, allowance = 1, shared.allow(n, 1, least)
        while allowance.owes_trial or began + allowance.seconds - clock[0] > least / 2:
            clock[0] += cost
            trials, least = trials + 1, min(least, cost)
            allowance = shared.allow(n, trials, least) if allowance.owes_trial else allowance
        shared.settle(n, least, used_it_all=True)
        return trials

    def plan(seconds, tests):
        shared, start = Budget(seconds, {n: test[0] for n, test in enumerate(tests)}), clock[0]
        trials = [
            0 if shared.take(n) is None else run_trials(shared, n, *costs)
            for n, (_, *costs) in enumerate(tests)
        ]
        return trials, clock[0] - start

    return plan


def unknown(*costs):
    return [(Claim(), cost) for cost in costs]


def recorded(*costs, **claim):
    return [(Claim(seconds=cost, **claim), cost) for cost in costs]


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from([0.01, 0.1, 1.0, 5.0]), min_size=5, max_size=40), st.integers(1, 30)
)
def test_where_one_trial_each_fits_it_ends_in_time(plan, costs, rounds):
    trials, seconds = plan(rounds * sum(costs), recorded(*costs))
    assert seconds <= rounds * sum(costs) + max(costs) / 2 + 1e-6
    assert min(trials) >= 1


def test_slow_tests_at_the_end_have_their_time_set_aside(plan):
    costs = [0.1] * 30 + [10.0] * 4
    trials, seconds = plan(90, recorded(*costs))
    assert seconds == pytest.approx(90, rel=0.1)
    assert sum(trials) > len(costs) * 90 / sum(costs)


@pytest.mark.parametrize("rounds", [1.2, 2.1, 4.25, 8, 100])
@pytest.mark.parametrize("tests", [unknown, recorded])
def test_like_tests_get_like_counts_and_as_many_as_repetition_gives(plan, tests, rounds):
    trials, seconds = plan(20 * rounds, tests(*[1.0] * 20))
    assert max(trials) - min(trials) <= 1
    assert min(trials) >= int(rounds)
    assert seconds <= 20 * rounds + 0.5


@pytest.mark.parametrize("place", [0, 4, 9])
def test_a_slow_first_trial_starves_no_test(plan, place):
    tests = unknown(*[0.1] * 10)
    tests[place] = (Claim(), 0.1, 1.5 if place == 9 else 8.0)
    trials, seconds = plan(20, tests)
    assert min(trials) >= 4
    assert trials[place] >= 0.2 * max(trials)
    assert seconds == pytest.approx(20, abs=0.1)


def test_slow_tests_get_their_few_trials_among_quick_ones(plan):
    costs = [0.2, 6.0, 0.2, 0.2, 1.0, 4.0] * 5 + [10.0]
    trials, seconds = plan(4.4 * sum(costs), unknown(*costs))
    assert min(trials) >= 3
    assert sum(trials) >= 4.4 * len(costs)
    assert seconds <= 4.4 * sum(costs) + 5


def test_a_test_that_has_flaked_is_searched_even_if_the_others_get_less(plan):
    trials, seconds = plan(40, [*recorded(1.0, weight=4), *recorded(*[1.0] * 19)])
    assert seconds == pytest.approx(40, rel=0.1)
    assert trials[0] >= 5
    assert set(trials[1:]) == {1, 2}


def test_tests_that_only_run_edited_code_give_way_to_the_edited_ones(plan):
    trials, seconds = plan(
        60, [*recorded(1.0, weight=200), *recorded(*[1.0] * 200, is_optional=True)]
    )
    assert seconds == pytest.approx(60, rel=0.1)
    assert trials[0] >= 12
    assert trials[1:4] == [5, 5, 5]
    assert trials[-1] == 0


def test_a_budget_that_cannot_fit_says_so_first_and_shows_its_overrun(project):
    cases = [f'<testcase classname="test_it" name="test_it[{n}]" time="30">' for n in range(3)]
    hung = '<testcase classname="test_it" name="test_it[3]" time="900"><error message="Timeout"/>'
    entries = "".join([*(f"{case}<failure/></testcase>" for case in cases), hung, "</testcase>"])
    project.write(f"<testsuite>{entries}</testsuite>", "junit.xml")
    eager = "progress._FIRST_LINE_SECONDS = progress._LATER_LINES_SECONDS = 0"
    project.write(f"from pytest_raceprobe.report.text import progress\n{eager}", "conftest.py")
    source = """
        import pytest, time

        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            time.sleep(0.02)
    """
    run = project.run(source, "--race-from=junit.xml", "--race-budget=10ms")
    run.result.stdout.fnmatch_lines(
        [
            "raceprobe: one trial each of 4 tests can't fit*about 2m*--race-budget=10m,*",
            "*test_it[[]0]: 1 trials, 0 failed; test 1 of 4, * over the budget",
            "*test 4 of 4, * over the budget",
        ]
    )
    assert [entry["trials"] for entry in run.report["tests"]] == [1] * 4
    run.result.stdout.fnmatch_lines(
        [
            "--race-budget: 4 tests got too little time*About --race-budget=*s would do",
            "*it got too little time: 5 trials take about *s",
        ]
    )
