"""Turns the lists in a `ranks` marker into parameters of the test."""

import itertools
from typing import Any

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.ranks.settings import GRID, RankSettings, read_marker

_PARAMETER = "_raceprobe_ranks"


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    try:
        given = read_marker(marker.args, marker.kwargs)
    except UsageError:
        return  # the test itself will fail with it, and the others in its file still run
    axes = {name: given[name] for name in GRID if isinstance(given.get(name), list)}
    if axes:
        cells = [dict(zip(axes, cell, strict=True)) for cell in itertools.product(*axes.values())]
        metafunc.fixturenames.append(_PARAMETER)
        metafunc.parametrize(_PARAMETER, cells, ids=[_cell_id(cell) for cell in cells])


def _cell_id(cell: dict[str, Any]) -> str:
    return "-".join(
        f"{value}ranks" if name == "world_size" else value or "nobackend"
        for name, value in cell.items()
    )


def rank_settings(item: pytest.Item) -> RankSettings:
    marker = item.get_closest_marker("ranks")
    given = read_marker(marker.args, marker.kwargs) if marker else {}
    cell = getattr(getattr(item, "callspec", None), "params", {}).get(_PARAMETER, {})
    for name in GRID:
        if isinstance(given.get(name), list):
            if name not in cell:
                raise UsageError(
                    f"ranks({name}=[...]) can't parametrize this test: pytest parametrizes "
                    "neither a unittest.TestCase nor a marker added later. Give it one value"
                )
            given[name] = cell[name]
    return RankSettings(**given, names_start_method="start_method" in given)
