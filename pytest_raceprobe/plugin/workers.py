"""Every use of xdist's private API. Workers send tallies; the controller merges and reports them.

A message travels as a "logstart" event, which carries any builtin value and which no reporter
on the worker sees.
"""

import contextlib
import json
import os
import queue
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from pytest_raceprobe.agent.board import now
from pytest_raceprobe.plugin.delivery import Delivery, as_reports, join
from pytest_raceprobe.progress import Display, Progress
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.trial import shutdown

_ADDRESS = "raceprobe:"
_PROGRESS_SECONDS = 0.25
_LAST_WORDS_SECONDS = 3.0
_FORWARD_AFTER_SECONDS = 0.4


class Worker:
    def __init__(self, config: Any) -> None:
        self._config = config
        self.briefing: dict[str, Any] = config.workerinput.get("raceprobe", {})
        self.count: int = config.workerinput["workercount"]
        self.number = int("".join(filter(str.isdigit, config.workerinput["workerid"])) or 0)
        self._progress_due = 0.0

    def _send(self, kind: str, text: str) -> None:
        plugins = self._config.pluginmanager.get_plugins()
        interactor = next(one for one in plugins if type(one).__name__ == "WorkerInteractor")
        interactor.sendevent("logstart", nodeid=_ADDRESS + kind, location=(text, os.getpid()))

    def announce(self, blank: Delivery) -> None:
        """So that the controller knows what is lost if this worker dies."""
        self._send("start", blank.to_text())

    def progress(self, progress: Callable[[], Progress]) -> None:
        if now() >= self._progress_due:
            self._progress_due = now() + _PROGRESS_SECONDS
            self._send("progress", json.dumps(progress()))

    def deliver(self, delivery: Delivery, *, is_last: bool = False) -> None:
        self._send("last" if is_last else "result", delivery.to_text())


class Controller:
    def __init__(
        self, dsession: Any, display: Display, collect: Callable[[Delivery], None]
    ) -> None:
        self._dsession, self._display, self._collect = dsession, display, collect
        self._running: dict[Any, tuple[Delivery, int]] = {}
        self._progress: dict[Any, Progress] = {}
        self._shares: dict[int, list[Delivery]] = {}
        self._nodes: dict[int, Any] = {}
        self._published: set[int] = set()
        self._leaving: set[Any] = set()
        # It looks these up by name for each event.
        self._logstart, dsession.worker_logstart = dsession.worker_logstart, self._on_logstart
        self._crashed, dsession.handle_crashitem = dsession.handle_crashitem, self._on_crash
        self._collected = dsession.worker_collectionfinish
        dsession.worker_collectionfinish = self._on_collected

    def _on_collected(self, node: Any, ids: list[str], **details: Any) -> None:
        self._collected(node=node, ids=ids, **details)
        self._dsession._session.testscollected -= sum(" (share " in nodeid for nodeid in ids)

    def _on_logstart(self, node: Any, nodeid: str, location: Any) -> None:
        self._display.clear()
        if not nodeid.startswith(_ADDRESS):
            self._logstart(node=node, nodeid=nodeid, location=location)
            return
        kind, (text, pid) = nodeid.removeprefix(_ADDRESS), location
        if kind == "start":
            shutdown.install()
            self._running[node] = (Delivery.from_text(text), pid)
        elif kind == "progress":
            self._progress[node] = Progress(*json.loads(text))
            self._display.update(self._running[node][0].entry.nodeid, self._total_progress)
        else:
            self._leaving |= {node} if kind == "last" else set()
            self._receive(node, Delivery.from_text(text))

    def _total_progress(self) -> Progress:
        parts = list(self._progress.values())
        requested = [part.requested for part in parts if part.requested is not None]
        left = [part.seconds_left for part in parts if part.seconds_left is not None]
        return Progress(
            sum(part.trials for part in parts),
            sum(requested) if len(requested) == len(parts) else None,
            sum(part.failures for part in parts),
            max(left, default=None),
        )

    def _on_crash(self, nodeid: str, worker: Any) -> None:
        if worker in self._running:
            blank = self._running[worker][0]
            note = (
                f"worker {worker.gateway.id} crashed while running this test. If the test did "
                "that, isolate=True makes it a finding"
            )
            entry = replace(
                blank.entry, missing=blank.entry.requested or 0, lost=True, notes=(note,)
            )
            self._receive(worker, replace(blank, entry=entry))
        elif worker not in self._leaving:
            self._crashed(nodeid, worker)

    def _receive(self, node: Any, delivery: Delivery) -> None:
        self._running.pop(node, None)
        self._progress.pop(node, None)
        # Some --dist modes run a crashed item again. It has been reported as lost by then.
        if delivery.key not in self._published:
            shares = self._shares.setdefault(delivery.key, [])
            shares.append(delivery)
            self._nodes[delivery.key] = node
            if len(shares) == delivery.shares:
                self._publish(delivery.key)

    def _publish(self, key: int) -> None:
        self._published.add(key)
        delivery, node = join(self._shares.pop(key)), self._nodes.pop(key)
        self._collect(delivery)
        where = {"nodeid": delivery.entry.nodeid, "location": tuple(delivery.location)}
        self._logstart(node=node, **where)
        for report in as_reports(delivery):
            self._dsession.worker_testreport(node=node, rep=report)
        self._dsession.worker_logfinish(node=node, **where)

    def finish(self, status: int, *, was_cut_short: bool) -> None:
        """Report the tests of which some shares never came."""
        self._display.clear()
        if status == pytest.ExitCode.INTERRUPTED:
            self._await_last_words()
        for node, (blank, _) in list(self._running.items()):
            self._receive(node, replace(blank, entry=replace(blank.entry, stopped_by="interrupt")))
        for key, shares in list(self._shares.items()):
            first = shares[0]
            received = sum(share.entry.requested or 0 for share in shares)
            absent = None if first.whole is None else first.whole - received
            entry = Entry(first.entry.nodeid, requested=absent)
            if was_cut_short:
                entry = replace(entry, stopped_by="interrupt")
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
