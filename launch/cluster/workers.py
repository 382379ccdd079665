"""Starts a policy's trainer and sampler on the cluster."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import ray

from lockstep.launch.cluster.actor_group import ActorGroup, start_side_by_side
from lockstep.launch.cluster.actors import wait_for
from lockstep.launch.cluster.remote_trainer import RemoteTrainer
from lockstep.launch.cluster.reservation import Reservation, reserve
from lockstep.launch.cluster.sampler_pool import SamplerPool
from lockstep.rl.config import ClusterConfig, MtpConfig
from lockstep.rl.errors import WorkerLost
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.protocols import Trainer
from lockstep.rollout.actor import start_server
from lockstep.rollout.server import SamplerServer
from lockstep.trainer.actor import start_trainer
from lockstep.trainer.rendezvous import open_rendezvous

log = logging.getLogger(__name__)

ANSWER_TIMEOUT = 30.0


@dataclass(frozen=True)
class Workers:
    reservation: Reservation
    trainer: RemoteTrainer | None
    sampler: SamplerPool


@contextmanager
def start_workers(
    config: ClusterConfig, spec: ModelSpec, mtp: MtpConfig, context: int, with_trainer: bool = True
) -> Iterator[Workers]:
    """Start the engines, and stop them after the block. `context` is the longest prompt and response together."""
    with reserve(config, with_trainer) as reservation, ThreadPoolExecutor(config.rollout.replicas) as restarts:
        placement = reservation.placement
        replicas = _sampler_replicas(reservation, spec, context)
        ranks = ActorGroup(reservation, "trainer", placement.trainer, spec, partial(_trainer_factories, mtp))
        groups: list[ActorGroup[Any]] = [ranks, *replicas] if with_trainer else [*replicas]
        log.info("Starting %sthe SGLang sampler on %s.", "the Megatron trainer and " * with_trainer, placement)
        try:
            start_side_by_side(groups)
            _log_readiness(replicas[0])
            sampler = SamplerPool(replicas, config.rollout.stall_timeout, restarts)
            yield Workers(reservation, RemoteTrainer(ranks) if with_trainer else None, sampler)
            with suppress(WorkerLost):
                closing = [call for replica in replicas for call in replica.submit(SamplerServer.close).references]
                wait_for(closing, "sampler", "closing", ANSWER_TIMEOUT)
        finally:
            reservation.is_open = False
            for group in groups:
                group.stop()


def _sampler_replicas(reservation: Reservation, spec: ModelSpec, context: int) -> list[ActorGroup[SamplerServer]]:
    config = reservation.config
    placement = reservation.placement
    rollout = replace(config.rollout, memory_fraction=config.rollout.memory_fraction or placement.sampler_memory)
    served = replace(spec, adapter=spec.adapter.served(rollout.speculate > 0))

    def factories(_: object, specs: Sequence[ModelSpec]) -> list[Callable[[], SamplerServer]]:
        return [partial(start_server, specs[0], rollout, context, config.timeout, placement.device)]

    replicas = []
    for index, slot in enumerate(placement.replicas):
        role = f"sampler {index}" if rollout.replicas > 1 else "sampler"
        replicas.append(ActorGroup(reservation, role, [slot], served, factories, is_async=True))
    return replicas


def _trainer_factories(
    mtp: MtpConfig, ranks: ActorGroup[Trainer], specs: Sequence[ModelSpec]
) -> list[Callable[[], Trainer]]:
    config = ranks.reservation.config
    device = ranks.reservation.placement.device
    rendezvous = None
    if len(specs) > 1:
        addresses = [ranks.run_on(rank, ray.util.get_node_ip_address) for rank in range(len(specs))]
        machines = list(dict.fromkeys(addresses))
        host = machines[0] if len(machines) > 1 else None
        rendezvous = ranks.run_on(0, open_rendezvous, host, config.timeout)
        log.info("The trainer has %d ranks on %s.", len(specs), ", ".join(machines))
    mtp = replace(mtp, depth=mtp.depth_for(config.rollout.speculate))
    return [
        partial(start_trainer, spec, config.trainer, mtp, device, rank, rendezvous) for rank, spec in enumerate(specs)
    ]


def _log_readiness(replica: ActorGroup[SamplerServer]) -> None:
    with suppress(WorkerLost):  # the first real call replaces it
        (features,) = wait_for(
            replica.submit(SamplerServer.features).references, replica.role, "start-up", ANSWER_TIMEOUT
        )
        names = ", ".join(name.replace("_", " ") for name, is_on in features.items() if is_on)
        seconds = time.time() - psutil.Process().create_time()
        log.info("Ready %.0f s after the start. SGLang runs with: %s.", seconds, names)
