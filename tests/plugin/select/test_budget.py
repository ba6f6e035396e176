import pytest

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
            shared.settle(n, used_it_all=used[-1] == allowed)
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
    asked = claims(items, records, {}, ())
    assert [claim.is_concurrent for claim in asked] == [1, 0, 1, 1, 0, 1, 0]
    assert [claim.weight for claim in asked[:4]] == [2, 2, 4, 0.5]
    assert {claim.weight for claim in claims(items, {}, {}, ())} == {1}
