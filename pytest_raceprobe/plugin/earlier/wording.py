"""Puts what a hunt has found into the terms of the report."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.plugin.earlier.hunt import Hunt
from pytest_raceprobe.plugin.earlier.state import FORK
from pytest_raceprobe.plugin.worker.watch import Leftover
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Condition, Finding, Replay, Step, Via
from pytest_raceprobe.report.text import causes
from pytest_raceprobe.system import redaction, source

# What a test leaves, and the usual fix.
_WORDS = {
    "variable": ("the environment variable {} changed", "set it with monkeypatch.setenv"),
    "global": ("{} changed", "change it with monkeypatch, or reset it in a fixture"),
    "patch": (
        "a patch on {}",
        "stop the patch in that test: use `with patch(...)`, or monkeypatch",
    ),
    "import": ("the module {} imported", "keep that module's import free of side effects"),
    "cache": ("the cache of {} filled", "call its cache_clear() in a fixture"),
    "thread": ("the thread {} running", "stop and join the thread before that test ends"),
    "child": ("the child process {} running", "end the child, and wait for it, in that test"),
    "group": (
        "{} of torch.distributed initialised",
        "call destroy_process_group() in that test, in a `finally` or a fixture",
    ),
    "folder": ("{} changed", "change it with monkeypatch.chdir"),
    "setting": ("{} changed", "have that test put it back, in a `finally` or a fixture"),
}
_MOST_NAMED = 3
_OWN_WORDS = ("group", "folder", "setting")  # kinds whose names are ours
# A subscript or an argument with its repr, or else a word between dots.
_PIECE = re.compile(r"""[\[(](b?'(?:\\.|[^'\\])*'|b?"(?:\\.|[^"\\])*"|[^\])]*)[\])]|[^.\[(]+""")
_USUAL_VARIABLE = re.compile(r"[A-Z]+(_[A-Z]+)*")


def with_earlier_tests(
    finding: Finding, hunt: Hunt, locator: Locator, command: Callable[[str], Sequence[str]]
) -> Finding:
    """Give a finding the cause and the replay that the hunt came to, in place of its own."""
    assert hunt.found is not None
    found, ids = hunt.found, tuple(one.nodeid for one in hunt.culprits)
    replay = None
    if hunt.token is not None and hunt.confirmed.failures:
        text, counts = hunt.token.encode(), hunt.confirmed
        pinned = found.confirmed.pinned if found.confirmed and not ids else ""
        line = shlex.join(command(text))
        replay = Replay(text, counts.trials, counts.failures, hunt.control, line, pinned)
    told = ("cause", "order", "resource", "pauses", "shortest_ms", "timer", "fix", "conditions")
    finding = replace(finding, **{name: getattr(found, name) for name in told})
    explanation = found.explanation if found.confirmed else ""
    finding = replace(
        finding, replay=replay, explanation=explanation if replay else _why_none(hunt)
    )
    if not ids:
        return finding
    leftovers = hunt.leftovers[:_MOST_NAMED]
    steps = [_step(one, locator) for one in leftovers if one.place]
    paths = [path for path, test in hunt.new_files.items() if test in ids and not leftovers]
    made = _files_made(hunt, paths, locator)
    notes = [f"what matters may be outside the process: {made}"] if made else []
    finding = replace(
        finding,
        notes=(*finding.notes, *notes),
        cause=", and ".join(filter(None, (_sentence(hunt), finding.cause))),
        order=(*steps, *finding.order),
        resource=shown_name(leftovers[0]) if leftovers else finding.resource,
        fix="; ".join(dict.fromkeys(_WORDS[one.kind][1] for one in leftovers)),
        conditions=(Condition("earlier_test", ids), *finding.conditions),
        schedule=replay.token if replay else None,
        schedule_command=replay.command if replay else "",
    )
    return finding if replay or not hunt.is_narrowed else causes.hedged(finding)


def shown_name(leftover: Leftover) -> str:
    """Name a leftover without the keys and attributes that are the test's data, not its code."""

    def shown(piece: re.Match[str]) -> str:
        text, key = piece[0], piece[1]
        if key is None:
            is_first = piece.start() == 0 and kind not in (
                "variable",
                "child",
            )  # a module or fixture
            is_code = is_first or redaction.is_spelled(text.strip("<>"), in_any_module=True)
            return text if is_code else redaction.HIDDEN
        is_text = key.endswith(("'", '"'))
        is_spelled = redaction.is_spelled(key.removeprefix("b")[1:-1] if is_text else key)
        return text if is_spelled else f"{text[0]}{redaction.HIDDEN}{text[-1]}"

    name, kind = leftover.name, leftover.kind
    is_usual = name == FORK or (kind == "variable" and _USUAL_VARIABLE.fullmatch(name))
    # A thread is named after its function, and a module after its file.
    return (
        name if is_usual or kind in (*_OWN_WORDS, "thread", "import") else _PIECE.sub(shown, name)
    )


def left_outside(hunt: Hunt, locator: Locator) -> str:
    """Word a failure that has come without the earlier tests, ever since they were run."""
    assert hunt.found is not None
    made = _files_made(hunt, hunt.new_files, locator) or "a file, or a database row"
    return (
        "it has failed alone since other tests were run before it, and never until then. They may "
        f"have left something outside the process: {made}"
    )


def _files_made(hunt: Hunt, paths: Iterable[str], locator: Locator) -> str:
    """Word a few of these new files, first those that the failure mentions."""
    assert hunt.found is not None
    said = f"{hunt.found.message} {hunt.found.traceback}"
    first = sorted(paths, key=lambda path: os.path.basename(path) not in said)[:_MOST_NAMED]
    made = [f"{hunt.new_files[one]} made {redaction.name(locator.short(one))}" for one in first]
    return _listed(made) if made else ""


def _why_none(hunt: Hunt) -> str:
    if hunt.is_narrowed and hunt.token is not None and not hunt.has_run_out:
        return "it didn't come again in a new process"
    return "the time ran out: raise --race-explain"


def _sentence(hunt: Hunt) -> str:
    if not hunt.is_narrowed:
        return f"it fails only after other tests: some of {words.count(len(hunt.culprits), 'test')}"
    names = [one.nodeid for one in hunt.culprits]
    if hunt.blames_imports:
        return f"it fails once {_listed(names)} has been imported, with no test of it run"
    leftovers = hunt.leftovers[:_MOST_NAMED]
    if not leftovers:
        unseen = ". What is left behind may be in a file, a server or native code"
        where = "" if hunt.has_run_out else unseen
        return f"it fails only after {_listed(names)}{where}"
    by_test: dict[str, list[str]] = {}
    for one in leftovers:
        test = one.test or (names[0] if len(names) == 1 else "an earlier test")
        by_test.setdefault(test, []).append(_WORDS[one.kind][0].format(shown_name(one)))
    return ", and ".join(f"{test} leaves {_listed(things)}" for test, things in by_test.items())


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _step(leftover: Leftover, locator: Locator) -> Step:
    assert leftover.place is not None
    (file, line, function), via = leftover.place, leftover.via
    return Step(
        leftover.test.partition("[")[0].rpartition("::")[2],
        *(locator.short(file), line, function, source.line_text(file, line)),
        via and Via(locator.short(via[0]), via[1], source.line_text(*via[:2])),
    )
