"""What two actors share isn't always a variable that a line names and then stores."""

SHARED = """
import multiprocessing, threading

FORK = multiprocessing.get_context("fork")

def twice(work, *args):
    children = [FORK.Process(target=work, args=args) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()

def bump(counter):
    counter.value += 1

def test_shared_value():
    counter = FORK.Value("i", 0)
    twice(bump, counter)
    assert counter.value == 2

def count(table):
    table["hits"] += 1

def test_managed_dict():
    with FORK.Manager() as manager:
        table = manager.dict(hits=0)
        twice(count, table)
        assert table["hits"] == 2

def test_loop():
    table, names = dict.fromkeys("abc"), []
    def add():
        table["d"] = None
    thread = threading.Thread(target=add)
    thread.start()
    try:
        for name in table:
            names.append(name)
    finally:
        thread.join()
"""


def test_shared_memory_a_managers_objects_and_a_loop_over_a_container(project):
    options = ("--race-trials=100", "--race-stop-after=1", "--race-seed=1")
    probed = project.run(SHARED, *options, "--race-strategy=reverse,build_on")

    def cause(name):
        order = probed[name]["findings"][0]["order"]
        assert len({step["actor"] for step in order}) == 2, probed.out
        return {step["text"] for step in order}

    assert "counter.value += 1" in cause("test_shared_value")
    assert 'table["hits"] += 1' in cause("test_managed_dict")
    assert 'table["d"] = None' in cause("test_loop")


def test_a_pin_before_a_store_loses_an_update_between_processes(project):
    pin = 'Pause(actor="main/*", at="test_it::bump::counter.value += 1 <before store>", until=IDLE)'
    marked = f"@pytest.mark.raceprobe(3, pauses=[{pin}])\ndef test_shared_value"
    source = "import pytest\nfrom pytest_raceprobe import Pause\nIDLE = '<idle>'\n" + SHARED
    probed = project.run(source.replace("def test_shared_value", marked), "-k", "shared_value")
    assert probed.entry["provoked"] == {"trials": 3, "failures": 3}
