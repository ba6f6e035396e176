"""The report as plain data. Field names are the keys of the JSON report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1
STRIP_LIMIT = 2000
# What a budget owes each test. A search needs a survey, and a few of the orders that it suggests.
FEWEST_TRIALS, FEWEST_TRIALS_TO_SEARCH = 3, 5

Kind = Literal["error", "hang", "crash", "timing"]
Outcome = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "interrupted"]
ConditionKind = Literal[
    "hash_seed",
    "random_seed",
    "port_taken",
    "killed",
    "earlier_trial",
    "wall_clock",
    "short_read",
    "earlier_test",
]
Verdict = Literal["fixed", "still_fails", "unknown"]
StoppedBy = Literal["trials", "time", "failures", "interrupt"]


@dataclass(frozen=True)
class Counts:
    """Some trials, and how many of them failed."""

    trials: int = 0
    failures: int = 0


@dataclass(frozen=True)
class Frame:
    """One call in a stack."""

    file: str
    line: int
    function: str
    text: str = ""


@dataclass(frozen=True)
class Stack:
    """One stack, outermost frame first, and every actor that had it."""

    actors: tuple[str, ...]
    frames: tuple[Frame, ...]
    native: tuple[str, ...] = ()


@dataclass(frozen=True)
class Collective:
    """One collective as one rank issued it. `position` counts from 1 within rank and group."""

    rank: int
    group: str
    position: int
    op: str
    shapes: str = ""
    thread: str = ""
    finished: bool = True


@dataclass(frozen=True)
class Span:
    """A stretch of an actor's life in one failing trial, in ms from the trial's start."""

    actor: str
    kind: Literal["run", "pause"]
    start_ms: float
    end_ms: float
    label: str = ""
    is_stuck: bool = False  # somewhere in this stretch it stopped getting on, at the place `label`


@dataclass(frozen=True)
class BlamedPause:
    """A pause that causes a finding. `at` is a label, `module::function::source text` for the
    moment before a line, or `module::function::<return>`. For a pause that waits `until` a site,
    `ms` is how long that took in one failing trial."""

    actor: str
    at: str
    ms: float
    file: str = ""
    line: int = 0
    text: str = ""
    visit: int | None = None
    until: str | None = None
    on: str = "host"


@dataclass(frozen=True)
class Via:
    """The user's own line that led to a step in a library."""

    file: str
    line: int
    text: str = ""


@dataclass(frozen=True)
class Step:
    """One line that one actor runs, in the order that makes a test fail."""

    actor: str
    file: str
    line: int
    function: str = ""
    text: str = ""
    via: Via | None = None


@dataclass(frozen=True)
class OutlastedTimer:
    """The sleep, the limit or the reading of a clock that an actor was too late for."""

    actor: str
    file: str
    line: int
    text: str = ""
    seconds: float = 0.0
    via: Via | None = None
    kind: Literal["sleep", "limit", "clock"] = "sleep"


@dataclass(frozen=True)
class Margin:
    """The least lateness that failed a test, and the line before which the actor was late."""

    ms: float
    actor: str
    file: str = ""
    line: int = 0
    text: str = ""


@dataclass(frozen=True)
class Condition:
    """A cause that is no order, such as a seed."""

    kind: ConditionKind
    value: int | str | dict[str, int] | tuple[str, ...] | None = None


@dataclass(frozen=True)
class Replay:
    """How often a schedule failed on fresh runs, and how often the test failed without it."""

    token: str
    trials: int = 0
    failures: int = 0
    control: Counts = Counts()
    command: str = ""  # quoted for a POSIX shell
    pinned: str = ""  # `pauses=[Pause(...)]`, to paste into the marker


@dataclass(frozen=True)
class Symptom:
    """How a failure shows, in terms that survive an edit elsewhere or a renamed thread."""

    error: str  # the exception's type, the signal, or "hang"
    statement: str = ""  # the text of the line that failed, or of each that is stuck


