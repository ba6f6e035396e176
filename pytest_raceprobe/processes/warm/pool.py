"""The templates of one pytest process, kept from test to test while they suit."""

import contextlib
import secrets
import weakref
from collections.abc import Iterable, Sequence

from pytest_raceprobe.processes.warm.imports import Imports
from pytest_raceprobe.processes.warm.template import Launch, Template
from pytest_raceprobe.processes.workspace import Workspace

_HASH_SEEDS = 2**32


class Pool:
    """Templates that differ only in their hash seeds."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = weakref.proxy(workspace)
        self.templates: list[Template] = []
        self._early: set[str] = set()

    def fit(self, like: Launch, imports: Imports, seeds: Sequence[int], count: int) -> None:
        """Have at least `count` that suit, with `seeds` among them. They load side by side."""
        # A module that this test's children don't import might change what they do.
        has_extras = not self._early <= {*imports.early, *imports.late}
        self._drop(
            one for one in self.templates if has_extras or not one.is_running or one.objection(like)
        )
        self._early = {*(self._early if self.templates else ()), *imports.early}
        try:
            known = [one.hash_seed for one in self.templates]
            wanted = [seed for seed in seeds if seed not in known]
            while len(known) + len(wanted) < count:
                wanted.append(1 + secrets.randbelow(_HASH_SEEDS - 1))
            for seed in wanted:
                self.templates.append(Template(like, seed, self._workspace.scratch("")))
            with contextlib.ExitStack() as side_by_side:
                for template in self.templates:
                    side_by_side.enter_context(template.loading([*imports.early, *imports.late]))
                    self._workspace.keep(template.pid)
        except BaseException:
            self._drop(self.templates)
            raise

    def make_room(self, keep: int) -> None:
        self._drop(self.templates[keep:])

    def _drop(self, templates: Iterable[Template]) -> None:
        for template in list(templates):
            template.stop()
            self.templates.remove(template)
            self._workspace.release(template.pid)


_pools: weakref.WeakKeyDictionary[Workspace, Pool] = weakref.WeakKeyDictionary()


def pool_of(workspace: Workspace) -> Pool:
    if workspace not in _pools:
        _pools[workspace] = Pool(workspace)
    return _pools[workspace]
