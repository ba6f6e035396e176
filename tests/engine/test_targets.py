"""Going after one failure, with `match`."""

import shlex

import pytest

from pytest_raceprobe.diagnose.likeness import says_the_same

TWO_WAYS = """
    import itertools
    import pytest

    calls = itertools.count(1)

    def test_two_ways():
        call = next(calls)
        if call % 2 == 0:
            raise ValueError("common")
        if call > 6:
            raise KeyError("rare" if call > 10 else "other")

    @pytest.mark.raceprobe(4, match="NoSuchError")
    def test_passes(): ...
"""


def test_only_the_target_stops_the_trials_and_the_rest_is_still_reported(project):
    options = ("--race-trials=50", "--race-jitter=off", "--race-stop-after=1")
    probed = project.run(TWO_WAYS, *options, "-k", "two_ways", "--race-match=KeyError: 'rare")
    entry = probed.entry
    assert (entry["trials"], entry["stopped_by"]) == (11, "failures")
    assert (entry["target"]["text"], entry["target"]["reproduced"]) == ("KeyError: 'rare", True)
    assert [(one["message"], one["count"], one["is_target"]) for one in entry["findings"]] == [
        ("'rare'", 3, True),
        ("common", 5, False),
    ]


def test_a_target_that_never_came_says_what_was_tried_in_junit_too(project):
    probed = project.run(TWO_WAYS, "-k", "passes", "--junitxml=out.xml")
    target = probed.entry["target"]
    assert (probed.result.ret, target["reproduced"]) == (0, False)
    assert "natural trial" in target["tried"][0]
    junit = (project.path / "out.xml").read_text()
    assert 'name="raceprobe_target_reproduced" value="false"' in junit
    assert 'name="raceprobe_target_next" value="search for longer' in junit


def test_a_bad_pattern_is_a_usage_error(project):
    probed = project.run("def test_it(): ...", "--race-trials=1", "--race-match=(")
    assert probed.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--race-match" in probed.out


def test_a_fault_is_tried_unasked_and_counts_only_for_the_target(project):
    source = """
        import socket
        import pytest

        def bind_twice():
            with socket.socket() as picker:
                picker.bind(("127.0.0.1", 0))
                address = picker.getsockname()
            with socket.socket() as server:
                server.bind(address)

        @pytest.mark.raceprobe(20, match="already in use", stop_after=1)
        def test_wanted():
            bind_twice()

        @pytest.mark.raceprobe(20, match="KeyError")
        def test_unwanted():
            bind_twice()
    """
    probed = project.run(source)
    [finding] = probed["test_wanted"]["findings"]
    assert finding["is_target"]
    assert [one["kind"] for one in finding["conditions"]] == ["port_taken"]
    unwanted = probed["test_unwanted"]
    assert (unwanted["outcome"], unwanted["findings"]) == ("passed", [])
    assert "the faults: ports" in unwanted["target"]["tried"]


LIMITS = """
    import queue, threading
    import pytest

    def get_within(seconds):
        replies = queue.Queue()

        def answer():
            reply = 1
            replies.put(reply)

        thread = threading.Thread(target=answer)
        thread.start()
        try:
            replies.get(timeout=seconds)
        finally:
            thread.join()

    @pytest.mark.raceprobe(40, match="Empty", explain=0)
    def test_short():
        get_within(0.1)

    @pytest.mark.raceprobe(12, match="Empty")
    def test_long():
        get_within(20)
"""


@pytest.mark.gil("time stays real")
def test_timing_that_is_the_target_fails_however_much_lateness_it_takes(project):
    probed = project.run(LIMITS, "--race-seed=1")
    short, long = probed["test_short"], probed["test_long"]
    for entry in (short, long):
        [finding] = entry["findings"]
        assert (entry["outcome"], finding["kind"], finding["is_target"]) == (
            "failed",
            "timing",
            True,
        )
        assert entry["target"]["reproduced"]
    [finding] = long["findings"]
    assert finding["shortest_ms"] == pytest.approx(20_000, rel=0.3)
    assert finding["replay"]["failures"] == finding["replay"]["trials"]
    assert shlex.split(finding["replay"]["command"])[1] == "test_it.py::test_long"


@pytest.mark.parametrize(
    ("seen", "ours", "at_one_line", "elsewhere"),
    [
        ("[Errno 17] File exists", "[Errno 17] File exists: '/tmp/a/out'", True, True),
        ("pid 12 at 0x7f left /ci/x/a.db", "pid 9 at 0xab left /tmp/b.db", True, True),
        ("job-8f3a timed out after 1.5s", "job-11ab timed out after 30s", True, True),
        ("the queue was emp...", "the queue was empty", True, True),
        ("'alice'", "'bob'", True, False),
        ("assert [] == [1, 2]", "assert None is True", True, False),
        ("Lists differ: ['a'] != []", "Lists differ: [] != ['b']", True, False),
        ("assert [KeyError('a')] == []", "assert [OSError(2)] == []", False, False),
        ("lost update\nassert 1 == 2", "sent twice\nassert 1 == 2", False, False),
        ("[Errno 104] Connection reset", "[Errno 111] Connection refused", False, False),
    ],
)
def test_messages_are_compared_less_what_varies(seen, ours, at_one_line, elsewhere):
    assert says_the_same(seen, ours, is_same_line=True) is at_one_line
    assert says_the_same(seen, ours, is_same_line=False) is elsewhere