@dataclass(frozen=True)
class Finding:
    """The failures of one test that have one cause."""

    id: str  # equal for one failure, in every trial, worker and shard, and after edits elsewhere
    kind: Kind
    count: int
    summary: str
    natural: int = 0  # how many of `count` were natural trials
    uncounted: int = 0  # for one that no trial had: how often it came while another was explained
    expected: bool = False  # the test's xfail covers it
    message: str = ""  # the exception's own words, or a hang's time limit
    traceback: str = ""  # this and what follows come from one sample trial
    output: str = ""
    notes: tuple[str, ...] = ()  # the diagnosis, such as which collectives crossed
    stacks: tuple[Stack, ...] = ()
    collectives: tuple[Collective, ...] = ()
    timeline: tuple[Span, ...] = ()
    pauses: tuple[BlamedPause, ...] = ()
    shortest_ms: float | None = None
    explanation: str = ""  # what the search for a cause concluded, where pauses don't say it all
    replay: Replay | None = None  # only one that was confirmed on fresh runs
    cause: str = ""  # the order or the conditions, in one sentence
    order: tuple[Step, ...] = ()
    passing_order: tuple[Step, ...] = ()  # the same steps, as a run that passed had them
    resource: str | None = None  # what the steps share
    conditions: tuple[Condition, ...] = ()
    schedule: str | None = None  # the token of a provoked trial that failed, confirmed or not
    schedule_command: str = ""  # runs `schedule`, quoted for a POSIX shell
    history: Literal["new", "known"] | None = None  # whether the earlier reports had it
    timer: OutlastedTimer | None = None
    fix: str = ""  # the usual one for this cause
    is_target: bool = False  # it's the failure that was asked for
    symptom: Symptom | None = None
    out_of: int = 0  # for one that comes from an earlier report: the trials of that run
    first_trial: int = 0  # how many trials it took to come. 0 if that isn't known
    fails_always: bool = False  # it came in enough runs to show that, and no run passed

    @property
    def confirmed(self) -> Replay | None:
        """The replay, if it ever failed. The first release also stored those that never did."""
        return self.replay if self.replay and self.replay.failures else None


@dataclass(frozen=True)
class Xfail:
    """A test's xfail marker."""

    reason: str = ""
    strict: bool = False


@dataclass(frozen=True)
class Sites:
    """Places at which an actor could be paused."""

    seen: int = 0
    tried: int = 0


@dataclass(frozen=True)
class Pairs:
    """Pairs of accesses by two actors to one resource, with a write among them."""

    seen: int = 0
    both_ways: int = 0  # were run in each order
    ordered: int = 0  # proved to have only one


@dataclass(frozen=True)
class Recheck:
    """An earlier finding, looked for again. The counts are its replay's."""

    summary: str
    token: str
    trials: int
    failures: int
    reached: bool = True  # false when its pause is gone
    expected: bool = True  # the test's xfail, if it has one, covers the failures
    verdict: Verdict = "unknown"
    reason: str = ""  # for the verdict, beyond the counts
    symptom: Symptom | None = None  # the earlier finding's
    searched: int = 0  # runs of the fresh search that passed
    found: str | None = None  # the token with which that search brought it on again
    shows_as: str | None = None  # the summary of the replay's failures, if none was the earlier one
    margin_before_ms: float | None = None  # the least lateness that failed then, and now
    margin_ms: float | None = None

    @property
    def fails(self) -> bool:
        """Whether one of its runs failed in a way that fails the test."""
        return bool(self.failures or self.found)


