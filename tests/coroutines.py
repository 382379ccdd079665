"""Runs the tests that are coroutines."""

import asyncio
from functools import wraps

TIMEOUT = 60


def in_event_loop(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), TIMEOUT))

    return run


async def settle():
    """Let the other tasks go as far as they can without a timer or a thread."""
    for _ in range(50):
        await asyncio.sleep(0)
