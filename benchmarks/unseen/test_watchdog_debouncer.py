"""Lost wake-up: a condition is waited on with no look at what it guards.

The debouncer's thread waits for a notification whether or not events are pending.
An event that is handed in before the thread first waits is never delivered. The
report is about the same wait, reached after a batch.

Source: gorakhargosh/watchdog#999
Racy: watchdog==4.0.0
Fixed: watchdog==4.0.0
Window: event_debouncer.py: with self._cond:
Window: event_debouncer.py: self._cond.wait()
Window: event_debouncer.py: self._events.append(event)
Window: event_debouncer.py: self._cond.notify()
Window: test_watchdog_debouncer.py: debouncer.handle_event(event)
Forced by: holding the debouncer's thread before it takes the condition until the event has been handed in.
"""

import queue

from watchdog.events import FileModifiedEvent
from watchdog.utils.event_debouncer import EventDebouncer


class LookingDebouncer(EventDebouncer):
    def run(self):
        with self._cond:
            while self.should_keep_running():
                self._cond.wait_for(lambda: self._events or not self.should_keep_running())
                events, self._events = self._events, []
                self.events_callback(events)


def run(debouncer_class, path, timeout):
    batches = queue.Queue()
    debouncer = debouncer_class(0, batches.put)
    debouncer.start()
    try:
        path.write_text("debug = true\n")
        event = FileModifiedEvent(str(path))
        debouncer.handle_event(event)
        assert batches.get(timeout=timeout) == [event]
    finally:
        debouncer.stop()
        debouncer.join(timeout)


def test_racy(tmp_path):
    run(EventDebouncer, tmp_path / "app.toml", timeout=3)


def test_fixed(tmp_path):
    run(LookingDebouncer, tmp_path / "app.toml", timeout=20)
