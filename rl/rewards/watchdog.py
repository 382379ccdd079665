"""Interrupts the main thread when it stops making progress."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class OutOfTime(BaseException):
    """Not an Exception, so that a reward's own `except Exception` cannot turn it into a score."""


@contextmanager
def watchdog(seconds: float) -> Iterator[Callable[[], None]]:
    """Yields a function that restarts the clock. It raises if an interruption was swallowed in the meantime.

    math-verify uses SIGALRM itself, so a thread sends another signal.
    """
    deadline, finished, expired, main = time.monotonic() + seconds, threading.Event(), False, threading.get_ident()

    def made_progress() -> None:
        nonlocal deadline
        if expired:
            raise OutOfTime
        deadline = time.monotonic() + seconds

    def watch() -> None:
        nonlocal deadline, expired
        while not finished.wait(deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                expired, deadline = True, time.monotonic() + seconds
                signal.pthread_kill(main, signal.SIGUSR2)

    def interrupt(*_: Any) -> None:
        if not finished.is_set():
            raise OutOfTime

    previous, thread = signal.signal(signal.SIGUSR2, interrupt), threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield made_progress
    finally:
        finished.set()
        thread.join()
        signal.signal(signal.SIGUSR2, previous)
