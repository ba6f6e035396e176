"""--race-faults=reads: a stream socket or pipe gives fewer bytes than it could."""

import sys

READERS = """
    import asyncio, http.client, json, multiprocessing, os, socket, struct, subprocess, threading
    from os import read
    import pytest

    BODY = json.dumps(list(range(2000))).encode()

    @pytest.fixture
    def sending():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            def send(data):
                theirs.sendall(data)
                return ours
            yield send

    @pytest.fixture
    def pipe():
        ends = os.pipe()
        yield ends
        for end in ends:
            os.close(end)

    def test_bad_body(sending):
        s = sending(struct.pack("!I", len(BODY)) + BODY)
        (n,) = struct.unpack("!I", s.recv(4, socket.MSG_WAITALL))
        body = s.recv(n)
        assert body == BODY

    def test_bad_delimiter(sending):
        s = sending(b"a request\\r\\n")
        s.setblocking(False)
        while b"\\r\\n" not in s.recv(100):
            pass

    def test_bad_pipe(pipe):
        os.write(pipe[1], BODY)
        assert read(pipe[0], len(BODY)) == BODY

    def test_bad_raw_file(pipe):
        os.write(pipe[1], BODY)
        with open(pipe[0], "rb", closefd=False) as file:
            assert file.read1(len(BODY)) == BODY

    def test_promised_bytes(sending, pipe):
        os.write(pipe[1], b"a small record")
        assert os.read(pipe[0], 4096) == b"a small record"
        s = sending(b"looked at")
        assert s.recv(100, socket.MSG_PEEK) == s.recv(100)
        ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with ours, theirs:
            theirs.send(BODY)
            assert ours.recv(len(BODY)) == BODY
        with pytest.raises(OSError):
            os.read(pipe[1], 4096)

    def test_standard_readers(sending):
        head = b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % len(BODY)
        with http.client.HTTPResponse(sending(head + BODY)) as response:
            response.begin()
            assert response.read() == BODY

        async def stream():
            reader, writer = await asyncio.open_connection(sock=sending(BODY).dup())
            assert await reader.readexactly(len(BODY)) == BODY
            writer.close()
            await writer.wait_closed()

        asyncio.run(stream())
        receiver, sender = multiprocessing.Pipe(duplex=False)
        with receiver, sender:
            sender.send(BODY)
            assert receiver.recv() == BODY
        assert subprocess.run(["cat"], input=BODY, capture_output=True).stdout == BODY
"""


def test_readers_that_count_on_whole_reads_fail_and_correct_ones_pass(project):
    # Without the GIL, a built-in that was imported by name can't be changed.
    chosen = "-knot bad_pipe" if "t" in sys.abiflags else "-ktest"
    run = project.run(READERS, chosen, "--race-trials=10", "--race-faults=reads", "--race-seed=1")
    outcomes = {one["nodeid"].partition("::")[2]: one["outcome"] for one in run.report["tests"]}
    assert outcomes == {name: "failed" if "bad" in name else "passed" for name in outcomes}
    assert not any(entry["natural"]["failures"] for entry in run.report["tests"])
    [finding] = run["test_bad_body"]["findings"]
    assert finding["conditions"] == [{"kind": "short_read", "value": "5445 of 10890 bytes"}]
    assert [step["text"] for step in finding["order"]] == [
        "body = s.recv(n)",
        "assert body == BODY",
    ]
    assert "read in a loop" in run.out

    replay = f"--race-replay={finding['replay']['token']}"
    assert project.run(None, "-kbad_body", replay).entry["failures"] == 20
