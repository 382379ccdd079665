"""Ctrl-C and SIGTERM end a run, but not while something must not be left half done."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ECHO_SECONDS = 2.0  # `timeout` passes a signal on to its command and to the command's group, so it arrives again


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM raises `Terminated`, as Ctrl-C raises `KeyboardInterrupt`."""

    def interrupt(number: int) -> None:
        raise Terminated if number == signal.SIGTERM else KeyboardInterrupt

    with _handling(interrupt):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """The first signal takes effect at the end of the block, even one that fails, and a second one at once."""
    held = list[int]()

    def hold(number: int) -> None:
        held.append(number)
        if len(held) > 1:
            restore()
            signal.raise_signal(number)

    try:
        with _handling(hold) as restore:
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextmanager
def _handling(react: Callable[[int], None]) -> Iterator[Callable[[], None]]:
    """Echoes are dropped, and an ignored signal stays so. Yields a function that brings the old handlers back early."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    old = {number: handler for number in numbers if (handler := signal.getsignal(number)) != signal.SIG_IGN}
    last = -math.inf

    def handle(number: int, _: object) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= ECHO_SECONDS:
            last = now
            react(number)

    def restore() -> None:
        for number, handler in old.items():
            signal.signal(number, handler)

    try:
        for number in old:
            signal.signal(number, handle)
        yield restore
    finally:
        restore()
