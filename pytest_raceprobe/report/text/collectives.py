"""Lays each rank's last collectives side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from pytest_raceprobe.report.model import Collective

# In the others, such as scatter, only one rank has the inputs, or each has its own sizes.
SAME_SHAPE_OPS = ("all_gather", "all_reduce", "allreduce", "broadcast", "reduce")


@dataclass(frozen=True)
class Row:
    """What each column's ranks issued at one position."""

    position: int
    cells: tuple[str, ...]
    differs: bool


@dataclass(frozen=True)
class Table:
    """One process group. Ranks that issued the same collectives share a column."""

    group: str
    columns: tuple[str, ...]
    rows: tuple[Row, ...]


def side_by_side(collectives: Sequence[Collective]) -> list[Table]:
    groups: dict[str, dict[int, dict[int, Collective]]] = {}
    for call in sorted(collectives, key=lambda call: call.rank):
        groups.setdefault(call.group, {}).setdefault(call.rank, {})[call.position] = call
    return [_table(group, by_rank) for group, by_rank in groups.items()]


def _table(group: str, by_rank: dict[int, dict[int, Collective]]) -> Table:
    positions = sorted({position for calls in by_rank.values() for position in calls})
    columns: dict[tuple[str, ...], list[int]] = {}
    for rank, calls in by_rank.items():
        columns.setdefault(tuple(_cell(calls, p) for p in positions), []).append(rank)
    rows = []
    for index, position in enumerate(positions):
        issued = {
            _must_match(calls[position]) if position in calls else None
            for calls in by_rank.values()
            if position >= min(calls)  # what came earlier wasn't kept
        }
        rows.append(Row(position, tuple(cells[index] for cells in columns), len(issued) > 1))
    return Table(group, tuple(map(_rank_names, columns.values())), tuple(rows))


def _must_match(call: Collective) -> tuple[str, str]:
    return call.op, call.shapes if call.op in SAME_SHAPE_OPS else ""


def _cell(calls: dict[int, Collective], position: int) -> str:
    call = calls.get(position)
    if call is None:
        return "(not issued)" if position > max(calls) else ""
    thread = call.thread.removeprefix(f"rank{call.rank}/")
    in_thread = f"in {thread}" if thread not in ("", f"rank{call.rank}") else ""
    parts = (call.op, call.shapes, in_thread, "" if call.finished else "(unfinished)")
    return " ".join(filter(None, parts))


def _rank_names(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank{ranks[0]}"
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0])
    ]
    return "ranks " + ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs)
