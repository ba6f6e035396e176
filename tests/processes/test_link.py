"""A link keeps its place in the stream."""

import signal
import socket

import pytest

from pytest_raceprobe.processes.link import Link


def test_a_message_that_an_interrupt_cuts_in_two_is_received_whole():
    ours, theirs = socket.socketpair()
    relay, link = Link(ours.detach()), Link(theirs.detach())
    relay.send("a long message")
    sent = link.socket.recv(1000)
    relay.socket.sendall(sent[:10])
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            link.receive()
    finally:
        signal.signal(signal.SIGALRM, earlier)
    relay.socket.sendall(sent[10:])
    assert link.receive(10) == ("a long message", [])
    relay.close()
    with pytest.raises(ConnectionError):
        link.receive(10)
    link.close()


def test_a_message_that_was_looked_for_is_still_there_to_receive():
    ours, theirs = (Link(end.detach()) for end in socket.socketpair())
    assert not ours.has_message(0.001)
    theirs.send(0)
    assert [ours.has_message(0.001), ours.has_message(0.001)] == [True, True]
    assert ours.receive() == (0, [])
    assert not ours.has_message(0.001)
    theirs.close()
    assert ours.has_message(0.001)
    with pytest.raises(ConnectionError):
        ours.receive()
    ours.close()
