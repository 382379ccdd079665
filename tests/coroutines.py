"""Runs the tests that are coroutines."""

import asyncio
from functools import wraps

TIMEOUT = 60


def in_event_loop(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), TIMEOUT))

    return run


class SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps to the next timer."""

    def __init__(self):
        super().__init__()
        self._selector.select = self._skip
        self.now = 0.0

    def time(self):
        return self.now

    def _skip(self, seconds):
        assert seconds is not None, "every task waits for another"
        self.now += seconds
        return []


def in_simulated_time(test):
    @wraps(test)
    def run(*args, **kwargs):
        return asyncio.run(test(*args, **kwargs), loop_factory=SimulatedLoop)

    return run


async def settle():
    """Let the other tasks go as far as they can without a timer or a thread."""
    for _ in range(50):
        await asyncio.sleep(0)
