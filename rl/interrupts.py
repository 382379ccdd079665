"""Holds Ctrl-C and SIGTERM back while something must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """The first signal takes effect at the end of the block, even one that fails, and a second one at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers, held = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}, list[int]()

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, frame: FrameType | None) -> None:
        restore()
        held.append(number)

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        restore()
        if held:
            signal.raise_signal(held[0])
