"""Lines up each rank's collectives, and names the first place where they disagree."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pytest_raceprobe.agent.adapters.torch.groups import SAME_SHAPE_OPS
from pytest_raceprobe.diagnose.evidence import Evidence
from pytest_raceprobe.report.model import Collective

_SHOWN_BEFORE, _SHOWN_AFTER = 3, 4
_AUTOGRAD = "autograd"


class Disagreement(NamedTuple):
    """The first turn at which the ranks of a group did different things."""

    key: tuple[str, ...] | None  # equal for one bug; None where the stacks say more
    summary: str
    detail: str


class Lineup(NamedTuple):
    """The collectives worth showing, and where they disagree."""

    shown: tuple[Collective, ...] = ()
    disagreement: Disagreement | None = None


def _entries(dumps: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    for dump in dumps:
        try:
            yield from json.loads(dump).get("entries", ())
        except ValueError:
            continue


def _members(dumps: Sequence[bytes], group: str) -> set[int]:
    for dump in dumps:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if ranks := json.loads(json.loads(dump)["pg_config"][group]["ranks"]):
                return set(ranks)
    return set()


class _GroupId(NamedTuple):
    """One process group, as all its ranks know it."""

    name: str
    backend: str
    generation: int  # a process that destroys its group and makes another uses the name again


def _issued(evidence: Evidence, pid: int, since_ns: int) -> Iterator[tuple[_GroupId, Collective]]:
    rank, dumps = evidence.flight_records[pid]
    generations: dict[tuple[str, str], list[object]] = {}
    for entry in _entries(dumps):
        if entry.get("is_p2p") or entry.get("time_created_ns", since_ns) < since_ns:
            continue
        backend, _, op = entry["profiling_name"].partition(":")
        if op == "coalesced":
            continue  # NCCL's summary of a batch, under the number of an op that has its own entry
        name, description = entry["process_group"]
        instances = generations.setdefault((name, backend), [])
        if entry.get("pg_id") not in instances:
            instances.append(entry.get("pg_id"))
        generation = instances.index(entry.get("pg_id"))
        label = "default" if description == "default_pg" else name
        label += "" if backend == "gloo" else f" ({backend})"
        label += f" #{generation + 1}" if generation else ""
        thread = evidence.threads.get((pid, int(entry.get("thread_id") or 0)), "")
        # A child that the test started itself may have any name.
        thread = thread.replace(evidence.processes[pid].name, f"rank{rank}", 1)
        if entry.get("thread_name", "").startswith("pt_autograd"):
            thread = f"rank{rank}/{_AUTOGRAD}"
        shapes = ", ".join(
            f"{dtype.lower()}{size}"
            for size, dtype in zip(entry["input_sizes"], entry["input_dtypes"], strict=False)
        )
        # NCCL retires one only when its watchdog next looks.
        finished = entry.get("state") == "completed" or bool(entry.get("retired"))
        position = entry["collective_seq_id"]
        collective = Collective(rank, label, position, op, shapes, thread, finished)
        yield _GroupId(name, backend, generation), collective


def line_up(evidence: Evidence, since_ns: int) -> Lineup:
    """`since_ns` leaves out what a kept rank, or a forked one's parent, did before this trial."""
    # A test may start one set of ranks after another, each with a default group of its own.
    latest = {
        evidence.flight_records[pid][0]: pid
        for pid in sorted(evidence.flight_records, key=lambda pid: evidence.processes[pid].began)
        if not _is_replaced(evidence, pid)
    }
    if (aborted := _shapes_before_abort(evidence)) is not None:
        return aborted
    groups: dict[_GroupId, list[Collective]] = {}
    members: dict[_GroupId, set[int]] = {}
    for pid in latest.values():
        for group, collective in _issued(evidence, pid, since_ns):
            groups.setdefault(group, []).append(collective)
            if group not in members:
                listed = _members(evidence.flight_records[pid][1], group.name)
                # Of a rank that crashed or holds the GIL, nothing is known: it isn't absent.
                members[group] = set(latest) if group.name == "0" else listed & set(latest)
    found = [compare(issued, members[group]) for group, issued in groups.items()]
    disagreements = [lineup.disagreement for lineup in found if lineup.disagreement]
    return Lineup(
        tuple(collective for lineup in found for collective in lineup.shown),
        min(disagreements, key=lambda one: one.key is None, default=None),
    )


def is_unrecorded(evidence: Evidence) -> bool:
    """Whether ranks with a group were asked for their collectives, and their torch keeps none."""
    # A rank's last dump is our own, which lists only the groups' members.
    return {len(dumps) for _, dumps in evidence.flight_records.values()} == {1}