@dataclass(frozen=True)
class Target:
    """The failure that a test was probed for, from a JUnit entry or from `match`."""

    text: str
    reproduced: bool = False
    tried: tuple[str, ...] = ()  # if it wasn't: what was tried, and what to try next
    next_steps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Entry:
    """One test's tally, or one worker's or shard's part of it.

    `settings` holds jitter ("auto", "random", "off" or "pinned"), focus, max_pause, timeout,
    max_rate, timing, isolate, warm, fail and pauses, and for a test with ranks also world_size,
    start_method, backend and reuse. Times are seconds.

    A `timing` finding under timing="warn" is in `findings`, and its trials are in
    `provoked.trials`, but not in `provoked.failures`.
    """

    nodeid: str
    outcome: Outcome = "passed"
    settings: Mapping[str, Any] = field(default_factory=dict)
    requested: int | None = None  # of this part; None when only time limits the trials
    planned: int | None = None  # of all shards together
    missing: int = 0
    lost: bool = False  # a worker or shard never reported, even if `missing` can't be counted
    stopped_by: StoppedBy = "trials"
    first_failure: int | None = None
    seconds: float = 0.0
    natural: Counts = Counts()
    provoked: Counts = Counts()
    unpaused: int = 0  # provoked trials that only watched, or whose pauses nobody came to
    findings: tuple[Finding, ...] = ()
    xfail: Xfail | None = None
    skipped: str | None = None  # why a trial called pytest.skip
    gave_up: str | None = None  # why a trial called pytest.xfail, or why xfail(run=False) ran none
    error: str | None = None  # why the test couldn't be probed, or not to the end
    unreached: tuple[str, ...] = ()  # pinned pauses that no trial reached
    tolerated: tuple[str, ...] = ()  # ids of thread exceptions that passing natural trials had too
    sites: Sites = Sites()
    pairs: Pairs = Pairs()
    unprobed: tuple[str, ...] = ()  # threads and processes that did work, but couldn't be paused
    ruled_out: tuple[str, ...] = ()  # pinned orders that were waited for, and never came about
    notes: tuple[str, ...] = ()  # what wasn't reached, what was left running
    rechecks: tuple[Recheck, ...] = ()
    gone: tuple[str, ...] = ()  # summaries of earlier findings that no replay or trial had again
    # A character per trial, up to STRIP_LIMIT: passed "." natural, "," provoked;
    # failed "F" natural, "f" provoked; "t" for a timing finding.
    strip: str = ""
    # Trials by duration: key k counts those of 2 ** (k / 4) to 2 ** ((k + 1) / 4) ms.
    times: Mapping[int, int] = field(default_factory=dict)
    margin: Margin | None = None
    real_time: str | None = None  # why provoked trials, or some of them, didn't use the trial clock
    in_place: str | None = None  # why provoked trials didn't run in copies of pytest's process
    warm_natural: int = 0  # natural trials whose children were started warm, under warm="all"
    why_cold: str | None = None  # why none were, though that was asked for
    target: Target | None = None
    plain_run: Literal["failed", "passed on a rerun"] | None = None  # under --race-on-failure
    first_trial_seconds: float | None = None  # without the set-up of wider fixtures
    # The project's functions that it ran, by module. Empty where they aren't known.
    ran: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def trials(self) -> int:
        return self.natural.trials + self.provoked.trials

    @property
    def failures(self) -> int:
        return self.natural.failures + self.provoked.failures

    @property
    def not_probed(self) -> bool:
        """Whether it was to be provoked and never was, so that a pass says little."""
        searches = self.settings.get("jitter") in ("auto", "random")
        return searches and self.provoked.trials <= self.unpaused


@dataclass(frozen=True)
class Shard:
    """One job's share of a run."""

    index: int  # from 1
    count: int


@dataclass(frozen=True)
class Report:
    """One run, or one shard of it."""

    seed: int
    started: str  # UTC, as 2026-01-31T02:00:00Z
    shard: Shard | None = None
    environment: Mapping[str, Any] = field(default_factory=dict)
    tests: tuple[Entry, ...] = ()
    unfinished: bool = False  # pytest died or was stopped before the end
    not_started: tuple[str, ...] = ()  # the tests that were to be probed, and never began
