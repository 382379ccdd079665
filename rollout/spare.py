"""The scheduler's process, started before SGLang asks for it. Both then import SGLang at once, not in turn."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np


def _await_order(orders: Connection, readiness: Connection, mailbox: Any) -> None:
    import_module("rollout.hooks")
    try:
        environment, target, args = orders.recv()  # ends with the parent, which holds the other end
    except EOFError:
        return
    os.environ.update(environment)
    target(np.frombuffer(mailbox, np.uint8), *args, readiness)


class SpareProcess:
    """Stands in for the `multiprocessing` module while SGLang's engine starts its one scheduler.

    Pipes and shared memory reach a child most simply at its start, so they are made here.
    """

    set_start_method = staticmethod(multiprocessing.set_start_method)

    def __init__(self, mailbox_bytes: int) -> None:
        context = multiprocessing.get_context("spawn")
        shared, (theirs, self._orders) = context.RawArray("B", mailbox_bytes), context.Pipe(duplex=False)
        self.mailbox = np.frombuffer(shared, np.uint8)  # SGLang's sockets would copy an adapter several times
        self._readiness = context.Pipe(duplex=False)
        self._process: Any = context.Process(target=_await_order, args=(theirs, self._readiness[1], shared))
        self._process.start()

    def kill(self) -> None:
        self._process.kill()

    def Pipe(self, duplex: bool) -> Sequence[Any]:
        return self._readiness

    def Process(self, target: Callable[..., None], args: Sequence[Any]) -> Any:
        """The target gets the mailbox before its arguments."""
        assert args[-1] is self._readiness[1], "SGLang starts more than one process"
        self._process.start = lambda: self._orders.send((dict(os.environ), target, args[:-1]))
        return self._process
