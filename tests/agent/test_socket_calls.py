"""In a provoked trial, a read or a wait on a socket ends as it does without us."""

import select
import socket

import pytest

from pytest_raceprobe.agent.adapters import timed_waits
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.short_read import EVERY_READ
from pytest_raceprobe.model.token import Token

CALLS = """
    import contextlib, io, os, select, socket, ssl, struct, tempfile, threading
    from socket import MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_WAITALL

    class Odd(socket.socket):
        __hash__ = None
        gettimeout = fileno = getsockopt = type = None

    def odd(s):
        other = Odd(fileno=os.dup(s.fileno()))
        other.settimeout(s.gettimeout())
        return other

    @contextlib.contextmanager
    def connection(state):
        with socket.create_server(("127.0.0.1", 0)) as server:
            theirs = socket.create_connection(server.getsockname())
            ours = server.accept()[0]
        with ours, theirs:
            if state == "one byte":  # which no fault can cut
                theirs.send(b"x")
            elif state == "urgent":
                theirs.send(b"!", MSG_OOB)
            elif state == "reset":
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if state in ("ended", "reset"):
                theirs.close()
            if state in ("one byte", "urgent", "ended", "reset"):
                select.select([ours], [], [ours])
            ours.settimeout(0 if state == "not blocking" else 0.002)
            if state == "closed":
                ours.close()
            yield ours

    STATES = ("silent", "one byte", "urgent", "ended", "reset", "not blocking", "closed")
    CALLS = '''
        s.recv(0); s.recv(False); s.recv(0, MSG_WAITALL); s.recv(8); s.recv(-1); s.recv()
        s.recv("8"); s.recv(2**70); s.recv(8, None); s.recv(8, "x"); s.recv(8, 0.0); s.recv(8, 0, 0)
        s.recv(bufsize=8); s.recv(8, MSG_DONTWAIT); s.recv(8, MSG_PEEK); s.recv(8, MSG_OOB)
        s.recv_into(bytearray()); s.recv_into(memoryview(bytearray(8))[8:]); s.recv_into(b"fixed")
        s.recv_into(bytearray(8)); s.recv_into(bytearray(8), 9); s.recv_into(bytearray(8), -1)
        s.recv_into(); s.recv_into(buffer=bytearray(8), nbytes=4); s.recv_into(bytearray(8), size=4)
        s.recv_into(bytearray(8), 4, None); s.recv_into(bytearray(8), buffer=bytearray(8))
        s.recvfrom(0); s.recvfrom(-1); s.recvfrom(); s.recvfrom_into(bytearray())
        s.recvfrom_into(bytearray(8), 9); s.accept(); s._accept(1)
        socket.socket.recv(None, 8); socket.socket.recv(); socket.socket.recv_into(3, bytearray(8))
        on_odd(s, "recv", 8); on_odd(s, "recv", 8, MSG_PEEK); on_odd(s, "recv_into", bytearray(8))
        [one == [s] for one in select.select([s], [s], [s], 0.002)]
        select.select([s], [], [], 0.002, x=1); select.select([None], [], [], 0.002)
        select.select([-1], [], [], 0.002); select.poll().poll(2, x=1)
    '''.replace("\\n", ";").split(";")

    def on_odd(s, name, *args):
        with odd(s) as other:
            return getattr(other, name)(*args)

    def outcome(call, **names):
        try:
            return eval(call.strip(), globals() | names)
        except Exception as error:
            return repr(error)

    def encrypted(s, protocol):
        context = ssl.SSLContext(protocol)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers("aNULL:@SECLEVEL=0")  # which need no certificate
        is_server = protocol == ssl.PROTOCOL_TLS_SERVER
        return context.wrap_socket(s, server_side=is_server, do_handshake_on_connect=False)

    def read_what_tls_has_pending():
        sides = (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER)
        ours, theirs = map(encrypted, socket.socketpair(), sides)
        with ours, theirs:
            sender = threading.Thread(target=theirs.sendall, args=(b"abcd",))
            sender.start()
            first = ours.recv(1)
            sender.join()
            ours.settimeout(0.002)
            return first, ours.pending(), ours.recv(0), ours.recv(8)

    def outcomes():
        seen = {"tls": read_what_tls_has_pending()}
        for state in STATES:
            for call in filter(str.strip, CALLS):
                with connection(state) as s:
                    seen[state, call] = outcome(call, s=s)
        with tempfile.TemporaryDirectory() as folder:
            os.mkfifo(f"{folder}/pipe")
            with io.FileIO(os.open(f"{folder}/pipe", os.O_NONBLOCK)) as file:
                os.set_blocking(file.fileno(), True)
                for call in ("f.read(999)", "os.read(f, 999)", "f.readinto()"):
                    seen[call] = outcome(call, f=file)
        return seen

    WITHOUT_US = outcomes()

    def test_calls():
        assert "TimeoutError('timed out')" in WITHOUT_US.values()
        assert hasattr(socket.socket.recv, "__wrapped__")
        assert not [(key, one) for key, one in outcomes().items() if one != WITHOUT_US[key]]
"""


@pytest.mark.parametrize("conditions", [{}, {"short_read": {"read": EVERY_READ, "percent": 50}}])
def test_odd_calls_end_as_they_do_without_us(project, conditions):
    token = Token("test_it.py::test_calls", Schedule(records="nothing", conditions=conditions))
    options = (f"--race-replay={token.encode()}", "--race-trials=1", "--race-explain=0")
    probed = project.run(CALLS, *options, "-vv")
    assert probed.entry["provoked"] == {"trials": 1, "failures": 0}, probed.out


# The trial clock makes one wait of several attempts, between which another thread may act.


def test_a_socket_that_is_closed_during_a_select_is_ready():
    ours, theirs = socket.socketpair()
    idle, its_peer = socket.socketpair()
    with ours, theirs, idle, its_peer:
        watched = [ours, idle]
        wait = timed_waits._select(select.select, watched, [], [], 60)
        assert wait.attempt(0) == ([], [], [])
        ours.close()
        watched.clear()
        assert wait.attempt(0) == ([ours], [], [])


def test_an_epoll_that_is_closed_during_its_wait_only_times_out():
    with select.epoll() as selector:
        wait = timed_waits._epoll(select.epoll.poll, selector, 60)
        assert wait.attempt(0) == []
    assert wait.attempt(0) == []
    with pytest.raises(ValueError, match="closed epoll"):
        timed_waits._epoll(select.epoll.poll, selector, 60).attempt(0)
