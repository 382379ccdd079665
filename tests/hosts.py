"""The real trainer and sampler, each in a process of its own but without Ray.

Megatron's CPU patches are for a whole process, and SGLang kills the process that started it when it fails.
"""

import asyncio
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from itertools import count
from operator import attrgetter

import psutil
import torch
from ray import cloudpickle

from lockstep.launch.cluster.cleanup import end_with_descendants
from lockstep.launch.cluster.residency import PrefixCosts
from lockstep.launch.cluster.sampler_pool import SamplerPool
from lockstep.rl.config import MtpConfig, TrainerConfig
from lockstep.rl.flat_tensors import FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.memory.plans import USUAL_TOKENS_PER_BATCH, TrainerPlan
from lockstep.rl.protocols import TrainerState
from lockstep.rollout import server as server_module
from lockstep.rollout.actor import start_server
from lockstep.rollout.sizing import SamplerSizing
from lockstep.trainer.actor import start_trainer
from lockstep.trainer.rendezvous import open_rendezvous

COSTS = PrefixCosts(100, needs_state=True)  # so slow that an episode keeps its room on a busy machine too
TIMEOUT = 400
# A process that has touched CUDA cannot be forked.
PROCESSES = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
PROCESSES.set_forkserver_preload(["tests.preloaded"])
_objects = {}


def _create(key, factory, args):
    _objects[key] = factory(*args)


def _replace(key, factory, args):
    """Each of a trainer's process groups has a thread that polls, and hundreds of those would take up the cores."""
    _objects.clear()
    gc.unfreeze()
    _create(key, factory, args)


def _apply(key, pickled_call):
    function, args, kwargs = cloudpickle.loads(pickled_call)
    target = _objects[key]
    bound = getattr(target, function) if isinstance(function, str) else partial(function, target)
    return bound(*args, **kwargs)


class Host:
    def __init__(self):
        self.pool = ProcessPoolExecutor(1, PROCESSES)
        self.keys = count()
        self.run(torch.set_num_threads, 1)

    def run(self, function, *args):
        return self.pool.submit(function, *args).result(TIMEOUT)

    def create(self, factory, *args):
        key = next(self.keys)
        self.run(_create, key, factory, args)
        return Proxy(self, key)

    def close(self):
        for pid in list(self.pool._processes):
            if psutil.pid_exists(pid):
                end_with_descendants({psutil.Process(pid)})
        self.pool.shutdown()


class Proxy:
    """An object in a host, with its methods."""

    def __init__(self, host, key):
        self.host = host
        self.key = key

    def apply(self, function, *args, **kwargs):
        """Call `function(object, ...)` in the host. The call is pickled as Ray does it, so a loss may be a lambda."""
        return self.host.run(_apply, self.key, cloudpickle.dumps((function, args, kwargs)))

    def __getattr__(self, method):
        return partial(self.apply, method)


class Hosts:
    """The ranks of a trainer. Each call goes to all, and the first answers."""

    def __init__(self, count):
        with ThreadPoolExecutor() as pool:
            self.hosts = list(pool.map(lambda _: Host(), range(count)))
        self.rendezvous = self.hosts[0].run(open_rendezvous, None, TIMEOUT / 4)

    def run(self, function, *args):
        return self._first([host.pool.submit(function, *args) for host in self.hosts])

    def create(self, factory, *args):
        key = next(self.hosts[0].keys)
        ranks = enumerate(self.hosts)
        self._first([host.pool.submit(_replace, key, factory, (*args, rank, self.rendezvous)) for rank, host in ranks])
        return Proxy(self, key)

    def close(self):
        for host in self.hosts:
            host.close()

    def _first(self, calls):
        for call in as_completed(calls, TIMEOUT):
            call.result()
        return calls[0].result()


def make_trainer(host, spec, device, adapter, mtp=None, takes_turns=False, **config):
    config = TrainerConfig(**config)
    plan = TrainerPlan(config.tokens_per_batch or USUAL_TOKENS_PER_BATCH, takes_turns=takes_turns)
    trainer = host.create(start_trainer, spec, config, mtp or MtpConfig(), plan, device.type)
    set_adapter(trainer, spec, adapter)
    return trainer


def set_adapter(trainer, spec, adapter):
    trainer.load_state(
        TrainerState(FlatTensors.of(adapter, torch.float32)).renamed(Checkpoint(spec.folder).names.to_megatron)
    )


def make_server(host, spec, device, config, context, **changes):
    """Start a `SamplerServer`. It outlives the samplers and policies that use it, one after another."""
    plan = SamplerSizing(Checkpoint(spec.folder).geometry, config, context, group_size=2).largest()
    return host.create(_start_server, spec, config, replace(plan, **changes), device.type)


def _start_server(spec, config, plan, device):
    server_module.HEARTBEAT_SECONDS = 0.02  # a host takes one call at a time, so `wake` cannot end an exchange
    return start_server(spec, config, plan, TIMEOUT / 2, device)


def run_on_engine(server, function, *args):
    """In the host, await `function(server, *args)` on the engine's event loop, which stands still between calls."""
    try:
        return server.sampler.loop.run_until_complete(function(server, *args))
    finally:
        server.sampler.engine.outbox.flush()


class HostedActor:
    """What a `SamplerPool` needs of an `ActorGroup`, for a hosted server."""

    def __init__(self, server):
        self.server = server
        self.plan = server.apply(attrgetter("sampler.plan"))
        self.calls = ThreadPoolExecutor(1)

    def submit(self, method, *args):
        return self.calls.submit(self.server.apply, run_on_engine, method, *args)

    async def result_async(self, call, *_):
        return await asyncio.wrap_future(call)

    def replace(self, error):
        raise error


def as_sampler(server):
    """Return a hosted server as an `rl.protocols.Sampler`, for use on one event loop."""
    return SamplerPool([HostedActor(server)], TIMEOUT, ThreadPoolExecutor(1), COSTS)
