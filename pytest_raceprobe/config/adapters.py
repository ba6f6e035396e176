"""Lists the adapters that other packages offer, so that no process under test has to look."""

import functools
import importlib.metadata
import importlib.util

GROUP = "raceprobe.adapters"


@functools.cache
def installed() -> tuple[tuple[str, str, str], ...]:
    """Give each one's name, the module whose import it waits for, and its function."""
    points = importlib.metadata.entry_points(group=GROUP)
    return tuple((one.name, _library(one.name), one.value) for one in points)


def _library(name: str) -> str:
    """One that isn't named for a module is installed at once."""
    try:
        return name if name.isidentifier() and importlib.util.find_spec(name) else ""
    except ValueError:
        return ""  # it's imported, but has no spec
