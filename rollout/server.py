"""The sampler as its Ray actor offers it. The driver can import this without importing SGLang.

Requests and completions cross in batches. With a call for each, a step's requests would trickle in, and SGLang would
spend a whole forward pass on the first few.
"""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from lockstep.rl.flat_tensors import AdapterUpdate
from lockstep.rl.protocols import Completion, Request, SamplerUsage

if TYPE_CHECKING:
    from lockstep.rollout.engine import SglangSampler

HEARTBEAT_SECONDS = 1.0


class SamplerServer:
    def __init__(self, sampler: "SglangSampler") -> None:
        self.sampler = sampler
        self._running: dict[int, asyncio.Task[Completion]] = {}  # by the caller's key
        self._has_news = asyncio.Event()

    async def exchange(self, new: Mapping[int, Request], cancelled: Collection[int]) -> dict[int, Completion]:
        """Start and cancel requests, and return those that have ended. Wait for one to end, `wake` or a heartbeat."""
        await self._cancel(cancelled)
        for key, request in new.items():
            self._running[key] = asyncio.create_task(self.sampler.sample(request))
            self._running[key].add_done_callback(lambda _: self._has_news.set())
        if self._running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), HEARTBEAT_SECONDS)
        self._has_news.clear()
        self.sampler.check_progress()
        ended = [key for key, task in self._running.items() if task.done()]
        return {key: self._running.pop(key).result() for key in ended}

    async def wake(self) -> None:
        """Make `exchange` return, because the caller has more to send."""
        self._has_news.set()

    async def load_adapter(self, adapter: AdapterUpdate) -> SamplerUsage:
        """Drop all requests and load the adapter."""
        await self._cancel(list(self._running))
        await self.sampler.load_adapter(adapter)
        return self.sampler.usage()

    async def release_memory(self) -> None:
        """Drop all requests and give the caches' memory back."""
        await self._cancel(list(self._running))
        await self.sampler.release_memory()

    async def features(self) -> dict[str, bool]:
        return self.sampler.features()

    async def close(self) -> None:
        self.sampler.close()

    async def _cancel(self, keys: Collection[int]) -> None:
        tasks = [self._running.pop(key) for key in keys if key in self._running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
