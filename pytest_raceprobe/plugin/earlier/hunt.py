"""The experiments that find the fewest earlier tests that bring one failure on, and how they do."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import pytest

from pytest_raceprobe.config.settings import PINNED_TRIALS, Settings
from pytest_raceprobe.experiment.budget import Budget, OutOfTime
from pytest_raceprobe.experiment.compare import Answer, Arm, compare, passes_to_beat
from pytest_raceprobe.experiment.shrink import fewest
from pytest_raceprobe.explain.confirm import LEAST_RUNS
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plugin.earlier.elsewhere import StoppedIn, Visit
from pytest_raceprobe.plugin.worker.watch import Leftover, Watch
from pytest_raceprobe.report.model import Counts, Entry, Finding
from pytest_raceprobe.system.clock import now

# A module among them is only imported.
Tests = Sequence[pytest.Item | pytest.Module]

_FIRST_TRIALS, _FIRST_SECONDS = 100, 10.0  # for a failure whose rate isn't known yet
_LEAST_TRIALS, _LEAST_SECONDS = 3, 1.0
_MOST_TRIED_SINGLY = 20
_MEASURING_SECONDS = 5.0  # for more runs of a replay than it takes to confirm it


class RunAfter(Protocol):
    """Probes the test in another process. Raises OutOfTime."""

    def __call__(
        self,
        earlier: Tests,
        settings: Settings,
        watch: Watch | None = None,
        *,
        afresh: bool = False,
    ) -> Visit: ...


def until_it_fails(settings: Settings, trials: int, seconds: float | None) -> Settings:
    return replace(
        settings, trials=trials, duration=seconds, stop_after=1, explains=False, max_rate=None
    )


def replaying(settings: Settings, token: Token, trials: int) -> Settings:
    """Settings that do what the token's command would, up to its first failure."""
    return replace(
        until_it_fails(settings, trials, None),
        jitter="pinned",
        replay=token,
        pauses=token.pauses,
        timeout=settings.timeout or token.timeout,
        timing="fail" if token.is_timing else settings.timing,
        limits_pauses=False,
        target=None,
    )


def trials_to_miss(seen: Counts) -> int:
    """Return how many trials must pass to show that a failure which came so often has gone."""
    return max(_LEAST_TRIALS, passes_to_beat(seen))


