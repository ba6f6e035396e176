"""--race-faults: a port that is taken, and a child that is killed."""

import json

import pytest

from pytest_raceprobe.model.token import Token


def steps(finding):
    return [(step["actor"], step["text"]) for step in finding["order"]]


def replayed(project, finding, trials):
    token = finding["replay"]["token"]
    options = (f"--race-replay={token}", f"--race-trials={trials}")
    return project.run(None, Token.decode(token).test, *options).entry["failures"]


PORTS = """
    import socket
    import pytest

    HOST = "127.0.0.1"
    picked = []

    def pick():
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            picked.append(probe.getsockname()[1])
        return picked[-1]

    def pick_and_drop():
        probe = socket.socket()
        probe.bind((HOST, 0))
        return probe.getsockname()[1]

    def test_second_of_two():
        pick()
        socket.create_server((HOST, pick())).close()

    def test_never_closed():
        port = pick_and_drop()
        socket.create_server((HOST, port)).close()

    def test_passes_its_socket_on():
        with socket.create_server((HOST, 0)) as server:
            kept = server.dup()
        with kept:
            socket.create_connection(kept.getsockname()).close()

    def test_retries():
        try:
            socket.create_server((HOST, pick())).close()
        except OSError:
            socket.create_server((HOST, pick())).close()

    def test_wants_a_closed_port():
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, pick()))

    def test_every_port_was_released():
        for port in picked:
            socket.create_server((HOST, port)).close()
"""


def test_a_port_that_is_let_go_is_taken(project):
    run = project.run(PORTS, "--race-trials=12", "--race-faults=ports")
    run.result.assert_outcomes(failed=2, passed=4)
    assert not any(entry["natural"]["failures"] for entry in run.report["tests"])
    [finding] = run["test_second_of_two"]["findings"]
    assert [one["kind"] for one in finding["conditions"]] == ["port_taken"]
    assert steps(finding) == [
        ("main", "with socket.socket() as probe:"),
        ("main", "socket.create_server((HOST, pick())).close()"),
    ]
    assert steps(run["test_never_closed"]["findings"][0])[0] == ("main", "port = pick_and_drop()")
    assert "keep the socket open and pass it on" in run.out
    assert replayed(project, finding, 20) == 20


def test_a_natural_clash_is_explained_and_no_port_is_taken_unasked(project):
    source = """
        import itertools, socket

        calls = itertools.count()

        def test_clash():
            with socket.create_server(("127.0.0.1", 0)) as first:
                if next(calls) == 0:
                    socket.create_server(first.getsockname())

        def test_lets_go():
            with socket.create_server(("127.0.0.1", 0)) as first:
                address = first.getsockname()
            socket.create_server(address).close()
    """
    run = project.run(source, "--race-trials=10", "--race-explain=1")
    run.result.assert_outcomes(failed=1, passed=1)
    [finding] = run["test_clash"]["findings"]
    assert finding["conditions"] == [{"kind": "port_taken", "value": None}]
    assert "--race-faults=ports" in run.out


KILLS = """
    import fcntl, json, multiprocessing, os
    import pytest

    context = multiprocessing.get_context("fork")

    def run(target, *args, count=2):
        children = [context.Process(target=target, args=args) for _ in range(count)]
        [child.start() for child in children]
        [child.join() for child in children]
        return [child.exitcode for child in children]

    def add(lock, total):
        with lock:
            total.value += 1
        return None

    @pytest.mark.raceprobe(10, timeout=2, stop_after=1)
    def test_lock():
        assert run(add, context.Lock(), context.RawValue("i")) == [0, 0]

    def add_under_flock(path):
        with open(path, "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write("x")

    @pytest.mark.raceprobe(10)
    def test_only_minds_the_death(tmp_path):
        assert run(add_under_flock, tmp_path / "count") == [0, 0]

    def save(path, final):
        with open(path, "w") as file:
            json.dump([2], file)
        os.replace(path, final)

    @pytest.mark.raceprobe(10)
    @pytest.mark.parametrize("name", ["state", "part"])
    def test_file(tmp_path, name):
        (tmp_path / "state").write_text("[1]")
        run(save, tmp_path / name, tmp_path / "state", count=1)
        assert json.loads((tmp_path / "state").read_text())
"""


@pytest.mark.slow
def test_what_a_killed_child_leaves_is_a_finding_and_its_death_is_none(project):
    run = project.run(KILLS, "--race-faults=kill", "--race-debug=debug.jsonl")
    run.result.assert_outcomes(failed=2, passed=2)
    [lock], [file] = run["test_lock"]["findings"], run["test_file[state]"]["findings"]
    assert (lock["kind"], lock["resource"]) == ("hang", "lock"), run.out
    assert steps(lock)[0][1] == "total.value += 1"
    assert file["conditions"] == [{"kind": "killed", "value": "main/save"}]
    assert (file["resource"], steps(file)[0]) == ("state", ("main/save", "json.dump([2], file)"))
    assert replayed(project, file, 5) == 5
    runs = list(map(json.loads, (project.path / "debug.jsonl").read_text().splitlines()))
    deaths = [one for one in runs if one["by"] == "death" and "only_minds" in one["test"]]
    assert {one["outcome"] for one in deaths} == {"failed"}


def test_an_unknown_fault_is_refused(project):
    run = project.run("def test_it(): pass", "--race-faults=flood")
    assert (run.result.ret, "ports, kill" in run.out) == (4, True)
