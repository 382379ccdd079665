"""Gathers the adapter from the trainer, whatever its layout, and loads it into the sampler between requests."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager

from lockstep.rl.errors import SyncError
from lockstep.rl.flat_tensors import BUCKET_BYTES, AdapterUpdate, in_buckets
from lockstep.rl.memory.units import BF16_BYTES
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.names import NameTable
from lockstep.rl.protocols import Sampler, Trainer


def gather_adapter(
    trainer: Trainer, names: NameTable, adapter: AdapterSpec, version: int, bucket_bytes: int = BUCKET_BYTES
) -> AdapterUpdate:
    """Fetch the adapter by Megatron's keys and give it serving names. No transfer holds more than one bucket."""
    buckets = []
    for serving_names in in_buckets(adapter.shapes(), BF16_BYTES, bucket_bytes):
        keys = [names.to_megatron(name) for name in serving_names]
        buckets.append(trainer.export_adapter(keys).renamed(names.to_serving))
    update = AdapterUpdate.of(version, *buckets)
    if problem := adapter.mismatch(update.shapes):
        raise SyncError(f"The trainer's adapter is not the one that the sampler serves: {problem}.")
    return update


class AdapterLoader:
    """Lets callers use the sampler with the adapter that each names, first come, first served.

    Callers that name the same adapter run together. Another adapter is loaded once they have all finished.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._loaded: AdapterUpdate | None = None
        self._queue = asyncio.Lock()
        self._num_users = 0
        self._unused = asyncio.Event()
        self._unused.set()

    @asynccontextmanager
    async def serving(self, adapter: AdapterUpdate) -> AsyncIterator[Sampler]:
        await self.load(adapter)
        self._num_users += 1  # no other task has run since the queue was left
        self._unused.clear()
        try:
            yield self._sampler
        finally:
            self._num_users -= 1
            if not self._num_users:
                self._unused.set()

    async def load(self, adapter: AdapterUpdate) -> None:
        async with self._queue:
            if self._loaded is not adapter:
                await self._unused.wait()
                self._loaded = None  # until the sampler has confirmed one
                await self._sampler.load_adapter(adapter)
                self._loaded = adapter

    async def stand_by(self, has_released: Future[None]) -> None:
        """Have the sampler give its memory back once it is unused, and keep all callers waiting until cancelled."""
        async with self._queue:
            await self._unused.wait()
            await self._sampler.release_memory()
            has_released.set_result(None)
            await asyncio.Event().wait()