@dataclass
class Hunt:
    """Finds the earlier tests that cause one failure. Partial results survive a timeout."""

    run: RunAfter
    settings: Settings  # with that failure as the target
    afresh: bool = False  # each process is to import only the modules that it's given
    culprits: Tests = ()  # the fewest tests so far after which it has come
    visit: Visit | None = None  # in which it did
    is_narrowed: bool = False
    has_run_out: bool = False
    stopped_in: str = ""  # the earlier test in which it did
    fatal: list[str] = field(default_factory=list)  # tests that ended their process, so left out
    leftovers: Sequence[Leftover] = ()
    new_files: dict[str, str] = field(default_factory=dict)  # the test that made each, in any run
    token: Token | None = None
    confirmed: Counts = field(default_factory=Counts)  # processes that ran the replay
    control: Counts = field(default_factory=Counts)
    tried: list[tuple[Tests, Entry]] = field(default_factory=list)

    def __post_init__(self) -> None:
        seconds = min(_FIRST_SECONDS, self.settings.duration or math.inf)
        self._effort = until_it_fails(self.settings, _FIRST_TRIALS, seconds)
        self._seen = Counts()  # the trials of the processes in which it came

    @property
    def found(self) -> Finding | None:
        return self.visit.found if self.visit else None

    @property
    def blames_imports(self) -> bool:
        return any(isinstance(one, pytest.Module) for one in self.culprits)

    def pursue(self, sequences: Iterable[Tests], guesses: Iterable[Tests]) -> None:
        """Each guess gets one natural trial, before the sequences get a search each."""
        try:
            once = replace(self._effort, trials=1, jitter="off")
            is_guessed = any(self._is_enough(tests, Watch(), once) for tests in guesses)
            if is_guessed or self._bring_on(sequences):
                self._narrow()
                self._explain()
        except OutOfTime as error:
            self.has_run_out = True
            self.stopped_in = str(error) if isinstance(error, StoppedIn) else ""

    def _comes(
        self, earlier: Tests, watch: Watch | None = None, effort: Settings | None = None
    ) -> Visit:
        visit = self.run(earlier, effort or self._effort, watch, afresh=self.afresh)
        self.new_files |= visit.left.new_files
        if visit.found:
            self._seen = Counts(self._seen.trials + visit.entry.trials, self._seen.failures + 1)
            if self.visit is not None:
                self._learn_effort(visit.entry)
        return visit

    def _learn_effort(self, entry: Entry) -> None:
        """Give each step the trials that it takes to miss the failure. They fall as it recurs."""
        trials = trials_to_miss(self._seen)
        seconds = max(_LEAST_SECONDS, 2 * trials * entry.seconds / max(1, entry.trials))
        self._effort = replace(self._effort, trials=trials, duration=seconds)

    def _is_enough(
        self, earlier: Tests, watch: Watch | None = None, effort: Settings | None = None
    ) -> bool:
        visit = self._comes(earlier, watch, effort)
        if visit.found:
            self.culprits, self.visit = earlier, visit
        return visit.found is not None

    def _bring_on(self, sequences: Iterable[Tests]) -> bool:
        """Try each sequence, then singly its tests that left anything, which others may undo."""
        untidy: dict[pytest.Item | pytest.Module, None] = {}
        for sequence in sequences:
            earlier, visit = self._survive(sequence)
            self.tried.append((earlier, visit.entry))
            if visit.found:
                self.culprits, self.visit = earlier, visit
                return True
            new = [one for one in self._likeliest(earlier, visit) if one not in untidy]
            untidy |= dict.fromkeys(new)
            singly = new[:_MOST_TRIED_SINGLY] if len(earlier) > 1 else []
            if any(self._is_enough([one]) for one in singly):
                return True
        return False

    def _survive(self, sequence: Tests) -> tuple[Tests, Visit]:
        """Run a sequence to its end, without any test that crashes or exits on the way."""
        while True:
            earlier = [one for one in sequence if one.nodeid not in self.fatal]
            visit = self._comes(earlier, Watch())
            if visit.left.running not in [one.nodeid for one in earlier]:
                return earlier, visit
            self.fatal.append(visit.left.running)

    def _narrow(self) -> None:
        assert self.visit is not None
        entry = self.visit.entry
        self._learn_effort(entry)
        if entry.trials == 1:  # the first is natural
            self._effort = replace(self._effort, jitter="off")
        likeliest = self._likeliest(self.culprits, self.visit)
        untidy = [one for one in self.culprits if one.nodeid in self.visit.left.untidy]
        trials = max(PINNED_TRIALS, self._effort.trials or 0)
        control = self.run((), replace(self._effort, trials=trials), afresh=self.afresh)
        self.control = Counts(control.entry.trials, control.entry.failures if control.found else 0)
        if control.found:
            self.culprits, self.visit = (), control
        for guess in (likeliest[:1], untidy):
            if 0 < len(guess) < len(self.culprits):
                self._is_enough(guess)
        fewest(self.culprits, self._is_enough)
        self.is_narrowed = True

    def _likeliest(self, earlier: Tests, visit: Visit) -> Tests:
        """Rank the tests that left anything: first if the failure mentions it, or few touch it."""
        untidy, found = visit.left.untidy, visit.found
        said = set(re.findall(r"\w+", f"{found.traceback} {found.message}" if found else ""))
        changers = Counter(name for names in untidy.values() for name in names)

        def rank(name: str) -> tuple[bool, int]:
            return said.isdisjoint(re.findall(r"\w+", name)[-1:]), changers[name]

        tests = [one for one in reversed(earlier) if one.nodeid in untidy]
        return sorted(tests, key=lambda test: min(map(rank, untidy[test.nodeid])))

    def _explain(self) -> None:
        self.token = self._plain_token()
        watch = self._blame() if self.culprits and not self.blames_imports else None
        is_plain = self._effort.jitter == "off"
        settings = replace(self._effort, explains=not is_plain, duration=None)
        if watch or not is_plain:
            visit = self._comes(self.culprits, watch, settings)
            placed = {one.name: one for one in visit.left.leftovers}
            self.leftovers = [placed.get(one.name, one) for one in self.leftovers]
            self.visit = visit if visit.found else self.visit
        self._confirm()

    def _plain_token(self) -> Token:
        assert self.visit is not None
        after = tuple(one.nodeid for one in self.culprits)
        schedule = Schedule(records="nothing")
        return Token(
            self.visit.entry.nodeid, schedule, None, self.settings.isolate is True, after=after
        )

    def _blame(self) -> Watch | None:
        """Find the fewest leftovers with which it still fails, and return how to see them."""
        for watch in (Watch("own"), Watch("libraries")):
            leftovers = list(self._comes(self.culprits, watch).left.leftovers)
            # Most of what changes in libraries is their own caches.
            patches = [one for one in leftovers if one.kind == "patch" and watch.scope != "own"]
            for suspects in filter(None, (patches, leftovers)):
                fails_with = partial(self._fails_undoing_the_rest, watch, suspects)
                if not fails_with([]):
                    self.leftovers = fewest(suspects, fails_with)
                    return replace(watch, trace=frozenset(one.part for one in self.leftovers))
        return None

    def _fails_undoing_the_rest(
        self, watch: Watch, suspects: list[Leftover], kept: list[Leftover]
    ) -> bool:
        undo = frozenset(one.name for one in suspects) - {one.name for one in kept}
        visit = self._comes(self.culprits, replace(watch, undo=undo))
        # With all undone it has to pass: that may also have broken it in some other way.
        is_clean = visit.entry.trials > 0 and not visit.entry.failures
        return visit.found is not None or not (kept or is_clean)

    def _confirm(self) -> None:
        """Count the processes in which the replay fails. Without its tests, it must not."""
        assert self.token is not None
        assert self.found is not None
        if (replay := self.found.confirmed) is not None:
            self.token = replace(Token.decode(replay.token), after=self.token.after)
        elif self.found.kind == "hang" and self.found.schedule:
            self.token = replace(self.token, timeout=Token.decode(self.found.schedule).timeout)
        settings = replace(
            replaying(self.settings, self.token, PINNED_TRIALS), target=self.settings.target
        )
        if replay is not None and self.culprits:
            control = self.run((), settings, afresh=self.afresh)
            self.control = Counts(control.entry.trials, control.entry.failures)
            if control.found:  # the search was merely luckier after them
                self.culprits, self.leftovers = (), ()
                self.token = replace(self.token, after=())
        self._replay_afresh(settings, is_plain=replay is None)

    def _replay_afresh(self, settings: Settings, *, is_plain: bool) -> None:
        """Compare processes that run the earlier tests with processes that don't."""
        trials = trials_to_miss(self._seen) if is_plain else _LEAST_TRIALS
        settings = replace(settings, trials=trials)
        # The first is what a user will run, and forks stand in for the rest.
        after: Arm = Arm(
            lambda: self.run(self.culprits, settings, afresh=self.afresh or not after.trials).found
        )
        alone = Arm(lambda: self.run((), settings, afresh=self.afresh).found)
        alone.trials = 0 if self.control.failures else self.control.trials // trials
        quick = Budget(now).part(most=_MEASURING_SECONDS)
        if self.culprits:
            answer = compare(
                after, alone, Budget(now), unless=lambda: after.passes > after.failures
            )
            if answer is not Answer.MORE:
                self.has_run_out = after.passes <= after.failures and answer is Answer.UNDECIDED
                return
        elif not after.run():
            return
        self.confirmed = Counts(after.trials, after.failures)
        while after.trials < LEAST_RUNS and (after.trials < 2 or after.passes or quick.allows()):
            after.run()
            self.confirmed = Counts(after.trials, after.failures)
