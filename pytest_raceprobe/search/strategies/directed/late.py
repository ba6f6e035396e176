"""Makes an actor just too late for a sleep or a limit that counts on it.

What follows a timeout, such as a cancel or a retry, then races with that actor too. The delays are
aimed as in TSVD (Li et al., SOSP 2019), at what a survey saw.
"""

from collections import Counter
from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search import orders, timers
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy
from pytest_raceprobe.search.timers import Chance

_MOST_CHANCES = 200
# The survey's pace isn't quite another trial's, and the other actor needs time to go on.
_MARGIN, _LEAST_MARGIN_SECONDS = 1.2, 0.03
# Half of all flaky tests lose a timer of their own, so the first few of those come in a row.
_EAGER_TRIALS, _EAGER_SHARE = 6, 20.0
_ACTOR_TRIED = 0.7  # what is left of a chance's worth after each trial of its actor
_RETRY = 0.5  # likewise, after it has missed its limit


class Late(Strategy):
    """Tries each chance, the likeliest first. If its limit doesn't run out, it has one more try."""

    name, share = "late", 5.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._chances: dict[object, Chance | None] = {}  # None once tried
        self._keys: set[str] = set()  # of the timers that have been seen
        self._own_tries = 0
        self._latest: tuple[object, Chance, Pause] | None = None
        self._tries: Counter[str] = Counter()

    def observe(self, lesson: Lesson) -> None:
        trace, most = lesson.attempt.trace, self.knowledge.max_pause
        self._retry_if_missed(lesson)
        keys = {timer.key for timer in trace.timers}
        is_survey = self.knowledge.surveys and trace is self.knowledge.surveys[0]
        if is_survey or (
            trace.events and not keys <= self._keys and len(self._keys) < _MOST_CHANCES
        ):
            self._keys |= keys
            for chance in timers.chances(trace):
                if len(self._chances) < _MOST_CHANCES and (chance.seconds or 0.0) < most:
                    event, length = chance.event, round(chance.seconds or most, 1)
                    self._chances.setdefault((event.actor, event.place, length), chance)

    def _retry_if_missed(self, lesson: Lesson) -> None:
        """The other actor may have been first this time, and so have had nothing to wait for."""
        if self._latest is None or lesson.attempt.schedule.pauses != self._latest[2:]:
            return
        key, chance, _ = self._latest
        expired = {timer.key for timer in lesson.attempt.trace.timers if timer.has_expired}
        if chance.limit is not None and chance.limit not in expired:
            self._chances[key] = chance._replace(limit=None, worth=_RETRY * chance.worth)

    def propose(self, rng: Random) -> Schedule | None:
        untried = {key: chance for key, chance in self._chances.items() if chance is not None}
        if not untried:
            return None

        def worth(key: object) -> float:
            tries = self._tries[orders.kin(untried[key].event.actor)]
            tries += self._own_tries if untried[key].is_own else 0
            return untried[key].worth * _ACTOR_TRIED**tries

        chance = untried[key := max(untried, key=worth)]
        self._chances[key] = None
        self._tries[orders.kin(chance.event.actor)] += 1
        self._own_tries += chance.is_own
        is_hot = chance.worth >= timers.TESTS_OWN_WORTH and self._tries.total() < _EAGER_TRIALS
        self.share = _EAGER_SHARE if is_hot else Late.share
        most = self.knowledge.max_pause
        seconds = min(most, _MARGIN * (chance.seconds or most) + _LEAST_MARGIN_SECONDS)
        self._latest = key, chance, chance.pause(seconds)
        first = [chance.head_start] if chance.head_start and chance.limit is None else []
        return self.knowledge.schedule(*first, self._latest[2], records=self.knowledge.recording)
