"""The real trainer and sampler, each in a process of its own but without Ray.

Megatron's CPU patches are for a whole process, and SGLang kills the process that started it when it fails.
"""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from itertools import count

import psutil
import torch

from lockstep.launch.cluster.cleanup import end_with_descendants
from lockstep.rl.config import MtpConfig, TrainerConfig
from lockstep.rl.flat_tensors import FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.protocols import TrainerState
from lockstep.trainer.actor import start_trainer
from lockstep.trainer.rendezvous import open_rendezvous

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


def _apply(key, function, args):
    return getattr(_objects[key], function)(*args) if isinstance(function, str) else function(_objects[key], *args)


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
    def __init__(self, host, key):
        self.host = host
        self.key = key

    def apply(self, function, *args):
        """Call `function(object, *args)` in the host."""
        return self.host.run(_apply, self.key, function, args)

    def __getattr__(self, method):
        return lambda *args: self.apply(method, *args)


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


def make_trainer(host, spec, device, adapter, mtp=None, **config):
    trainer = host.create(start_trainer, spec, TrainerConfig(**config), mtp or MtpConfig(), device.type)
    set_adapter(trainer, spec, adapter)
    return trainer


def set_adapter(trainer, spec, adapter):
    trainer.load_state(
        TrainerState(FlatTensors.of(adapter, torch.float32)).renamed(Checkpoint(spec.folder).names.to_megatron)
    )
