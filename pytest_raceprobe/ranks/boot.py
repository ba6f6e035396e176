"""The one module that our forkserver is told to preload. Importing it preloads the rest."""

import json
import os

from pytest_raceprobe.ranks.preload import preload

VARIABLE = "RACEPROBE_PRELOAD"

if VARIABLE in os.environ:
    preload(*json.loads(os.environ.pop(VARIABLE)))
