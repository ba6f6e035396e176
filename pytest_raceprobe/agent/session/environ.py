"""The environment variables that bring a new interpreter into a trial."""

from __future__ import annotations

import os as shared_os

from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping
    from typing import Any

    from pytest_raceprobe.model.address import Address

VARIABLE = "RACEPROBE_TRIAL"
NAMES = (VARIABLE, "PYTHONPATH")  # all that `mark` sets
# For a pytest that is another's rank: the id of the one test that it's to run.
ONLY_TEST = "RACEPROBE_ONLY_TEST"
BOOT_DIR = os.path.join(os.path.dirname(os.path.dirname(__file__)), "boot")


def rank() -> str:
    """Return this process's rank as a launcher tells it. Some set only the second of these."""
    return shared_os.environ.get("RANK") or shared_os.environ.get("LOCAL_RANK", "")


def mark(env: MutableMapping[str, str], address: Address) -> None:
    unmark(env)
    env[VARIABLE] = str(address)
    path = env.get("PYTHONPATH")
    env["PYTHONPATH"] = f"{BOOT_DIR}{os.pathsep}{path}" if path else BOOT_DIR


def unmark(env: MutableMapping[str, str]) -> None:
    if env.pop(VARIABLE, None) is None:
        return
    folders = env.get("PYTHONPATH", "").split(os.pathsep)
    if folders == [BOOT_DIR]:
        del env["PYTHONPATH"]
    elif BOOT_DIR in folders:
        env["PYTHONPATH"] = os.pathsep.join(folder for folder in folders if folder != BOOT_DIR)


def for_child(env: Mapping[Any, Any] | None, address: Address) -> dict[str, str]:
    given = shared_os.environ if env is None else env
    child = {os.fsdecode(key): os.fsdecode(value) for key, value in given.items()}
    mark(child, address)
    return child
