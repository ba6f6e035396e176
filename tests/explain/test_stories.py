"""A cause names only an order that passing runs lack, and its fix follows from it."""

from programs import lost_update, together
from simulator import Simulator, join, read, signal, sleep, start, wait, write

from pytest_raceprobe.explain.story import tell
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.report.causes import Late, Order

SURVEY = Schedule(records="all")


def held(program, actor, at):
    simulator = Simulator(program)
    pause = Pause(actor=actor, at=at, until="<idle>")
    outcome = simulator.run(Schedule((pause,), records="all"), is_counted=False)
    assert outcome.finding
    return outcome.attempt(), simulator(SURVEY).trace


def test_an_order_that_every_run_has_is_not_the_cause():
    def work():
        yield read("flag")
        yield write("native result", 1)

    def main():
        yield write("flag", 0)
        thread = yield start(setter)
        yield start(later)
        yield sleep(0.02)
        assert (yield read("native result"))
        yield join(thread)

    def setter():
        yield sleep(0.001)
        yield write("flag", 1)
        yield signal("set")

    def later():
        yield sleep(0.0005)
        yield wait("set")
        yield from work()

    failed, passing = held(main, "main/later", "sim::later::wait set")
    [late] = tell(failed, [passing]).causes
    assert isinstance(late, Late)
    assert (late.actor, late.other) == ("main/later", "main")
    assert late.other_place == f"sim.py:{failed.trace.point('sim::main::read native result').line}"


def test_where_either_thread_may_be_first_the_cause_is_what_came_in_between():
    failed, passing = held(lost_update(), "main/add", "sim::add::write count")
    names = {"main/add": "main/add#2", "main/add#2": "main/add"}
    swapped = [one._replace(actor=names.get(one.actor, one.actor)) for one in passing.events]
    [order] = tell(failed, [passing, Trace(swapped, points=passing.points)]).causes
    assert isinstance(order, Order)
    assert (order.is_only_between, order.interrupted.mode, order.resource) == (
        True,
        "read",
        "count",
    )


def test_a_test_that_always_fails_gets_no_order():
    def store():
        yield write("value", 1)

    def check():
        assert (yield read("value")) == 2

    for settings in ({"jitter": "random"}, {}, {"explains": True}):
        [finding] = (
            Simulator(together(store, store, check=check)).probe(trials=8, **settings).findings
        )
        assert (finding.cause, finding.order, finding.fix, finding.replay) == ("", (), "", None)


def test_an_unconfirmed_cause_has_no_fix_and_no_pin():
    [finding] = Simulator(lost_update()).probe(stop_after=1, explains=False).findings
    assert finding.cause.startswith("unconfirmed: ")
    assert (finding.fix, finding.replay) == ("", None)
