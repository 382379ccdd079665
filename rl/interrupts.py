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
CALLBACK_SECONDS = 3.0  # for each callback before the forced exit

_saving = threading.Lock()
_exit_callbacks: list[Callable[[], None]] = []


class Terminated(KeyboardInterrupt):
    """The process got SIGTERM."""


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes SIGTERM raise `Terminated` in the block, as Ctrl-C raises `KeyboardInterrupt`."""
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
    """Holds a signal back until the block ends, even by an error. A second signal takes effect at once."""
    held: list[int] = []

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
    """Makes the forced exit wait for the block, which writes a checkpoint."""
    with _saving:
        yield


@contextmanager
def before_forced_exit(callback: Callable[[], None]) -> Iterator[None]:
    """Runs `callback`, on another thread, before an exit that is forced during the block."""
    _exit_callbacks.append(callback)
    try:
        yield
    finally:
        _exit_callbacks.remove(callback)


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
        for callback in list(_exit_callbacks):
            thread = threading.Thread(target=callback, daemon=True)
            thread.start()
            thread.join(CALLBACK_SECONDS)
        os._exit(128 + signal.SIGTERM)


@contextmanager
def _handling(react: Callable[[int], None]) -> Iterator[Callable[[], None]]:
    """Calls `react` on Ctrl-C and SIGTERM in the block. Yields a function that brings the old handlers back early.

    A signal's echo is dropped, and an ignored signal stays ignored.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    old = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    last_signal_time = -math.inf

    def handle(number: int, _: object) -> None:
        nonlocal last_signal_time
        now = time.monotonic()
        if now - last_signal_time >= ECHO_SECONDS:
            last_signal_time = now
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
