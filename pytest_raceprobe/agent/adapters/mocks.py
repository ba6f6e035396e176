"""Makes a call on a mock, a look at its calls, and a patch one operation each."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_raceprobe.agent.accesses.calls import Call
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.trace import Access, Verb
from pytest_raceprobe.system.attributes import stored

# The standard library's, and its backport.
_MODULES = ("unittest.mock", "mock.mock")
_MOST_PARENTS = 4


def install(host: Host) -> None:
    for module in _MODULES:
        host.primitive(module, "CallableMixin.__call__", _call, optional=module == "mock.mock")
        # Every assert method reads the calls through this.
        host.primitive(module, "_delegating_property.<locals>._get", _look, optional=True)
        for path in ("_patch.__enter__", "_patch.__exit__"):
            host.primitive(module, path, _patch, optional=module == "mock.mock")
        host.plumbing(module)


def _label(mock: object) -> str:
    name = stored(mock, "_mock_name") or stored(mock, "_mock_new_name")
    return f"the mock {name}" if type(name) is str and name.isidentifier() else "the mock"


def _call(call: Call) -> Iterator[Access]:
    """A mock's parents list its calls too, though few tests look there."""
    mock = call.argument("self")
    for parents in range(_MOST_PARENTS):
        if mock is not None:
            resource = (call.identity(mock), "calls")
            yield Access(resource, "write", _label(mock), Verb.CALLS_MOCK, is_weak=parents > 0)
            mock = stored(mock, "_mock_new_parent")


def _look(call: Call) -> Iterator[Access]:
    mock = call.argument("self")
    yield Access((call.identity(mock), "calls"), "read", _label(mock), Verb.LOOKS_AT)


def _patch(call: Call) -> Iterator[Access]:
    if type(name := stored(call.argument("self"), "attribute")) is str:
        yield call.replaces(name)._replace(
            verb=Verb.RESTORES if call.name == "__exit__" else Verb.PATCHES
        )
