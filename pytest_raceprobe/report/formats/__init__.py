"""The formats that a report can be written in.

Each is the module of its name in this package, which is imported when it's first used and has
`render(runs, baseline) -> str`. `runs` are whole runs, oldest first, and `baseline` may be None.
"""

import importlib
from collections.abc import Callable
from typing import NamedTuple


class Format(NamedTuple):
    """A format's registration."""

    help: str
    # If set, the text is appended to a file that stays within this many bytes, and `render`
    # takes a third argument: the bytes that are left.
    appends_up_to: int | None = None


FORMATS = {
    "json": Format("write the latest run's data"),
    "html": Format("write one self-contained page"),
    # GitHub drops a larger step summary whole.
    "markdown": Format("append a GitHub step summary", appends_up_to=2**20),
    "github": Format("write each finding as an annotation for GitHub Actions"),
}


def renderer(name: str) -> Callable[..., str]:
    render: Callable[..., str] = importlib.import_module(f"{__name__}.{name}").render
    return render
