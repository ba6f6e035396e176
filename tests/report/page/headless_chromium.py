"""Drives Chromium over its DevTools pipe, which needs no driver package and opens no port."""

import itertools
import json
import os
import select
import shutil
import signal
import subprocess

EXECUTABLE = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1280,900",
    "--remote-debugging-pipe",
]
PATIENCE = 120  # seconds, for a machine under load


class Chromium:
    def __init__(self, profile):
        # Chromium reads commands from descriptor 3 and answers on 4.
        launch = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(
            [*launch, EXECUTABLE, *FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._ids = itertools.count(1)
        self._unread = b""
        self._session = {}
        self.events = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._process:
            os.killpg(self._process.pid, signal.SIGKILL)

    def open(self, path, fragment=""):
        if not self._session:
            target = self.call("Target.createTarget", url="about:blank")
            self._session = self.call("Target.attachToTarget", flatten=True, **target)
            for domain in ("Page", "Runtime", "Log", "Network"):
                self.call(f"{domain}.enable")
            self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        if fragment:  # or the page that is open would only scroll
            self._load("about:blank")
        self._load(path.as_uri() + fragment)

    def _load(self, url):
        self.events.clear()
        loader = self.call("Page.navigate", url=url)["loaderId"]
        while not any(e["loaderId"] == loader for e in self.seen("Page.frameNavigated", "frame")):
            self._receive()
        self.evaluate(
            "document.readyState == 'complete' || new Promise(done => onload = () => done())"
        )

    def evaluate(self, expression):
        reply = self.call(
            "Runtime.evaluate",
            expression=expression,
            returnByValue=True,
            awaitPromise=True,
            userGesture=True,
        )
        assert "exceptionDetails" not in reply, reply["result"]
        return reply["result"].get("value")

    def seen(self, method, key):
        """One parameter of each event of a kind, since the page was opened."""
        return [event["params"][key] for event in self.events if event["method"] == method]

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "Chromium is silent"
            chunk = self._process.stdout.read(2**16)
            assert chunk, "Chromium exited"
            self._unread += chunk
        raw, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(raw)
        if "method" in message:
            self.events.append(message)
        return message
