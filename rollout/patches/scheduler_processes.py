"""The schedulers' processes, started before SGLang asks for them. All then import SGLang at once, not in turn."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np


def _await_order(orders: Connection, readiness: Connection, mailbox: Any) -> None:
    import_module("lockstep.rollout.patches.hooks")
    try:
        environment, target, args = orders.recv()  # ends with the parent, which holds the other end
    except EOFError:
        return
    os.environ.update(environment)
    target(np.frombuffer(mailbox, np.uint8), *args, readiness)


class SpareProcesses:
    """Stands in for the `multiprocessing` module while SGLang's engine starts a scheduler for each rank.

    Pipes and shared memory reach a child most simply at its start, so they are made here.
    """

    set_start_method = staticmethod(multiprocessing.set_start_method)

    def __init__(self, count: int, mailbox_bytes: int) -> None:
        context = multiprocessing.get_context("spawn")
        shared = context.RawArray("B", mailbox_bytes)
        self.mailbox = np.frombuffer(shared, np.uint8)  # SGLang's sockets would copy an adapter several times
        self._spares = list[tuple[Any, Connection, Sequence[Any]]]()
        self._num_used = 0
        for _ in range(count):
            theirs, orders = context.Pipe(duplex=False)
            readiness = context.Pipe(duplex=False)
            process = context.Process(target=_await_order, args=(theirs, readiness[1], shared))
            process.start()
            self._spares.append((process, orders, readiness))

    def any_was_killed(self) -> bool:
        return any((process.exitcode or 0) < 0 for process, _, _ in self._spares)

    def kill(self) -> None:
        for process, _, _ in self._spares:
            process.kill()

    def Pipe(self, duplex: bool) -> Sequence[Any]:
        return self._spares[self._num_used][2]

    def Process(self, target: Callable[..., None], args: Sequence[Any]) -> Any:
        """The target gets the mailbox before its arguments."""
        process, orders, readiness = self._spares[self._num_used]
        assert args[-1] is readiness[1], "SGLang starts a process that is no scheduler"
        self._num_used += 1
        process.start = lambda: orders.send((dict(os.environ), target, args[:-1]))
        return process
