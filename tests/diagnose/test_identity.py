"""A finding is known by what it is, and is named after what failed the test."""

from dataclasses import replace

from plugin_support import module

from pytest_raceprobe.report.model import Entry, Finding, Symptom
from pytest_raceprobe.report.pairing import pair_up
from pytest_raceprobe.report.runs.merge import merge_entries

ONCE_EACH = ("--race-trials=3", "--race-jitter=off", "--race-explain=0")


def test_an_id_survives_an_added_line_and_tells_equal_lines_apart(project):
    source = """
        def test_it():
            {extra}number = call()
            assert number != 1
            number -= 1
            assert number != 1
            assert number != 2
    """

    def ids(extra):
        entry = project.run(module(source.format(extra=extra)), *ONCE_EACH).entry
        return [one["id"] for one in sorted(entry["findings"], key=lambda one: one["first_trial"])]

    before = ids("")
    assert len(set(before)) == 3
    assert ids("pass\n            ") == before


def test_findings_of_old_reports_are_not_paired_by_a_line_that_another_has_taken():
    hits = Finding("line 9", "error", 1, "at 9", symptom=Symptom("AssertionError", "assert hits"))
    size = Finding("line 10", "error", 1, "at 10", symptom=Symptom("AssertionError", "assert size"))
    later = Entry("test", findings=(replace(hits, id=size.id, summary=size.summary),))
    assert pair_up([hits, size], later) == {0: 0}


def test_one_hang_is_one_finding_wherever_the_others_stand(project):
    source = """
        def stuck():
            threading.Event().wait()

        def stuck_elsewhere():
            threading.Semaphore(0).acquire()

        def bystander(number):
            if number == 1:
                time.sleep(1000)
            elif number == 2:
                time.sleep(1001)

        def test_it():
            number = call()
            threading.Thread(target=bystander, args=(number,), daemon=True).start()
            thread = threading.Thread(target=stuck if number < 4 else stuck_elsewhere, daemon=True)
            thread.start()
            thread.join()
    """
    options = (*ONCE_EACH, "--race-trials=4", "--race-timeout=0.3", "--race-isolate")
    findings = project.run(module(source), *options).entry["findings"]
    assert [(one["kind"], one["count"]) for one in findings] == [("hang", 3), ("hang", 1)]


def test_shards_that_saw_one_hang_with_other_bystanders_have_one_finding():
    def shard(identity, statements):
        hang = Finding(identity, "hang", 1, "hang", symptom=Symptom("hang", statements))
        return Entry("test", findings=(hang,))

    shards = [
        shard("a", "lock.acquire()\nsleep(1)"),
        shard("b", "lock.acquire()"),
        shard("c", "recv()"),
    ]
    assert [one.count for one in merge_entries(shards).findings] == [2, 1]


def test_an_exception_that_passing_runs_have_too_is_not_the_heading(project):
    source = """
        def test_it():
            worker = threading.Thread(target=lambda: 1 / 0)
            worker.start()
            worker.join()
            assert call() != 1
    """
    for options in (ONCE_EACH, ("--race-trials=3", "--race-stop-after=1", "--race-explain=0")):
        finding = project.run(module(source), *options).finding
        assert (finding["summary"].split()[0], finding["count"]) == ("AssertionError", 1)
