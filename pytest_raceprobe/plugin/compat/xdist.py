"""Every use of xdist's private API. Workers send tallies; the controller merges and reports them.

A message travels as a "logstart" event, which carries any builtin value and which no reporter
on the worker sees.
"""

import contextlib
import json
import os
import queue
import signal
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest

from pytest_raceprobe.plugin.output.result import ProbeResult, as_reports, join
from pytest_raceprobe.plugin.select.budget import Budget
from pytest_raceprobe.plugin.select.claims import Claim
from pytest_raceprobe.plugin.select.selection import Probed, lay_out_shares
from pytest_raceprobe.processes import shutdown
from pytest_raceprobe.report import verdict
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.report.text.progress import Display, Progress
from pytest_raceprobe.system.clock import now

_ADDRESS = "raceprobe:"
_GO_ON = f"{_ADDRESS}go on"
_SPREADING_MODES = ("load", "worksteal", "loadgroup")
# What the other modes keep together on one worker.
_BATCHES: dict[str | None, Callable[[pytest.Item], Hashable]] = {
    "loadfile": lambda item: item.path,
    "loadscope": lambda item: item.parent,
}
_PROGRESS_SECONDS = 0.25
_LAST_WORDS_SECONDS = 3.0
_FORWARD_AFTER_SECONDS = 0.4


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def _interactor(config: pytest.Config) -> Any:
    plugins = config.pluginmanager.get_plugins()
    return next((one for one in plugins if type(one).__name__ == "WorkerInteractor"), None)


@contextlib.contextmanager
def leaving_the_workers_place(config: pytest.Config) -> Iterator[None]:
    """In a fork of a worker, which must not speak for it. After the block, the tests' `worker_id`
    is the worker's again."""
    if (interactor := _interactor(config)) is not None:
        config.pluginmanager.unregister(interactor)
    worker = vars(config).pop("workerinput", None)
    yield
    vars(config).update({} if worker is None else {"workerinput": worker})


def _has_surely_failed(entry: Entry) -> bool:
    """Whether the test fails, whatever its other shares come to."""
    is_sure = entry.failures and entry.settings.get("max_rate") is None
    return bool(is_sure or entry.error) and verdict.has_surely_failed(entry)


