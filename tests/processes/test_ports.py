"""Rendezvous ports are never given out twice."""

import contextlib
import socket

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.processes import ports


def test_a_reserved_port_is_free_to_bind_and_given_to_no_one_else(monkeypatch):
    with ports.reserved_port() as port:
        monkeypatch.setattr(ports, "_FIRST_PORT", port)
        monkeypatch.setattr(ports, "_PORTS", 1)
        with pytest.raises(UsageError, match="no port"), ports.reserved_port():
            pass
        with socket.socket() as server:
            server.bind((ports.LOOPBACK, port))


def test_many_reservations_all_differ():
    with contextlib.ExitStack() as held:
        assert len({held.enter_context(ports.reserved_port()) for _ in range(300)}) == 300
