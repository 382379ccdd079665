"""Starts a run's trainer and sampler on the cluster."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import ray

from lockstep.launch.cluster.actor_group import ActorGroup, Reservation, reserve, start_side_by_side
from lockstep.launch.cluster.sampler_pool import SamplerPool
from lockstep.rl.algorithms.table import algorithm_of
from lockstep.rl.config import Config
from lockstep.rl.errors import RunError, WorkerFailed, WorkerLost
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rollout.actor import start_sampler
from lockstep.trainer.actor import start_trainer
from lockstep.trainer.rendezvous import open_rendezvous

log = logging.getLogger(__name__)

CLOSE_TIMEOUT = 30.0


@dataclass
class Ranks:
    """Implements `rl.protocols.Trainer`: every rank gets each call, and the first answers."""

    crew: ActorGroup
    is_stuck: bool = False  # one of several ranks has failed, and the others may wait for it in an exchange

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *args: Any) -> Any:
        if self.is_stuck:
            raise RunError("The trainer's other ranks are waiting for the one that failed.")
        try:
            return self.crew.wait(self.crew.submit(method, *args), method)[0]
        except WorkerFailed:
            self.is_stuck = len(self.crew.actors) > 1
            raise


@dataclass(frozen=True)
class Workers:
    site: Reservation
    trainer: Any  # `Ranks`, if there are any
    sampler: SamplerPool


def _trainer_calls(crew: ActorGroup, specs: Sequence[ModelSpec]) -> list[Any]:
    config = crew.site.config
    rendezvous = None
    if len(specs) > 1:
        addresses = [crew.run(rank, ray.util.get_node_ip_address) for rank in range(len(specs))]
        rendezvous = crew.run(0, open_rendezvous, addresses[0] if len(set(addresses)) > 1 else None, config.timeout)
        log.info("The trainer has %d ranks on %s.", len(specs), ", ".join(dict.fromkeys(addresses)))
    settings = config.trainer, algorithm_of(config).objective, config.temperature, crew.site.placement.device
    return [(start_trainer, spec, *settings, rank, rendezvous) for rank, spec in enumerate(specs)]


def _sampler_calls(context: int, crew: ActorGroup, specs: Sequence[ModelSpec]) -> list[Any]:
    config = crew.site.config
    placement = crew.site.placement
    rollout = replace(config.rollout, memory_fraction=config.rollout.memory_fraction or placement.sampler_memory)
    spec = replace(specs[0], adapter=specs[0].adapter.served(rollout.speculate > 0))
    return [(start_sampler, spec, rollout, context, config.timeout, placement.device)]


@contextmanager
def start_workers(config: Config, spec: ModelSpec, context: int, with_trainer: bool = True) -> Iterator[Workers]:
    with reserve(config, spec, with_trainer) as site:
        seats = site.placement.replicas
        roles = [f"sampler {index}" if len(seats) > 1 else "sampler" for index in range(len(seats))]
        replicas = [
            ActorGroup(site, role, [seat], partial(_sampler_calls, context))
            for role, seat in zip(roles, seats, strict=True)
        ]
        trainer = ActorGroup(site, "trainer", site.placement.trainer, _trainer_calls)
        log.info("Starting %sthe SGLang sampler on %s.", "the Megatron trainer and " * with_trainer, site.placement)
        try:
            start_side_by_side([trainer, *replicas])
            with suppress(WorkerLost):  # the first real call replaces it
                (features,) = replicas[0].wait(replicas[0].submit("features"), "start-up")
                names = ", ".join(name.replace("_", " ") for name, is_on in features.items() if is_on)
                seconds = time.time() - psutil.Process().create_time()
                log.info("Ready %.0f s after the start. SGLang runs with: %s.", seconds, names)
            yield Workers(site, Ranks(trainer), SamplerPool(replicas, config.rollout.stall_timeout))
            with suppress(WorkerLost):
                replicas[0].wait([call for crew in replicas for call in crew.submit("close")], "closing", CLOSE_TIMEOUT)
        finally:
            site.is_open = False
            for crew in (trainer, *replicas):
                crew.dismiss()
