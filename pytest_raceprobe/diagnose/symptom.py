"""Picks the first failure of a trial from among its echoes, and names it."""

import hashlib
import itertools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_raceprobe.diagnose import idlers
from pytest_raceprobe.diagnose.collectives import is_unrecorded, line_up
from pytest_raceprobe.diagnose.echoes import first_cause, may_be_echo
from pytest_raceprobe.diagnose.echoes import is_echo as is_echo
from pytest_raceprobe.diagnose.echoes import is_group_timeout as is_group_timeout
from pytest_raceprobe.diagnose.evidence import Evidence, Frames, Incident
from pytest_raceprobe.diagnose.stacks import Locator, ThreadStack, test_frames
from pytest_raceprobe.diagnose.timeline import timeline
from pytest_raceprobe.report.model import Finding, Kind, Symptom
from pytest_raceprobe.system import source
from pytest_raceprobe.system.clock import trace_time

_ABORT = re.compile(
    r"terminate called .*|^ +what\(\): .*|(?:free|malloc|realloc)\(\): .*|double free or .*", re.M
)
_NO_RECORDER = "the ranks' collectives can't be compared: this torch keeps no record of gloo's"
_CUDA_AFTER_FORK = "Cannot re-initialize CUDA in forked subprocess"
_CUDA_ADVICE = (
    "CUDA was initialised before a fork (torch.cuda.is_available() is enough), and a trial in a "
    "copy is forked too. Keep CUDA calls out of imports, skip marks and wider fixtures"
)
_HANG_MESSAGES = {
    "limit": "the trial was still running after {seconds} s, pauses not counted",
    "deadlock": "after {seconds} s every thread was waiting, and nothing was left to wake one",
    "out of time": "the trial was still polling in the same place after {seconds} s, when the "
    "test's time ran out. If it's only slow, give it a `timeout` or more time",
}
_PLACES_IN_TITLE, _TEXT_IN_TITLE = 3, 48

# A module, a function, a line's text, and how many lines above it in that function read the same.
Spot = tuple[str, str, str, int]


@dataclass(frozen=True)
class Failure:
    """How the test itself failed, as pytest or the command's exit status told it."""

    incident: Incident
    output: str = ""
    expected: bool = False
    rank_pids: Collection[int] = ()  # of the RankFailure, if it was one
    deaths: Sequence[Incident] = ()  # of ranks, where only their exit status tells
    stuck: Sequence[ThreadStack] = ()  # the other actors, if the test gave up waiting for them


@dataclass(frozen=True)
class Hang:
    """What was seen of a trial that ran out of time."""

    limit: float
    stacks: Sequence[ThreadStack]
    notes: Sequence[str] = ()
    incidents: Sequence[Incident] = ()  # up to then: later ones come of our ending its processes
    time: float = field(default_factory=trace_time)
    reason: Literal["limit", "deadlock", "out of time", "abandoned"] = "limit"


