"""`raceprobe run`: probes a command, such as a script from a bug report."""

import argparse
import contextlib
import functools
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from pytest_raceprobe.agent.session.postmortem import clip
from pytest_raceprobe.cli.reports import show, write
from pytest_raceprobe.cli.rerun import progress_display
from pytest_raceprobe.config.options import add_grouped_options
from pytest_raceprobe.config.settings import RunSettings, Settings, locate_focus, read_run
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.diagnose.symptom import Failure
from pytest_raceprobe.engine import real
from pytest_raceprobe.engine.session import Request
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.execution.subject import Subject
from pytest_raceprobe.model.seeds import Part
from pytest_raceprobe.processes import shutdown
from pytest_raceprobe.processes.ports import reserved_port
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.ranks import gpus
from pytest_raceprobe.ranks.failure import death
from pytest_raceprobe.ranks.supervisor import RankSupervisor
from pytest_raceprobe.report import verdict
from pytest_raceprobe.report.history import History
from pytest_raceprobe.report.model import Entry, Finding
from pytest_raceprobe.report.publish import Publisher
from pytest_raceprobe.report.text import terminal
from pytest_raceprobe.system.clock import trace_time

_INTERRUPTED = 130


class _Timeout(BaseException):
    """Raised in the wait for a command that has run out of time."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="probe a script or any other command",
        usage="raceprobe run [--race-... options] -- COMMAND...",
        description="Run COMMAND many times, with seeded pauses in every Python process that it "
        "starts. A non-zero exit or a hang is a failure. {tmp} and {port} in it become a fresh "
        "folder and a free port in each trial.",
    )
    add_grouped_options(lambda heading: parser.add_argument_group(heading).add_argument)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(handler=_handle)


def _handle(args: argparse.Namespace) -> int:
    command: list[str] = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command:
        raise UsageError("give a command to probe: raceprobe run -- python repro.py")
    if shutil.which(command[0]) is None:
        hint = f": write `python {command[0]}`" if command[0].endswith(".py") else ""
        raise UsageError(f"{command[0]!r} isn't a program that can be run{hint}")
    run = read_run(lambda key: getattr(args, key), Path.cwd(), lambda key: None, Path.cwd())
    if run.chooses_tests or run.on_failure or run.off:
        raise UsageError(
            "--race-from, --race-changed, --race-on-failure and --race-off choose among tests: "
            "give them to pytest"
        )
    publisher = Publisher(run, Path.cwd())
    history = History(run.history) if run.history else None
    replays = history.replays(beside=publisher.replays()) if history else publisher.replays()
    entry = verdict.judge(_probe(command, run, run.for_test({}, replay=run.replay), replays))
    if history is not None:
        entry = verdict.judge(history.mark(entry))
        show(history.summary([entry]), sys.stdout)
    if entry.error is not None and not entry.trials:
        raise UsageError(entry.error)
    try:
        publisher.write([entry])
    finally:
        _print_result(entry, publisher)
    if entry.stopped_by == "interrupt":
        return _INTERRUPTED
    return int(entry.outcome == "failed")


def _print_result(entry: Entry, publisher: Publisher) -> None:
    lines = []
    for finding in entry.findings:
        if not verdict.only_warns(entry, finding):
            lines += [*terminal.finding_details(finding), ""]
    lines += [verdict.reason(entry)] if entry.outcome == "skipped" else []
    if lines:
        show(lines, sys.stdout)
    write("\n".join(publisher.summary([entry])), sys.stdout)


def _probe(
    command: Sequence[str], run: RunSettings, settings: Settings, replays: dict[str, list[Finding]]
) -> Entry:
    name = shlex.join(command)
    paths = [word.partition("::")[0] for word in command[1:]]  # pytest's ids, too
    scripts = [os.path.abspath(path) for path in paths if path.endswith(".py")]
    sys.path[:0] = [*map(os.path.dirname, scripts), os.getcwd()]  # where the script would look
    body = functools.partial(_run_once, command)
    subject = Subject(body, scripts, locate_focus(settings.focus), os.getcwd(), False, _Timeout)
    display = progress_display()
    request = Request(
        name,
        run.seed,
        Part(run.shard[0] - 1, run.shard[1]) if run.shard else Part(),
        run.budget,
        replays.get(name, ()),
        lambda token: ["raceprobe", "run", f"--race-replay={token}", "--", *command],
        functools.partial(display.update, name),
    )
    with contextlib.ExitStack() as stack:
        if settings.gpus:
            try:
                stack.enter_context(
                    gpus.lease(settings.gpus, lambda line: show([line], sys.stderr))
                )
            except gpus.TooFewGpus as shortage:
                raise UsageError(f"--race-gpus: this command {shortage}") from None
        shutdown.install()
        stack.callback(shutdown.uninstall)
        stack.callback(display.clear)
        workspace = stack.enter_context(contextlib.closing(Workspace()))
        return real.trial_loop(workspace, subject, settings, request, _never_wedged).run()


def _never_wedged(entry: Entry) -> NoReturn:
    """We only ever wait for a child, and the watchdog has killed that."""
    print(f"raceprobe: {entry.nodeid} survives SIGKILL, so the run ends here", file=sys.stderr)
    os._exit(1)


def _run_once(command: Sequence[str], trial: Trial) -> Result:
    with contextlib.closing(RankSupervisor(1, has_group=False)) as supervisor:
        folder = tempfile.TemporaryDirectory(
            dir=trial.workspace.scratch(""), ignore_cleanup_errors=True
        )
        fresh = {
            "{tmp}": supervisor.cleanup.enter_context(folder),
            "{port}": str(supervisor.cleanup.enter_context(reserved_port())),
        }
        for placeholder, value in fresh.items():
            command = [word.replace(placeholder, value) for word in command]
        member = supervisor.add()
        member.name = "main"
        try:
            member.start_command(command, os.environ, "child")
        except OSError as error:
            return Result(error=f"can't run {command[0]!r}: {error.strerror}")
        with contextlib.suppress(_Timeout):
            supervisor.pump(lambda: member.exitcode is not None)
        if member.exitcode == 0:
            return Result()
        output = clip(member.stdout.take() + member.stderr.take(), 6000)
        return Result(Failure(replace(death(member), time=trace_time()), output))
