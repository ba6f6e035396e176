"""Brings a new interpreter into the trial that started it. Any Python may run this file."""

import os
import sys


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if os.environ.pop("RACEPROBE_HASH_SEED", None):  # as in agent/conditions/hash_seed.py
        os.environ.pop("PYTHONHASHSEED", None)
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401 - the one we hid
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        address = os.environ.get("RACEPROBE_TRIAL")
        if address and sys.version_info[:2] >= (3, 11) and not _is_from_multiprocessing():
            _join(os.path.dirname(os.path.dirname(here)), address)


def _is_from_multiprocessing() -> bool:
    """Its children join as they unpickle their Process; its servers belong to no trial."""
    helpers = ("spawn import spawn_main", "forkserver import main", "resource_tracker import main")
    return any(
        "from multiprocessing." + helper in word for word in sys.orig_argv for helper in helpers
    )


def _join(package: str, address: str) -> None:
    # By path: this may be the interpreter of another environment.
    sys.path.insert(0, os.path.dirname(package))
    try:
        __import__("pytest_raceprobe")
    finally:
        del sys.path[0]
    from pytest_raceprobe.agent.probe import join_as_new

    join_as_new(address)


_boot()