def context_advice(owner: str, method: str) -> str:
    return (
        f"a {owner} made in the fork context was sent to a process started by {method}, which "
        f"can't open its semaphore. Make it in the context that starts the process: "
        f'multiprocessing.get_context("{method}").{owner}(...), or ranks.context.{owner}(...)'
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _spot(frame: tuple[str, int, str]) -> Spot:
    """Name a line by what it says, so that edits elsewhere leave it the same. The folder is left
    out, since it may be a trial's own."""
    file, line, function = frame
    if not (text := source.line_text(file, line)):
        return source.module_name(file), function, "", line
    above = map(str.strip, reversed(source.source_lines(file)[: line - 1]))
    starts = (f"def {function}(", f"async def {function}(")
    in_function = itertools.takewhile(lambda code: not code.startswith(starts), above)
    return source.module_name(file), function, text, sum(code == text for code in in_function)


def loop_head(frame: tuple[str, int, str]) -> tuple[str, int, str]:
    """A thread that spins or polls may be caught on any line of its loop."""
    file, line, function = frame
    indent = 1 << 30
    for number, text in reversed(list(enumerate(source.source_lines(file)[:line], 1))):
        code = text.lstrip()
        if code and not code.startswith("#") and len(text) - len(code) < indent:
            indent = len(text) - len(code)
            if code.startswith("while "):
                return file, number, function
            if code.startswith(("def ", "async def ")):
                break
    return frame


class Diagnostician:
    """Makes the findings of one test, and remembers what was harmless in its passing trials."""

    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self._harmless: set[str] = set()
        self._usual_deaths: set[tuple[str, str]] = set()  # by actor, and how
        self._hangs: dict[
            str, tuple[set[Spot], set[Spot]]
        ] = {}  # by id: main's place, and the rest

    def identify(self, incident: Incident) -> str:
        """By type and place. Messages hold pids, ports, paths and values, so they're left out."""
        blamed = self.locator.blame(incident.frames)
        frames = test_frames(incident.frames)
        # Which library function raised it tells apart two bugs behind one call.
        inner = (source.module_name(frames[-1][0]), frames[-1][2]) if frames else None
        if incident.origin == "crash" or may_be_echo(incident):
            inner = None
        return _digest(incident.name, blamed and _spot(blamed), inner)

    def identify_stacks(self, stacks: Sequence[ThreadStack]) -> str:
        """Return a value that is equal only if every actor stands where it did."""
        return _digest(sorted({_spot(loop_head(frame)) for _, frame in self._stuck(stacks)}))

    def _identify_hang(self, stacks: Sequence[ThreadStack]) -> str:
        """A hang is known by where its actors are stuck. Any that isn't stuck stands somewhere else
        each time, or has ended, so one place in common is enough. `main` mostly just waits for the
        rest, so it counts only if no other's place is known."""
        stuck = [
            (actor, _spot(loop_head(frame))) for actor, frame in self._stuck(idlers.busy(stacks))
        ]
        main = {spot for actor, spot in stuck if actor == "main"}
        others = {spot for actor, spot in stuck if actor != "main"}
        for identity, (known_main, known_others) in self._hangs.items():
            if others & known_others:
                known_others &= others
                return identity
            if main == known_main and not (others and known_others):
                return identity
        self._hangs[identity := _digest("hang", sorted(others or main))] = (main, others)
        return identity

    def _stuck(self, stacks: Sequence[ThreadStack]) -> list[tuple[str, tuple[str, int, str]]]:
        """Where each actor stands: in the test's own code, if any does. `main` comes last."""
        blamed = [(one.actor, self.locator.blame(one.frames)) for one in stacks if not one.is_older]
        found = [(actor, frame) for actor, frame in blamed if frame]
        found = [pair for pair in found if self.locator.is_own(pair[1][0])] or found
        return sorted(found, key=lambda pair: (pair[0] == "main", pair[0]))

    def note_passed(self, evidence: Evidence) -> None:
        """What goes wrong in a child of a passing trial is meant to, and explains no failure."""
        self._harmless.update(
            self.identify(incident)
            for incident in evidence.incidents
            if incident.origin != "thread"
        )
        self._usual_deaths.update(
            (one.actor, one.name) for one in evidence.incidents if _is_death(one)
        )

    def _is_intended(self, incident: Incident, evidence: Evidence) -> bool:
        """A death may strike at another line in each trial, and the test may have asked for it."""
        is_asked_for = evidence.signalled.get(incident.pid, math.inf) <= incident.time
        is_usual = (incident.actor, incident.name) in self._usual_deaths
        return self.identify(incident) in self._harmless or (
            _is_death(incident) and (is_usual or is_asked_for)
        )

    def excuse(self, identity: str, is_excused: bool) -> None:
        """The same, for an exception in a thread that passing natural trials usually have."""
        (self._harmless.add if is_excused else self._harmless.discard)(identity)

    def suspects(self, evidence: Evidence, rank_pids: Collection[int]) -> list[Incident]:
        """Earliest first. How a rank ended counts only if `ranks` made it the test's failure."""
        judged = {pid for pid, process in evidence.processes.items() if process.supervised}
        return sorted(
            (
                incident
                for incident in evidence.incidents
                if (incident.pid in rank_pids and incident.origin != "thread")
                or (
                    (incident.pid not in judged or incident.origin == "thread")
                    and not self._is_intended(incident, evidence)
                )
            ),
            key=lambda incident: incident.time,
        )

    def diagnose(
        self,
        evidence: Evidence,
        failure: Failure | None,
        hang: Hang | None,
        peers: Sequence[ThreadStack],
        began: tuple[float, int],
    ) -> Finding:
        """`peers` are stacks taken after a failure; `began` is by the monotonic and wall clocks."""
        if hang is not None:
            suspects = [one for one in hang.incidents if not self._is_intended(one, evidence)]
            suspects.sort(key=lambda incident: incident.time)
        else:
            suspects = self.suspects(evidence, failure.rank_pids if failure else ())
        if failure is not None and hang is None:
            suspects = [one for one in suspects if not _echoes_clean_up(one, evidence, failure)]
            crashed = {one.pid for one in suspects if one.origin in ("crash", "exit")}
            suspects += [death for death in failure.deaths if death.pid not in crashed]
        own = failure.incident if failure is not None and hang is None else None
        cause = first_cause(suspects, own, failure.rank_pids if failure else ())
        if cause is not None:
            finding = self._of_incident(cause, failure, hung=hang is not None)
        else:
            assert hang is not None
            finding = self._of_hang(hang)
        if failure is not None and cause is own and failure.stuck:
            finding, peers = self._of_give_up(finding, failure), failure.stuck
        notes = [*finding.notes, *(hang.notes if hang else ())]
        if cause is not None:
            notes += self._echoes(cause, suspects, evidence)
        lineup = line_up(evidence, began[1])
        was_missed = hang is not None or finding.kind == "hang" or any(map(may_be_echo, suspects))
        if was_missed and is_unrecorded(evidence):
            notes.append(_NO_RECORDER)
        if (found := lineup.disagreement) and found.key:
            notes[:0] = [found.detail, f"it showed as: {finding.summary}"]
            finding = replace(finding, id=_digest(found.key), summary=found.summary)
        elif found and was_missed:
            notes.insert(0, found.detail)
        if evidence.contexts:
            owner, method = evidence.contexts[0]
            notes.insert(0, context_advice(owner, method))
        if _CUDA_AFTER_FORK in finding.message:
            notes.insert(0, _CUDA_ADVICE)
        has_story = was_missed or (found and found.key)
        stuck = _stuck_ones(finding, cause, failure, hang, peers)
        return replace(
            finding,
            expected=failure.expected if failure else False,
            output=failure.output if failure else "",
            notes=tuple(notes),
            stacks=finding.stacks + self.locator.fold(hang.stacks if hang else peers),
            collectives=lineup.shown if has_story else (),
            timeline=timeline(evidence, self.locator, began[0], *stuck),
        )

    def _of_incident(self, cause: Incident, failure: Failure | None, *, hung: bool) -> Finding:
        where = self.locator.where(cause.frames)
        kind: Kind = "error"
        summary = f"{cause.name} in {cause.actor}{where}"
        stacks: Frames = ()
        if cause.origin == "crash":
            kind, summary, stacks = (
                "crash",
                f"{cause.actor} died of {cause.name}{where}",
                cause.frames,
            )
        elif cause.origin == "exit":
            kind, stacks = "crash", cause.frames
            summary = f"{cause.actor} left early through {cause.name}{where}"
        elif is_group_timeout(cause.message):
            kind, summary = "hang", f"the process group timed out in {cause.actor}{where}"
        blamed, texts = self.locator.blame(cause.frames), [cause.text]
        if failure is not None and failure.incident is not cause and not hung:
            # A RankFailure holds the rank's own traceback already.
            is_whole = cause.pid in failure.rank_pids and cause.origin != "thread"
            texts = [failure.incident.text] if is_whole else [*texts, failure.incident.text]
        return Finding(
            id=self.identify(cause),
            kind=kind,
            count=1,
            summary=summary,
            message=_last_words(cause, failure) or cause.message,
            traceback="\nThen the test failed:\n\n".join(filter(None, texts)),
            notes=("the others then hung, waiting for it",) if hung else (),
            stacks=self.locator.fold([ThreadStack(cause.actor, stacks)]),
            symptom=Symptom(cause.name, source.line_text(*blamed[:2]) if blamed else ""),
        )

    def _who_is_where(self, stacks: Sequence[ThreadStack]) -> list[tuple[list[str], str]]:
        """`main` only if no other actor is in the test's own code, since it just waits for them."""
        places: dict[tuple[str, int], list[str]] = {}
        for actor, frame in self._stuck(idlers.busy(stacks)):
            places.setdefault(frame[:2], []).append(actor)
        others = {place: [one for one in at if one != "main"] for place, at in places.items()}
        shown = [pair for pair in others.items() if pair[1]] or list(places.items())
        return [(actors, self._describe(*place)) for place, actors in shown[:_PLACES_IN_TITLE]]

    def _describe(self, file: str, line: int) -> str:
        text = source.line_text(file, line).partition("  #")[0].removesuffix(":")
        text = text if len(text) <= _TEXT_IN_TITLE else f"{text[: _TEXT_IN_TITLE - 3]}..."
        return f"at {self.locator.short(file)}:{line}" + (f" on `{text}`" if text else "")

    def _of_hang(self, hang: Hang) -> Finding:
        places = self._who_is_where(hang.stacks)
        where = "; ".join(f"{_some(actors)} {place}" for actors, place in places)
        if not places:
            # In pytest's code or ours, or in a program that gives no stacks.
            names = sorted({one.actor for one in hang.stacks if one.pid and not one.frames})
            inner = next((one.frames[-1] for one in hang.stacks if one.frames), None)
            where = f"main {self._describe(*inner[:2])}" if inner else "main"
            where = f"{_some(names)}, with no Python stack to show" if names else where
        elif all(actors == ["main"] for actors, _ in places):
            others = {
                one.actor
                for one in idlers.busy(hang.stacks)
                if not one.is_older and (test_frames(one.frames) or (one.pid and not one.frames))
            }
            if others := others - {"main"}:
                where += f", with {_some(sorted(others))} still running"
        frames = self._stuck(idlers.busy(hang.stacks))
        frames = [pair for pair in frames if pair[0] != "main"] or frames
        stuck = {source.line_text(*loop_head(frame)[:2]) for _, frame in frames}
        return Finding(
            id=self._identify_hang(hang.stacks),
            symptom=Symptom("hang", "\n".join(sorted(stuck))),
            kind="hang",
            count=1,
            summary=f"hang in {where}",
            message=_HANG_MESSAGES[hang.reason].format(seconds=f"{hang.limit:.3g}"),
        )

    def _of_give_up(self, finding: Finding, failure: Failure) -> Finding:
        """It keeps its id, since who is caught where differs from trial to trial."""
        places = self._who_is_where(failure.stuck)
        if not places:
            return finding
        stuck = "; ".join(f"{_some(actors)} stuck {place}" for actors, place in places)
        own = failure.incident
        gave_up = f"{own.actor} gave up with {own.name}{self.locator.where(own.frames)}"
        return replace(finding, summary=f"{stuck}, so {gave_up}")

    def _echoes(
        self, cause: Incident, suspects: Sequence[Incident], evidence: Evidence
    ) -> list[str]:
        if may_be_echo(cause):
            gone = [
                process.name
                for process in evidence.processes.values()
                if len(life := evidence.lives[process.name]) > 1 and life[1] < cause.time
            ]
            if gone:
                return [f"{_some(gone)} had finished and left by then"]
        others = [one for one in suspects if one is not cause and one.time >= cause.time]
        return [
            f"then {one.name} in {one.actor}{self.locator.where(one.frames)}" for one in others[:3]
        ]


def _stuck_ones(
    finding: Finding,
    cause: Incident | None,
    failure: Failure | None,
    hang: Hang | None,
    peers: Sequence[ThreadStack],
) -> tuple[Sequence[ThreadStack], float]:
    """Say who was stuck, and when that was seen. After any other failure, peers are just busy."""
    if hang is not None:
        return hang.stacks, hang.time
    assert cause is not None
    if finding.kind == "hang":  # its process group timed out
        return [ThreadStack(cause.actor, cause.frames), *peers], cause.time
    return (failure.stuck if failure and cause is failure.incident else ()), cause.time


def _is_death(incident: Incident) -> bool:
    is_interrupt = incident.origin == "process" and incident.name == "KeyboardInterrupt"
    return incident.origin == "exit" or is_interrupt or incident.name in ("SIGKILL", "SIGTERM")


def _echoes_clean_up(incident: Incident, evidence: Evidence, failure: Failure) -> bool:
    """A test that gives up on its children kills them in turn, and the last may see a peer go."""
    if incident.pid in failure.rank_pids or incident.pid not in evidence.signalled:
        return False
    return may_be_echo(incident) and min(evidence.signalled.values()) < incident.time


def _some(actors: Sequence[str]) -> str:
    return ", ".join(actors) if len(actors) <= 3 else f"{actors[0]} and {len(actors) - 1} more"


def _last_words(cause: Incident, failure: Failure | None) -> str:
    """Return what the C or C++ runtime printed as it aborted a process."""
    is_abort = (cause.origin, cause.name) == ("crash", "SIGABRT") and failure is not None
    said = _ABORT.findall(failure.output) if failure and is_abort else []
    return "\n".join(dict.fromkeys(line.strip() for line in said))