class Worker:
    """The end of the line to the controller, in an xdist worker."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.briefing: dict[str, Any] = config.workerinput.get("raceprobe", {})
        self._count: int = config.workerinput["workercount"]
        self._mode: str | None = self.briefing.get("dist")
        self._progress_due = 0.0
        self._may_go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._failed: set[int] = set()

    def share_out(
        self, items: list[pytest.Item], probed: Sequence[Probed]
    ) -> dict[pytest.Item, Probed]:
        """What each item is to run. Adds to `items` where the mode lets a test be spread."""
        self._listen()
        self._send("planned", json.dumps([one.item.nodeid for one in probed]))
        if self._mode == "each":
            return {one.item: self._in_full(one) for one in probed}
        if self._mode not in _SPREADING_MODES:
            return {one.item: one for one in probed}
        tests = len(items)
        shares = lay_out_shares(items, probed, self._count, is_dealt=self._mode == "loadgroup")
        self._send("tests", str(tests))
        return shares

    def _in_full(self, probed: Probed) -> Probed:
        trials = probed.settings.trials
        settings = replace(probed.settings, trials=trials and trials * self._count)
        return replace(probed, settings=settings, share=self.briefing["seat"], shares=self._count)

    def budget(self, seconds: float, claims: Mapping[pytest.Item, Claim]) -> Budget:
        workers = 1 if self._mode == "each" else self._count
        return Budget(seconds, claims, workers, _BATCHES.get(self._mode, id))

    def _send(self, kind: str, text: str) -> None:
        interactor = _interactor(self._config)
        interactor.sendevent("logstart", nodeid=_ADDRESS + kind, location=(text, os.getpid()))

    def tell_choice(self, lines: Sequence[str], has_unmatched_failures: bool) -> None:
        self._send("choice", json.dumps([lines, has_unmatched_failures]))

    def tell_gone(self, tests: Sequence[str]) -> None:
        self._send("gone", json.dumps(tests))

    def say(self, line: str) -> None:
        self._send("say", line)

    def announce(self, blank: ProbeResult) -> None:
        """So that the controller knows what is lost if this worker dies."""
        self._send("start", blank.to_text())

    def progress(self, progress: Callable[[], Progress]) -> None:
        if now() >= self._progress_due:
            self._progress_due = now() + _PROGRESS_SECONDS
            self._send("progress", json.dumps(progress()))

    def save(self, so_far: ProbeResult) -> None:
        """What the controller is to report if it hears no more of this test."""
        self._send("so far", so_far.to_text())

    def deliver(self, result: ProbeResult, *, is_last: bool = False) -> None:
        self._send("last" if is_last else "result", result.to_text())

    def hold(self, so_far: ProbeResult) -> None:
        """Say that the rest of this test waits for the end of the session."""
        self._send("held", so_far.to_text())

    def wait_for_the_others(self, session: pytest.Session) -> None:
        """Return once no worker has a test to run, or a fixture up."""
        self._send("waiting", str(session.shouldfail or session.shouldstop or ""))
        if not self._may_go_on.get():
            raise KeyboardInterrupt  # the controller has gone

    def _listen(self) -> None:
        """Take our one command out of those that the controller sends."""
        interactor = _interactor(self._config)
        handle = interactor.handle_command

        def handle_command(command: Any) -> None:
            is_end_of_line = not isinstance(command, tuple)
            if is_end_of_line or command[0] == _GO_ON:
                self._may_go_on.put(not is_end_of_line)
            handle(command)  # which passes over one that it doesn't know

        interactor.handle_command = handle_command

    def heed_maxfail(self, session: pytest.Session, result: ProbeResult) -> None:
        """A worker's pytest sees no report of ours, so -x wouldn't stop it."""
        most = self._config.getoption("maxfail", 0)
        if _has_surely_failed(result.entry):
            self._failed.add(result.key)
            if most and (failures := session.testsfailed + len(self._failed)) >= most:
                session.shouldfail = f"stopping after {failures} failures"


class Controller:
    """Gathers each test's shares from the workers, and reports them to pytest as one result."""

    def __init__(
        self, config: pytest.Config, display: Display, collect: Callable[[ProbeResult], ProbeResult]
    ) -> None:
        dsession: Any = config.pluginmanager.getplugin("dsession")
        self._mode = config.getoption("dist")
        self._specs: list[Any] = []
        self._tests: int | None = None
        self.choice_lines: list[str] = []
        self.has_unmatched_failures = False
        self.gone: list[str] = []  # the baseline's tests that no longer exist
        self.planned: list[str] = []  # the tests to be probed
        self.began: float | None = None  # the first of them
        self._has_said = False
        self._dsession, self._display, self._collect = dsession, display, collect
        self._running: dict[Any, tuple[ProbeResult, int]] = {}
        self._progress: dict[Any, Progress] = {}
        self._so_far: dict[Any, ProbeResult] = {}
        self._shares: dict[int, list[ProbeResult]] = {}
        self._nodes: dict[int, Any] = {}
        self._published: set[int] = set()
        self._leaving: set[Any] = set()
        self._held: dict[tuple[int, int], tuple[Any, ProbeResult]] = {}  # by key and share
        self._waiting: set[Any] = set()  # for the other workers to run out of tests
        # It looks these up by name for each event.
        self._logstart, dsession.worker_logstart = dsession.worker_logstart, self._on_logstart
        self._crashed, dsession.handle_crashitem = dsession.handle_crashitem, self._on_crash
        self._collected = dsession.worker_collectionfinish
        dsession.worker_collectionfinish = self._on_collected
        self._handle_event, dsession.loop_once = dsession.loop_once, self._on_event

    def brief(self, node: Any, briefing: dict[str, Any]) -> None:
        """A crashed worker's replacement has its spec, and so takes its seat."""
        seats = [id(spec) for spec in self._specs]
        if id(node.gateway.spec) not in seats:
            self._specs.append(node.gateway.spec)
            seats.append(id(node.gateway.spec))
        seat = seats.index(id(node.gateway.spec))
        node.workerinput["raceprobe"] = briefing | {"dist": self._mode, "seat": seat}

    def _on_event(self) -> None:
        """After each of xdist's events, see to the results that workers hold back."""
        self._handle_event()
        dsession = self._dsession
        active = dsession._active_nodes
        for node, so_far in list(self._held.values()):
            if node not in active:
                is_unfinished = so_far.entry.stopped_by == "interrupt"
                (self._lose if is_unfinished else self._receive)(node, so_far)
        failed = {one.key for _, one in self._held.values() if _has_surely_failed(one.entry)}
        failures = dsession.countfailures + len(failed)
        if failed and 0 < (dsession.maxfail or 0) <= failures:
            dsession.shouldstop = dsession.shouldstop or f"stopping after {failures} failures"
        if self._waiting and self._waiting >= active:
            for node in self._waiting & active:
                with contextlib.suppress(OSError):  # it has just died
                    node.sendcommand(_GO_ON)
            self._waiting = set()

    def _on_collected(self, **details: Any) -> None:
        self._collected(**details)
        if self._tests is not None:  # the items that are further shares aren't tests
            self._dsession._session.testscollected = self._tests

    def _on_logstart(self, node: Any, nodeid: str, location: Any) -> None:
        if not nodeid.startswith(_ADDRESS):
            self._display.clear()
            self._logstart(node=node, nodeid=nodeid, location=location)
            return
        kind, (text, pid) = nodeid.removeprefix(_ADDRESS), location
        if kind == "tests":
            self._tests = int(text)
        elif kind == "planned":
            self.planned = json.loads(text)
        elif kind == "choice":
            self.choice_lines, self.has_unmatched_failures = json.loads(text)
        elif kind == "gone":
            self.gone = json.loads(text)
        elif kind == "say":
            if not self._has_said:  # every worker has the same to say
                self._display.say(text)
            self._has_said = True
        elif kind == "start":
            self.began = self.began or now()
            shutdown.install()
            self._running[node] = (ProbeResult.from_text(text), pid)
        elif kind == "held":
            result = ProbeResult.from_text(text)
            self._held[result.key, result.share] = (node, result)
            self._forget_test_of(node)
        elif kind == "waiting":
            self._waiting.add(node)
            # It may have stopped early, and would say so only once it had finished.
            self._dsession.shouldstop = self._dsession.shouldstop or text or False
        elif kind == "so far":
            self._so_far[node] = ProbeResult.from_text(text)
        elif kind == "progress":
            self._progress[node] = Progress(*json.loads(text))
            test = self._running[node][0]
            self._display.update(test.entry.nodeid, lambda: self._progress_of(test))
        else:
            self._leaving |= {node} if kind == "last" else set()
            self._receive(node, ProbeResult.from_text(text))

    def _progress_of(self, test: ProbeResult) -> Progress:
        running = [
            part for node, part in self._progress.items() if self._running[node][0].key == test.key
        ]
        done = [share.entry for share in self._shares.get(test.key, ())]
        left = [part.seconds_left for part in running if part.seconds_left is not None]
        return Progress(
            sum(part.trials for part in running) + sum(entry.trials for entry in done),
            test.whole,
            sum(part.failures for part in running) + sum(entry.failures for entry in done),
            max(left, default=None),
            sum(part.replays for part in running),
        )

    def _on_crash(self, nodeid: str, worker: Any) -> None:
        if worker in self._running:
            self._lose(worker, self._so_far.get(worker, self._running[worker][0]))
        elif worker not in self._leaving:
            self._crashed(nodeid, worker)

    def _lose(self, worker: Any, last: ProbeResult) -> None:
        """Report a test whose worker has died."""
        is_running = worker in self._running and self._running[worker][0].key == last.key
        note = f"worker {worker.gateway.id} crashed " + (
            "while running this test. If the test did that, isolate=True makes it a finding"
            if is_running
            else "before it had come back to finish this test"
        )
        missing = max(0, (last.entry.requested or 0) - last.entry.trials)
        entry = replace(last.entry, missing=missing, lost=True, notes=(*last.entry.notes, note))
        self._receive(worker, replace(last, entry=entry))

    def _forget_test_of(self, node: Any) -> None:
        for by_node in (self._running, self._progress, self._so_far):
            by_node.pop(node, None)

    def _receive(self, node: Any, result: ProbeResult) -> None:
        self._forget_test_of(node)
        self._held.pop((result.key, result.share), None)
        # Some --dist modes run a crashed item again. It has been reported as lost by then.
        if result.key not in self._published:
            shares = self._shares.setdefault(result.key, [])
            if all(share.share != result.share for share in shares):
                shares.append(result)
            self._nodes[result.key] = node
            if len(shares) == result.shares:
                self._publish(result.key)

    def _publish(self, key: int) -> None:
        self._published.add(key)
        self._display.clear()
        result, node = self._collect(join(self._shares.pop(key))), self._nodes.pop(key)
        where = {"nodeid": result.entry.nodeid, "location": tuple(result.location)}
        self._logstart(node=node, **where)
        for report in as_reports(result):
            self._dsession.worker_testreport(node=node, rep=report)
        self._dsession.worker_logfinish(node=node, **where)

    def finish(self, status: int, *, was_cut_short: bool) -> None:
        """Report the tests of which some shares never came."""
        self._display.clear()
        if status == pytest.ExitCode.INTERRUPTED:
            self._await_last_words()
        for node, (blank, _) in list(self._running.items()):
            last = self._so_far.get(node, blank)  # no signal of ours reaches a remote worker
            self._receive(node, replace(last, entry=replace(last.entry, stopped_by="interrupt")))
        for node, so_far in list(self._held.values()):
            self._receive(node, so_far)
        for key, shares in list(self._shares.items()):
            first = shares[0]
            received = sum(share.entry.requested or 0 for share in shares)
            absent = None if first.whole is None else first.whole - received
            entry = Entry(first.entry.nodeid, requested=absent)
            if was_cut_short:
                has_failed = any(share.entry.stopped_by == "failures" for share in shares)
                entry = replace(entry, stopped_by="failures" if has_failed else "interrupt")
            else:
                entry = replace(entry, missing=absent or 0, lost=True)
            shares.append(replace(first, entry=entry, share=first.shares, teardown_error=None))
            self._publish(key)

    def _await_last_words(self) -> None:
        """Ctrl-C reaches local workers too, and they send their counts. A signal sent to the
        controller alone has to be passed on."""
        began, is_forwarded = now(), False
        while self._running and now() < began + _LAST_WORDS_SECONDS:
            if not is_forwarded and now() > began + _FORWARD_AFTER_SECONDS:
                is_forwarded = True
                for node, (_, pid) in self._running.items():
                    if node.gateway.spec.popen and not node.gateway.spec.via:
                        with contextlib.suppress(OSError):
                            os.kill(pid, signal.SIGTERM)
            with contextlib.suppress(queue.Empty):
                event, arguments = self._dsession.queue.get(timeout=0.05)
                if event == "logstart" and arguments["nodeid"].startswith(_ADDRESS):
                    self._on_logstart(**arguments)
