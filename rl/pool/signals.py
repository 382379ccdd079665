"""Which signals the pool's processes obey.

A scheduler sends SIGTERM to every process of a job. A worker that died of it would look like a reward that failed, so
only the driver acts on it, and the workers end with the driver.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

DRIVER_SIGNALS = {signal.SIGINT, signal.SIGTERM}
STOP_SIGNAL = signal.SIGRTMIN  # from the driver to a worker's guard; no scheduler or terminal sends it


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Blocks the signals in this thread, so that a process which it starts is safe from its first instruction on."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*DRIVER_SIGNALS, STOP_SIGNAL})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def ignore_driver_signals() -> None:
    """Ignores SIGINT and SIGTERM in this process alone: a reward can still terminate the processes that it starts.

    A program inherits SIG_IGN but no handler. A fork inherits the handler, so it drops it before it takes a signal.
    """

    def ignore(*_: object) -> None:
        pass

    def block() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, DRIVER_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, DRIVER_SIGNALS)

    def obey_again() -> None:
        for number in DRIVER_SIGNALS:
            if signal.getsignal(number) is ignore:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    for number in DRIVER_SIGNALS:
        signal.signal(number, ignore)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=obey_again)
