"""Encodes each image once, and hands the same embeddings to the sampler and to the trainer."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from lockstep.rl.encoding.towers import Towers
from lockstep.rl.errors import EncodingFailed, UserError, WorkerFailed
from lockstep.rl.flat_tensors import AdapterUpdate
from lockstep.rl.memory.units import GIB
from lockstep.rl.protocols import Completion, Encoder, OnTokens, Request, Sampler, SamplerUsage
from lockstep.rl.vision.layout import find_spans
from lockstep.rl.vision.records import EncodedImage, ImageKey, PromptImage

# The driver keeps this much. An image that was evicted is encoded again, to the same bits.
CAPACITY = min(8 * GIB, psutil.virtual_memory().total // 16)
NUM_THREADS = 4  # that decode and resize images while the tower works

type Key = tuple[ImageKey, bool]  # and whether the teacher's tower encodes it


class Embeddings:
    """The least recently used make room. All its coroutines run on one loop."""

    def __init__(self, encoder: Encoder | None, towers: Callable[[], Towers], capacity: int = CAPACITY) -> None:
        """`towers` is first called at the first image. `capacity` is in bytes."""
        self._encoder = encoder
        self._open_towers = towers
        self._opening = threading.Lock()
        self._capacity = capacity
        self._threads = ThreadPoolExecutor(NUM_THREADS, "images")
        self._cached: OrderedDict[Key, EncodedImage] = OrderedDict()
        self._encoding: dict[Key, asyncio.Task[EncodedImage]] = {}
        self._num_bytes = 0

    async def encode(self, images: Iterable[ImageKey], for_teacher: bool = False) -> Sequence[EncodedImage]:
        """Return the images' embeddings. Callers that wait for the same ones wake in the same turn of the loop."""
        if self._encoder is None:
            raise UserError("These engines were started without a vision tower, so they cannot be shown images.")
        for_teacher = for_teacher and self._towers().teacher is not None
        return await asyncio.gather(*(self._get(image, for_teacher) for image in images))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _get(self, image: ImageKey, for_teacher: bool) -> EncodedImage:
        assert isinstance(image, PromptImage)
        key = (image.key, for_teacher)
        if key in self._cached:
            self._cached.move_to_end(key)
            return self._cached[key]
        if key not in self._encoding:
            self._encoding[key] = asyncio.create_task(self._add(key, image))
        return await asyncio.shield(self._encoding[key])  # others may be waiting for it too

    async def _add(self, key: Key, image: PromptImage) -> EncodedImage:
        try:
            encoded = await asyncio.wrap_future(self._threads.submit(self._run_tower, image, key[1]))
        finally:
            del self._encoding[key]
        self._cached[key] = encoded
        self._num_bytes += encoded.embeddings.nbytes
        while self._num_bytes > self._capacity:
            _, evicted = self._cached.popitem(last=False)
            self._num_bytes -= evicted.embeddings.nbytes
        return encoded

    def _towers(self) -> Towers:
        with self._opening:
            return self._open_towers()

    def _run_tower(self, image: PromptImage, for_teacher: bool) -> EncodedImage:
        towers = self._towers()
        tower = towers.teacher if for_teacher else towers.policy
        assert tower is not None and self._encoder is not None
        try:
            embeddings = self._encoder.encode(tower.patches(image), image.rows, image.columns, for_teacher)
        except WorkerFailed as error:
            raise EncodingFailed(str(error)) from error
        return EncodedImage(image.digest, image.rows, image.columns, embeddings)


class SeeingSampler:
    """An `rl.protocols.Sampler` that encodes a request's images before it passes the request on."""

    def __init__(self, sampler: Sampler, embeddings: Embeddings) -> None:
        self._sampler = sampler
        self._embeddings = embeddings

    async def sample(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        shown = dict.fromkeys(span.image for span in find_spans(request.prompt_tokens, request.images))
        if request.images:
            request = replace(request, images=await self._embeddings.encode(shown) if shown else ())
        return await self._sampler.sample(request, on_tokens)

    def end_episode(self, episode: int) -> None:
        self._sampler.end_episode(episode)

    async def load_adapter(self, adapter: AdapterUpdate) -> None:
        await self._sampler.load_adapter(adapter)

    async def release_memory(self) -> None:
        await self._sampler.release_memory()

    def usage(self) -> SamplerUsage:
        return self._sampler.usage()
