"""Describes the methods of events, queues and their like, for threads and for processes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from enum import Flag, auto

from pytest_raceprobe.agent.accesses.calls import Call
from pytest_raceprobe.model.trace import Access, Verb
from pytest_raceprobe.system.attributes import class_name


class Does(Flag):
    """What a method does to its object."""

    READ = auto()
    WRITE = auto()
    WEAKLY = auto()  # that read or write seldom races
    SEND = auto()  # what came before it comes before what follows a RECEIVE
    RECEIVE = auto()


EVENT = {
    "set": Does.WRITE | Does.SEND,
    "clear": Does.WRITE,
    "is_set": Does.READ,
    "wait": Does.READ | Does.WEAKLY | Does.RECEIVE,
}
QUEUE = {
    "put": Does.WRITE | Does.WEAKLY | Does.SEND,
    "get": Does.WRITE | Does.WEAKLY | Does.RECEIVE,
    **dict.fromkeys(("empty", "full", "qsize"), Does.READ),
}


def effects(
    does: Does, shared_name: Callable[[object], Hashable] | None = None
) -> Callable[[Call], Iterator[Access]]:
    """Make a primitive's callback. `shared_name` names an object that processes share."""
    reads, writes, is_weak, sends, receives = (one in does for one in Does)
    is_far = shared_name is not None

    def accesses(call: Call) -> Iterator[Access]:
        subject = call.argument("self")
        resource = shared_name(subject) if shared_name else call.identity(subject)
        label = f"the {class_name(type(subject))}"
        if reads:
            yield Access(resource, "read", label, Verb.LOOKS_AT, is_weak, is_far)
        if writes:
            yield Access(resource, "write", label, Verb.CALLS, is_weak, is_far, call.name)
        if sends:
            yield Access(resource, "send", label, Verb.PLAIN, is_weak, is_far)
        if receives:
            call.on_return(Access(resource, "receive"))

    return accesses
