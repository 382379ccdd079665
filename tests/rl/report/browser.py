"""Chromium without a network, driven over its debugging pipe."""

import json
import os
import select
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.launch.isolated import UNSHARE, can_isolate

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
    "--no-sandbox",  # it is root within the namespace
]


@contextmanager
def chromium(profile):
    if not (program := next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)):
        pytest.skip("needs chromium on PATH")
    if not can_isolate():
        pytest.skip("needs `unshare --net`, to keep the browser off the network")
    redirect = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    command = [*UNSHARE, *redirect, program, *FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as process:
        try:
            yield Tab(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def visible_text(report, profile):
    """What a reader sees on opening a report.html. `profile` is an empty folder. It skips the test without chromium."""
    with chromium(profile) as tab:
        tab.open(report)
        assert tab.errors() == []
        return tab.run("document.body.innerText")


class Tab:
    def __init__(self, process):
        self.process = process
        self.unread = b""
        self.events = []
        self.session = {}
        self.num_calls = 0
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self.num_calls += 1
        request = {"id": self.num_calls, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        return self._until(lambda message: message.get("id") == self.num_calls)["result"]

    def _until(self, is_wanted):
        deadline = time.monotonic() + 60
        while True:
            while b"\0" not in self.unread:
                assert select.select([self.process.stdout], [], [], max(0, deadline - time.monotonic()))[0]
                chunk = self.process.stdout.read(1 << 20)
                assert chunk, "chromium has ended"
                self.unread += chunk
            text, self.unread = self.unread.split(b"\0", 1)
            self.events.append(message := json.loads(text))
            if is_wanted(message):
                return message

    def open(self, path, width=1280, scheme="light", fragment=""):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._load("Page.navigate", url=path.as_uri() + fragment)

    def reload(self):
        self._load("Page.reload")

    def go(self, distance):
        """Back or Forward, by so many entries of the history."""
        history = self.call("Page.getNavigationHistory")
        entry = history["entries"][history["currentIndex"] + distance]
        self.events.clear()
        self.call("Page.navigateToHistoryEntry", entryId=entry["id"])
        self._await("Page.navigatedWithinDocument", "Page.frameNavigated")
        self.run("document.readyState === 'complete' || new Promise((done) => addEventListener('load', done))")
        self.settle()

    def _load(self, method, **params):
        self.events.clear()
        self.call(method, **params)
        self._await("Page.loadEventFired", "Page.navigatedWithinDocument")
        self.settle()

    def _await(self, *methods):
        if not self.seen(*methods):
            self._until(lambda message: message.get("method") in methods)

    def settle(self):
        self.run("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def run(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({selector!r})].map((node) => node.textContent)")

    def values(self, *controls):
        return self.run(f"{list(controls)!r}.map((id) => document.getElementById(id).value)")

    def enter(self, control, value):
        node = f"document.getElementById({control!r})"
        self.run(f"{node}.value = {json.dumps(value)}; {node}.dispatchEvent(new Event('input'))")

    def press(self, key):
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key)

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def errors(self):
        """Exceptions, and what the browser refused or could not draw."""
        return self.seen("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
