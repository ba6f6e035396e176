"""The one module that our forkserver is told to preload. Importing it preloads the rest."""

import json
import os
import sys

from pytest_raceprobe.processes.warm.preload import preload

VARIABLE = "RACEPROBE_PRELOAD"


def _boot(names: list[str], path: list[str], answer: str) -> None:
    sys.path[:] = path
    read = sorted(preload(names))
    with open(f"{answer}.part", "w") as file:
        json.dump(read, file)
    os.rename(f"{answer}.part", answer)


if VARIABLE in os.environ:
    _boot(*json.loads(os.environ.pop(VARIABLE)))
