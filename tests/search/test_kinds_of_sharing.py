"""What two actors share isn't always a variable that a line names and then stores."""

import json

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


def test_shared_memory_and_a_managers_objects_are_conflicts(project):
    debug = project.path / "debug.jsonl"
    # On a busy machine, one survey may miss a pair.
    options = ("--race-trials=24", "--race-strategy=reverse,survey", "--race-explain=0")
    project.run(SHARED, *options, f"--race-debug={debug}", "-k", "not loop")
    held = {
        pause["at"]
        for line in debug.read_text().splitlines()
        for pause in json.loads(line)["schedule"]["pauses"]
    }
    assert "test_it::bump::counter.value += 1 <before store>" in held
    assert 'test_it::count::table["hits"] += 1 <before store>' in held


def test_a_loop_over_a_container_conflicts_with_a_change_of_it(project):
    options = ("--race-trials=100", "--race-strategy=reverse,build_on", "-x")
    order = project.run(SHARED, *options, "-k", "loop").finding["order"]
    assert {step["actor"] for step in order} == {"main", "main/add"}
    assert 'table["d"] = None' in {step["text"] for step in order}


def test_a_pin_before_a_store_loses_an_update_between_processes(project):
    pin = 'Pause(actor="main/*", at="test_it::bump::counter.value += 1 <before store>", until=IDLE)'
    marked = f"@pytest.mark.raceprobe(3, pauses=[{pin}])\ndef test_shared_value"
    source = "import pytest\nfrom pytest_raceprobe import Pause\nIDLE = '<idle>'\n" + SHARED
    probed = project.run(source.replace("def test_shared_value", marked), "-k", "shared_value")
    assert probed.entry["provoked"] == {"trials": 3, "failures": 3}
