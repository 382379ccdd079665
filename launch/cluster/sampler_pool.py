"""The sampler's replicas as one sampler. A sample depends on its seed alone, so any replica can draw it again."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from lockstep.launch.cluster.actor_group import ActorGroup
from lockstep.launch.cluster.residency import PrefixCosts, Residency
from lockstep.rl.errors import WorkerLost
from lockstep.rl.flat_tensors import AdapterUpdate
from lockstep.rl.protocols import Completion, OnTokens, Request, SamplerUsage
from lockstep.rollout.server import SamplerServer

ANSWER_MARGIN = 10.0  # beyond the stall timeout, so that a replica that can still answer says what is wrong
STALL_ADVICE = "; see --rollout.stall-timeout"


class SamplerPool:
    """An `rl.protocols.Sampler` on Ray actors. It replaces those that it loses, on the threads of `restarts`."""

    def __init__(
        self,
        replicas: Sequence[ActorGroup[SamplerServer]],
        stall_timeout: float,
        restarts: Executor,
        costs: PrefixCosts,
    ) -> None:
        self._replicas = [_Replica(actor, stall_timeout + ANSWER_MARGIN, restarts, costs) for actor in replicas]

    async def sample(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        replica = self._replicas[request.group % len(self._replicas)]
        if request.episode is None:
            return await replica.sample(request, on_tokens)
        return await replica.residency.take_turn(request, partial(replica.sample, request, on_tokens))

    def end_episode(self, episode: int) -> None:
        for replica in self._replicas:
            replica.residency.end(episode)

    async def load_adapter(self, adapter: AdapterUpdate) -> None:
        await asyncio.gather(*(replica.load_adapter(adapter) for replica in self._replicas))

    async def release_memory(self) -> None:
        await asyncio.gather(*(replica.release_memory() for replica in self._replicas))

    def usage(self) -> SamplerUsage:
        usages = [replica.usage for replica in self._replicas]
        return SamplerUsage(max(usage.peak_bytes for usage in usages), max(usage.peak_batch for usage in usages))


@dataclass
class _Pending:
    request: Request
    completion: asyncio.Future[Completion]
    on_tokens: OnTokens | None
    num_received: int = 0  # tokens, since the request was last sent
    num_delivered: int = 0

    def deliver(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Pass on the tokens that are new. A replacement draws the same response again from its start."""
        num_repeated = self.num_delivered - self.num_received
        self.num_received += len(tokens)
        if self.on_tokens and self.num_received > self.num_delivered and not self.completion.done():
            self.num_delivered = self.num_received
            self.on_tokens(tokens[num_repeated:], logprobs[num_repeated:])


class _Replica:
    """The driver's end of one `SamplerServer`."""

    def __init__(
        self, actor: ActorGroup[SamplerServer], timeout: float, restarts: Executor, costs: PrefixCosts
    ) -> None:
        self.usage = SamplerUsage()
        self.residency = Residency(lambda: actor.plan, costs)
        self._actor = actor
        self._timeout = timeout
        self._restarts = restarts
        self._adapter: AdapterUpdate | None = None
        self._keys = count()
        self._pending: dict[int, _Pending] = {}  # the requests that someone is waiting for
        self._sent: set[int] = set()  # those that the server has, and has not returned
        self._one_call_at_a_time = asyncio.Lock()  # Ray may reorder the calls to an async actor
        self._serving: asyncio.Task[None] | None = None
        self._is_listening = False  # an `exchange` is under way, and has not been woken

    async def sample(self, request: Request, on_tokens: OnTokens | None) -> Completion:
        key = next(self._keys)
        completion = asyncio.get_running_loop().create_future()
        self._pending[key] = _Pending(request, completion, on_tokens)
        self._notify()
        try:
            return await completion
        finally:
            del self._pending[key]
            if key in self._sent:  # it was cancelled
                self._notify()

    async def load_adapter(self, adapter: AdapterUpdate) -> None:
        await asyncio.shield(self._load(adapter))  # a restart cannot be cancelled, so it must keep the lock

    async def release_memory(self) -> None:
        await asyncio.shield(self._release())

    async def _release(self) -> None:
        async with self._one_call_at_a_time:
            self._sent.clear()
            call = self._actor.submit(SamplerServer.release_memory)
            try:
                await self._actor.result_async(call, "releasing its caches", self._timeout, STALL_ADVICE)
            except WorkerLost as error:
                await self._replace(error)  # a sampler that takes turns starts without its caches

    async def _load(self, adapter: AdapterUpdate) -> None:
        async with self._one_call_at_a_time:
            self._adapter = adapter
            try:
                await self._send_adapter()
            except WorkerLost as error:
                await self._replace(error)

    def _notify(self) -> None:
        """See to it that the server soon hears of new and cancelled requests."""
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        elif self._is_listening:
            self._is_listening = False
            self._actor.submit(SamplerServer.wake)

    async def _serve(self) -> None:
        """Exchange requests for completions until there are none left. An error goes to all who are waiting."""
        try:
            while self._pending or self._sent:
                await self._until_requests_stop_coming()
                async with self._one_call_at_a_time:
                    try:
                        await self._exchange()
                    except WorkerLost as error:
                        await self._replace(error)
        except Exception as error:
            self._sent.clear()
            for pending in self._pending.values():
                if not pending.completion.done():
                    pending.completion.set_exception(error)

    async def _until_requests_stop_coming(self) -> None:
        """Wait for a turn of the event loop that adds no request, so that those made together travel together."""
        num_seen = -1
        while num_seen != len(self._pending):
            num_seen = len(self._pending)
            await asyncio.sleep(0)

    async def _exchange(self) -> None:
        awaited = {key: pending.request for key, pending in self._pending.items() if not pending.completion.done()}
        new = {key: request for key, request in awaited.items() if key not in self._sent}
        cancelled = self._sent - awaited.keys()
        if not awaited and not cancelled:
            return
        self._sent = set(awaited)
        streamed = {key for key in new if self._pending[key].on_tokens}
        for key in streamed:
            self._pending[key].num_received = 0
        call = self._actor.submit(SamplerServer.exchange, new, cancelled, streamed)
        self._is_listening = True
        try:
            news = await self._actor.result_async(call, "sampling", self._timeout, STALL_ADVICE)
        finally:
            self._is_listening = False
        for key, tokens, logprobs in news.pieces:
            if key in self._pending:
                self._pending[key].deliver(tokens, logprobs)
        for key, completion in news.completions.items():
            self._sent.discard(key)
            if key in self._pending and not self._pending[key].completion.done():
                self._pending[key].completion.set_result(completion)

    async def _send_adapter(self) -> None:
        assert self._adapter is not None
        self._sent.clear()  # a load drops every request, and a new server has none
        call = self._actor.submit(SamplerServer.load_adapter, self._adapter)
        usage = await self._actor.result_async(call, "loading the adapter", self._timeout, STALL_ADVICE)
        self.usage = replace(usage, peak_bytes=max(self.usage.peak_bytes, usage.peak_bytes))

    async def _replace(self, error: WorkerLost) -> None:
        while True:
            await asyncio.wrap_future(self._restarts.submit(self._actor.replace, error))
            try:
                if self._adapter:
                    await self._send_adapter()
                return
            except WorkerLost as next_error:
                error = next_error
