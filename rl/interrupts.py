"""Ctrl-C and SIGTERM end a run, but not while something must not be left half done."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ECHO_SECONDS = 2.0  # `timeout` passes a signal on to its command and to the command's group, so it arrives again
GRACE_SECONDS = 10.0  # from SIGTERM to the forced exit
LAST_WORDS_SECONDS = 3.0

_saving = threading.Lock()
_last_words: list[Callable[[], None]] = []


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM raises `Terminated`, as Ctrl-C raises `KeyboardInterrupt`."""

    received = []

    def interrupt(number: int) -> None:
        received.append(number)
        raise Terminated if number == signal.SIGTERM else KeyboardInterrupt

    try:
        with _handling(interrupt):
            yield
    except KeyboardInterrupt as interruption:
        if signal.SIGTERM in received:  # Ray's calls turn any subclass into a plain one
            raise Terminated from interruption
        raise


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
def saving() -> Iterator[None]:
    """The forced exit waits for this block, which writes a checkpoint."""
    with _saving:
        yield


@contextmanager
def before_forced_exit(callback: Callable[[], None]) -> Iterator[None]:
    """If the exit is forced during the block, `callback` runs first, on another thread."""
    _last_words.append(callback)
    try:
        yield
    finally:
        _last_words.remove(callback)


def force_exit_after_sigterm() -> None:
    """Ends the process with status 143 soon after a SIGTERM, if it has not ended by itself.

    When the signal has ended a Ray cluster too, Ray's calls block for a minute and run no handler meanwhile.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=_watch_for_sigterm, args=(reader,), name="sigterm", daemon=True).start()


def _watch_for_sigterm(signals: int) -> None:
    while signal.SIGTERM not in os.read(signals, 64):
        pass
    time.sleep(GRACE_SECONDS)
    with _saving:
        for callback in list(_last_words):
            thread = threading.Thread(target=callback, daemon=True)
            thread.start()
            thread.join(LAST_WORDS_SECONDS)
        os._exit(128 + signal.SIGTERM)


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
