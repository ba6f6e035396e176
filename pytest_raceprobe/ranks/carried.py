"""What pytest's process has set for a test, and each rank sets again before it runs the test."""

import contextlib
import logging
import multiprocessing
import pickle
import random
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from pytest_raceprobe.agent.adapters import generators
from pytest_raceprobe.processes.carrying import flat_warnings, switches
from pytest_raceprobe.system.patches import Patches

_ROOT = ""


class Baseline(NamedTuple):
    """How the process stood once the tests were imported. A rank's own imports do as much."""

    log_levels: Mapping[str, int]
    threads: int | None
    seeded: Collection[str]  # generators, by their modules

    @classmethod
    def take(cls) -> "Baseline":
        seeded = set(generators.save()) - set(generators.left_to_chance())
        return cls(_log_levels(), switches.read_all().get(switches.THREADS), seeded)


class Carried(NamedTuple):
    """Values of torch and NumPy are kept pickled, so that a rank imports neither for them."""

    filters: Sequence[flat_warnings.FlatFilter] | None = None
    switches: Mapping[str, bytes] = {}
    log_levels: Mapping[str, int] = {}
    levels_from_imports: Collection[str] = ()  # a rank's own imports may set these otherwise
    logging_disabled: int = logging.NOTSET
    seeds: Mapping[str, bytes] = {}  # the states of the generators that were seeded
    seeded_by_imports: Collection[str] = ()
    start_method: str | None = None  # the default, if the program has chosen one

    @classmethod
    def take(cls, baseline: Baseline, seeds: Mapping[str, Any]) -> "Carried":
        values, levels = switches.read_all(), _log_levels()
        if baseline.threads in (None, values.get(switches.THREADS)):
            values.pop(switches.THREADS, None)  # a rank has one, unless the test wants otherwise
        return cls(
            flat_warnings.flat_filters(),
            _pickled(values),
            dict.fromkeys(baseline.log_levels, logging.NOTSET) | levels,
            {name for name, _ in levels.items() & baseline.log_levels.items()},
            logging.root.manager.disable,
            _pickled(seeds),
            baseline.seeded,
            multiprocessing.get_start_method(allow_none=True),
        )

    def since(self, earlier: "Carried") -> "Carried":
        """For a rank that is kept, whose initializer may have set some of this otherwise."""
        return self._replace(
            filters=None if self.filters == earlier.filters else self.filters,
            switches=dict(self.switches.items() - earlier.switches.items()),
            log_levels=dict(self.log_levels.items() - earlier.log_levels.items()),
        )

    def apply(self, *, is_fork: bool) -> None:
        if self.filters is not None:
            flat_warnings.use_filters(self.filters)
        self._set_log_levels()
        _waiting.undo()
        for name, value in self.switches.items():
            # A fork hangs in its first large op if it uses OpenMP threads, as its parent has.
            if not (is_fork and name == switches.THREADS):
                _waiting.when_imported(switches.SWITCHES[name].module, partial(_set, name, value))
        for module, state in self.seeds.items():
            _waiting.when_imported(module, partial(_restore, module, state))

    def _set_log_levels(self) -> None:
        known = logging.root.manager.loggerDict
        for name, level in self.log_levels.items():
            logger = logging.root if name == _ROOT else known.get(name)
            unset = logging.WARNING if name == _ROOT else logging.NOTSET
            if name not in self.levels_from_imports or getattr(logger, "level", None) == unset:
                logging.getLogger(name).setLevel(level)
        if self.logging_disabled:
            logging.disable(self.logging_disabled)

    def draw_apart(self) -> None:
        """In a fork of pytest. Only `random` has been seeded anew, by the trial's seed if any."""
        source = random.Random()
        source.setstate(random.getstate())
        shared = set(generators.GENERATORS) - {"random", *self.seeded_by_imports}
        generators.seed(source.randrange(generators.SEEDS), shared)


_waiting = Patches()


def _log_levels() -> dict[str, int]:
    loggers = [(_ROOT, logging.root), *logging.root.manager.loggerDict.items()]
    return {name: level for name, logger in loggers if (level := getattr(logger, "level", 0))}


def _pickled(values: Mapping[str, Any]) -> dict[str, bytes]:
    packed = {}
    for name, value in values.items():
        with contextlib.suppress(pickle.PicklingError, AttributeError):  # a formatter's lambda
            packed[name] = pickle.dumps(value)
    return packed


def _set(name: str, value: bytes, module: object) -> None:
    switches.write(name, pickle.loads(value))


def _restore(name: str, state: bytes, module: object) -> None:
    generators.restore({name: pickle.loads(state)})
    if name == "torch":
        torch = sys.modules[name]
        torch.cuda.manual_seed_all(torch.initial_seed())  # which waits until CUDA is used
