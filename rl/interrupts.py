"""Ctrl-C and SIGTERM end a run, but not while something must not be left half done."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

ECHO_SECONDS = 2.0  # `timeout` signals its command and then the command's group, so one SIGTERM can arrive twice


class Terminated(KeyboardInterrupt):
    pass


def interrupt_on_sigterm() -> None:
    last = -math.inf

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if time.monotonic() - last >= ECHO_SECONDS:
            last = time.monotonic()
            raise Terminated

    signal.signal(signal.SIGTERM, interrupt)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """The first signal takes effect at the end of the block, even one that fails, and a second one at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    held, held_since = None, 0.0

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal held, held_since
        if held is None:
            held, held_since = number, time.monotonic()
        elif not (number == held == signal.SIGTERM and time.monotonic() - held_since < ECHO_SECONDS):
            restore()
            signal.raise_signal(number)

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        restore()
        if held:
            signal.raise_signal(held)
