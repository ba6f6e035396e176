"""Words a RankFailure."""

from collections.abc import Sequence

from pytest_raceprobe.agent.session.postmortem import clip
from pytest_raceprobe.diagnose.collectives import line_up
from pytest_raceprobe.diagnose.echoes import is_echo, is_group_timeout
from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.stacks import ThreadStack, format_frames, signal_name
from pytest_raceprobe.diagnose.symptom import context_advice
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.ranks import group
from pytest_raceprobe.ranks.process import RankProcess
from pytest_raceprobe.ranks.results import RankFailure, RankResult
from pytest_raceprobe.ranks.worker import RankRaised

_OUTPUT_SHOWN = 3000
_RANKS_SHOWN = 8


def rank_failure(
    trial: Trial, first: RankProcess, members: Sequence[RankProcess], results: Sequence[RankResult]
) -> RankFailure:
    evidence = trial.evidence()
    deaths = {
        member.pid: death(member) for member in members if member.has_failed and not member.raised
    }
    endings = deaths | {
        one.pid: one for one in evidence.incidents if one.origin in ("crash", "exit")
    }
    endings |= {
        one.pid: one
        for one in evidence.incidents
        if one.origin == "process" and one.pid in deaths and endings[one.pid].origin == "status"
    }
    sections = [_headline(first, endings.get(first.pid))]
    message = f"{first.raised.name} {first.raised.message}" if first.raised else ""
    if is_echo(message) or is_group_timeout(message):
        sections += [
            _ending(member.name, endings[member.pid])
            for member in members
            if member.pid in endings and member is not first
        ]
    if first.raised and (found := line_up(evidence, trial.began_ns).disagreement):
        sections += [found.detail] if found.key or is_group_timeout(message) else []
    sections += [context_advice(*context) for context in evidence.contexts[:1]]
    sections += [
        f"{member.name} raised too: {member.raised.name}: {clip(member.raised.message, 300)}"
        for member in members[:_RANKS_SHOWN]
        if member.raised and member is not first
    ]
    ordered = sorted(results, key=lambda result: result.rank != first.rank)
    failure = RankFailure("\n\n".join([*sections, *outputs(ordered)]), first.rank, results)
    failure._pids = tuple(member.pid for member in members)
    failure._deaths = tuple(deaths.values())
    failure._frames = first.raised.frames if first.raised else ()
    return failure


def stuck_leaving(stacks: Sequence[ThreadStack]) -> list[str]:
    """No line of the test's is on such a rank's stack, so nothing else would explain it."""
    ours = (group.__file__, group.leave_group.__name__)
    return [
        f"{stack.actor} had returned, and hung in destroy_process_group, which raceprobe calls "
        "for it. That waits for the rank's collectives: look for one that a peer never issued"
        for stack in stacks
        if any((file, function) == ours for file, _, function in stack.frames)
    ][:_RANKS_SHOWN]


def death(member: RankProcess) -> Incident:
    """From the exit status alone."""
    code = member.exitcode or 0
    if code < 0:
        return Incident("crash", member.name, signal_name(-code), pid=member.pid)
    if member.is_script:
        return Incident("status", member.name, f"exit status {code}", pid=member.pid)
    return Incident("exit", member.name, f"os._exit({code})", pid=member.pid)


def _headline(first: RankProcess, ending: Incident | None) -> str:
    if first.raised is not None:
        return _exception(first.name, first.raised, first.raised.during)
    assert ending is not None
    late = ", after its function had returned" if first.report else ""
    return _ending(first.name, ending, late)


def _exception(name: str, error: RankRaised | Incident, during: str = "") -> str:
    summary, when = error.message.partition("\n")[0], during and f" in {during}"
    return f"{name} raised {error.name}{when}: {summary}\n\n{error.text.rstrip()}"


def _ending(name: str, ending: Incident, when: str = "") -> str:
    if ending.origin == "process":  # a script's
        return _exception(name, ending)
    verb = {"crash": "died of", "exit": "left through", "status": "ended with"}[ending.origin]
    return "\n".join([f"{name} {verb} {ending.name}{when}", *format_frames(ending.frames)])


def outputs(results: Sequence[RankResult]) -> list[str]:
    with_output = [result for result in results if result.stdout.strip() or result.stderr.strip()]
    sections = [
        f"--- rank{result.rank} {stream} ---\n{clip(text.rstrip(), _OUTPUT_SHOWN)}"
        for result in with_output[:_RANKS_SHOWN]
        for stream, text in (("stdout", result.stdout), ("stderr", result.stderr))
        if text.strip()
    ]
    if len(with_output) > _RANKS_SHOWN:
        sections.append(
            f"--- the output of {len(with_output) - _RANKS_SHOWN} more ranks is cut ---"
        )
    return sections
