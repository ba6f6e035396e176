"""Keeps the interpreters from which one test's own children start warm.

The first trial that starts such children is always cold: it shows what they import.
"""

import os
import secrets
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from pytest_raceprobe.processes.warm import fork_server, imports
from pytest_raceprobe.processes.warm.launching import Offer, Started
from pytest_raceprobe.processes.warm.pool import pool_of
from pytest_raceprobe.processes.warm.template import HASH_SEED, Launch
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system.clock import now

# Two load side by side on any machine, and give two ranks different seeds. Each holds a torch.
_FEWEST_TEMPLATES, _MOST_TEMPLATES = 2, 4
# Another is added once warm trials have run for this many times what the last took to load.
_PAYBACK = 10
_MOST_REASONS = 3
_IGNORES_ENVIRONMENT = {"-E", "-I"}


class WarmStarts:
    """One test's templates for `spawn`, and its second server for `forkserver`."""

    def __init__(self, workspace: Workspace, own_files: Collection[str], *, is_on: bool) -> None:
        self._own_files, self._pool = own_files, pool_of(workspace)
        self.is_on = is_on and sys.platform == "linux"
        self._logs = workspace.scratch(f"imports-{secrets.token_hex(8)}-")
        self._watched = {"spawn", "forkserver", "fork"}
        self._launches: list[Launch] = []
        self._imports: imports.Imports | None = None
        self._server_modules: list[str] = []
        # The parts of torch that forked children load on first use, as an optimizer does dynamo.
        self.imported_by_forks: list[str] = []
        self._is_loaded = False
        self._trouble: str | None = None
        self._seconds_to_growth = 0.0
        self._missed: list[int] = []  # hash seeds that a schedule asked for, and no template had
        self._reasons: set[str] = set()

    def give_up(self) -> None:
        """Start all later children cold."""
        self._pool.make_room(0)
        self.is_on = False

    @property
    def _all_reasons(self) -> list[str]:
        return sorted({*self._reasons, *filter(None, [self._trouble])})[:_MOST_REASONS]

    def notes(self) -> list[str]:
        return [f"a child was started cold: {reason}" for reason in self._all_reasons]

    def why_cold(self) -> str:
        """For a test none of whose children has started warm."""
        if sys.platform != "linux":
            return "warm starts need Linux"
        if self._imports is None and not self._server_modules:
            return "the test itself starts no spawn or forkserver child"
        if not self.is_on:
            return "a failure came only with warm children"
        return next(iter(self._all_reasons), "only its first trial started any, and that is cold")

    def offer(self, *, warm: bool) -> Offer | None:
        """Get ready for one trial, which takes about as long as a cold start the first time."""
        if not self.is_on:
            return None
        offer = Offer(self._logs, frozenset(self._watched))
        if warm and self._server_modules:
            offer = replace(offer, server=fork_server.ready(self._server_modules, os.environ))
        if warm and self._imports is not None and self._trouble is None:
            self._load_templates(self._imports)
            offer = replace(offer, templates=self._pool.templates[:])
        return offer

    def learn(self, started: Started, seconds: float, *, has_failed: bool) -> None:
        """Take in how a trial's children were started."""
        self._seconds_to_growth -= seconds if started.warm else 0.0
        self._missed += started.missed_seeds
        self._reasons |= started.reasons
        self._trouble = self._trouble or started.trouble
        if started.spawned:
            self._watched.discard("spawn")
            self._launches = list(started.spawned.values())
            self._imports = imports.read_logs(started.spawned, self._own_files)
            if any(_IGNORES_ENVIRONMENT & set(one.interpreter) for one in self._launches):
                self._trouble = "under -E or -I a template can't be given a hash seed"
        if not has_failed:
            # Templates take the first children's seeds, which is of use only if those failed.
            self._launches = [replace(one, our_hash_seed=None) for one in self._launches]
        if started.served:
            self._watched.discard("forkserver")
            seen = imports.read_logs(started.served, self._own_files)
            names = (*started.server_preload, *seen.early, *seen.late)
            self._server_modules = [name for name in names if name != "__main__"]
        if "fork" in self._watched:
            self._watched.discard("fork")
            self.imported_by_forks = imports.read_logs([f"{self._logs}forks"], ()).late

    def _load_templates(self, wanted: imports.Imports) -> None:
        launches = self._launches
        seeds = list(dict.fromkeys(one.hash_seed for one in launches if one.hash_seed is not None))
        count = len(self._pool.templates) + (self._seconds_to_growth < 0) if self._is_loaded else 0
        count = min(max(count, len(launches), _FEWEST_TEMPLATES), _MOST_TEMPLATES)
        if seeds and HASH_SEED in os.environ:  # the user's choice, for every child
            count = 1
        # Seeds that are asked for again are being confirmed, which takes many runs.
        again = [seed for seed, misses in Counter(self._missed).items() if misses > 1]
        if 0 < len(again) <= _MOST_TEMPLATES:
            self._missed.clear()
            self._pool.make_room(_MOST_TEMPLATES - len(again))
            seeds, count = again, len(self._pool.templates) + len(again)
        elif self._is_loaded and count <= len(self._pool.templates):
            return
        began = now()
        try:
            self._pool.fit(launches[0], wanted, seeds[:count], count)
        except OSError as error:
            self._trouble = f"no template could be started ({error})"
        self._is_loaded = True
        self._seconds_to_growth = _PAYBACK * (now() - began)