def _shapes_before_abort(evidence: Evidence) -> Lineup | None:
    """Positions here count only the ops whose shapes must agree."""
    groups: dict[str, dict[int, list[Collective]]] = {}  # and then by pid
    for pid, noted in evidence.shapes.items():
        for rank, call, tensor in () if _is_replaced(evidence, pid) else noted:
            group, _, op = call.rpartition(":")
            calls = groups.setdefault(group, {}).setdefault(pid, [])
            calls.append(Collective(rank, group, len(calls) + 1, op, tensor))
    aborted = [one.pid for one in evidence.incidents if one.name == "SIGABRT" and not one.frames]
    for pid, by_pid in itertools.product(aborted, groups.values()):
        for index in reversed(range(len(by_pid.get(pid, ())))[-_SHOWN_AFTER:]):
            row = [calls[index] for calls in by_pid.values() if len(calls) > index]
            row.sort(key=lambda one: one.rank)
            if len({one.op for one in row}) == 1 and (found := _crossing(row, row)):
                return Lineup(tuple(row), found)
    return None


def _is_replaced(evidence: Evidence, pid: int) -> bool:
    """It had ended before the last process that made a group began."""
    began = [evidence.processes[one].began for one in (*evidence.answered, pid)]
    return evidence.ended.get(pid, math.inf) < max(began)


def compare(issued: Sequence[Collective], members: set[int]) -> Lineup:
    """Of one group. Flight Recorder keeps only the latest, so ranks may start at any position."""
    rows: dict[int, dict[int, Collective]] = {}
    latest = dict.fromkeys(members, 0)
    for collective in sorted(issued, key=lambda one: (one.position, one.rank)):
        rows.setdefault(collective.position, {})[collective.rank] = collective
        latest[collective.rank] = collective.position
    disagreement = None
    for position, row in rows.items():
        absent = sorted(rank for rank, last in latest.items() if last < position)
        disagreement = _crossing(list(row.values()), issued) or _absence(row, absent)
        if disagreement:
            break
    first = position - _SHOWN_BEFORE - (0 if disagreement else _SHOWN_AFTER)
    near = (one for one in issued if first <= one.position <= position + _SHOWN_AFTER)
    return Lineup(tuple(near), disagreement)


def _role(collective: Collective) -> str:
    return collective.thread.partition("/")[2]


def _crossing(row: Sequence[Collective], issued: Sequence[Collective]) -> Disagreement | None:
    one = row[0]
    where = f"collective {one.position} of group {one.group}"
    for other in row[1:]:
        ops = " and ".join(sorted({one.op, other.op}))
        shapes_differ = one.shapes != other.shapes and one.op in SAME_SHAPE_OPS
        if one.op == other.op and not shapes_differ and not _swapped_threads(one, other, issued):
            continue
        detail = f"{where}: {_describe(one)}, but {_describe(other)}"
        if _swapped_threads(one, other, issued):
            return Disagreement(
                ("threads", one.group, *sorted({_role(one), _role(other)})),
                f"two threads on one process group: {ops} crossed",
                f"{detail}. Nothing orders two threads' collectives: give one of them a group "
                "of its own (dist.new_group)",
            )
        if one.op != other.op:
            swapped = any(
                later.rank == one.rank and later.position > one.position and later.op == other.op
                for later in issued
            )
            what = (
                "in a different order" if swapped else "as different ops, or in a different order"
            )
            summary = f"ranks issued {ops} at the same turn"
            return Disagreement(("ops", ops), summary, f"{detail}: they were issued {what}")
        return Disagreement(("shapes", ops), f"ranks gave {ops} different shapes", detail)
    return None


def _swapped_threads(one: Collective, other: Collective, issued: Sequence[Collective]) -> bool:
    """Ranks may each use another thread. It's a fault when a rank has two at work on the group."""
    if _role(one) == _role(other):
        return False
    if _AUTOGRAD in (_role(one), _role(other)):
        # Autograd's thread works while the one that called backward() waits for it.
        ranks = (one.rank, other.rank)
        return len({_role(each) for each in issued if each.rank in ranks} - {_AUTOGRAD}) > 1
    if one.op != other.op:
        return True
    return any(
        each.rank == one.rank and each.position >= one.position and _role(each) == _role(other)
        for each in issued
    )


def _describe(collective: Collective) -> str:
    shapes = f"({collective.shapes})" if collective.shapes else ""
    thread = f" from {collective.thread}" if collective.thread else ""
    return f"rank{collective.rank} issued {collective.op}{shapes}{thread}"


def _absence(row: dict[int, Collective], absent: Sequence[int]) -> Disagreement | None:
    if not absent:
        return None
    one = next(iter(row.values()))
    missing = ", ".join(f"rank{rank}" for rank in absent)
    summary = f"{missing} never arrived at {one.op}"
    detail = f"collective {one.position} of group {one.group}: {_describe(one)}, but {summary}"
    return Disagreement(None, summary, detail)
