"""Starts a policy's trainer and sampler on the cluster."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import ray

from lockstep.launch.cluster.actor_group import ActorGroup, load_side_by_side, measure_side_by_side
from lockstep.launch.cluster.actors import wait_for
from lockstep.launch.cluster.remote_encoder import RemoteEncoder
from lockstep.launch.cluster.remote_trainer import RemoteTrainer
from lockstep.launch.cluster.reservation import Reservation, reserve
from lockstep.launch.cluster.residency import PrefixCosts
from lockstep.launch.cluster.sampler_pool import SamplerPool
from lockstep.launch.memory.footprint import teacher_storage, tower_limit
from lockstep.launch.memory.plan import plan_memory
from lockstep.launch.memory.planner import Workload
from lockstep.rl.config import MtpConfig, PolicyConfig
from lockstep.rl.encoding.encoder import start_encoder
from lockstep.rl.errors import WorkerLost
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.layouts import split_of
from lockstep.rl.protocols import Encoder, Trainer
from lockstep.rl.task.model import PolicyModel
from lockstep.rl.task.teacher import Teacher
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
    sampler: SamplerPool | None
    encoder: RemoteEncoder
    takes_turns: bool  # with their memory


@contextmanager
def start_workers(
    config: PolicyConfig, model: PolicyModel, workload: Workload, with_trainer: bool, with_sampler: bool
) -> Iterator[Workers]:
    """Start the engines, and stop them after the block."""
    towers = model.towers() if workload.has_tower(config) else None
    with (
        reserve(config, with_trainer, with_sampler) as reservation,
        ThreadPoolExecutor(config.rollout.replicas) as restarts,
    ):
        placement = reservation.placement
        replicas = _sampler_replicas(reservation)
        ranks = ActorGroup(reservation, "trainer", placement.trainer, partial(_trainer_factories, config.mtp))
        tower = ActorGroup(reservation, "vision tower", [placement.tower], partial(_tower_factories, model))
        groups: list[ActorGroup[Any]] = [ranks, *replicas] if with_trainer else [*replicas]
        if towers:
            tower.plan = tower_limit(towers)
            groups.append(tower)
        engines = ["the Megatron trainer"] * with_trainer + ["the SGLang sampler"] * with_sampler
        log.info("Starting %s on %s.", " and ".join(engines), placement)
        try:
            plan = plan_memory(config, model, workload, placement, measure_side_by_side(groups))
            log.info("Memory: %s", str(plan.estimate).replace("\n", "\n  "))
            split = split_of(config, with_trainer=with_trainer)
            spec = ModelSpec(model.checkpoint.folder, model.adapter, plan.storage, split, secrets.token_hex())
            ranks.spec = replace(spec, teacher=_teacher_spec(model.teacher, spec) if model.teacher else None)
            ranks.plan = plan.trainer
            tower.spec = ranks.spec
            for replica in replicas:
                replica.spec = replace(spec, adapter=model.adapter.served(config.rollout.speculate > 0))
                replica.plan = plan.sampler
            load_side_by_side(groups)
            _log_readiness(replicas)
            costs = PrefixCosts.of(model.checkpoint, placement.device, config.rollout.tp)
            yield Workers(
                reservation=reservation,
                trainer=RemoteTrainer(ranks) if with_trainer else None,
                sampler=SamplerPool(replicas, config.rollout.stall_timeout, restarts, costs) if with_sampler else None,
                encoder=RemoteEncoder(tower, model, plan.estimate),
                takes_turns=plan.trainer.takes_turns,
            )
            with suppress(WorkerLost):
                closing = [call for replica in replicas for call in replica.submit(SamplerServer.close).references]
                wait_for(closing, "sampler", "closing", ANSWER_TIMEOUT)
        finally:
            reservation.is_open = False
            for group in {*groups, tower}:
                group.stop()


def _teacher_spec(teacher: Teacher, student: ModelSpec) -> ModelSpec:
    if teacher.shares_base:
        return replace(student, adapter=teacher.adapter.spec)
    storage = teacher_storage(student.storage)
    return ModelSpec(teacher.checkpoint.folder, teacher.adapter.spec, storage, student.split, secrets.token_hex())


def _sampler_replicas(reservation: Reservation) -> list[ActorGroup[SamplerServer]]:
    replicas = []
    for index, slot in enumerate(reservation.placement.replicas):
        role = f"sampler {index}" if reservation.config.rollout.replicas > 1 else "sampler"
        replicas.append(ActorGroup(reservation, role, [slot], _sampler_factories, is_async=True))
    return replicas


def _sampler_factories(
    replica: ActorGroup[SamplerServer], specs: Sequence[ModelSpec]
) -> list[Callable[[], SamplerServer]]:
    config = replica.reservation.config
    device = replica.reservation.placement.device
    return [partial(start_server, spec, config.rollout, replica.plan, config.timeout, device) for spec in specs]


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
        partial(start_trainer, spec, config.trainer, mtp, ranks.plan, device, rank, rendezvous)
        for rank, spec in enumerate(specs)
    ]


def _tower_factories(
    model: PolicyModel, tower: ActorGroup[Encoder], specs: Sequence[ModelSpec]
) -> list[Callable[[], Encoder]]:
    (spec,) = specs
    teachers_folder = spec.teacher.folder if spec.teacher and model.towers().teacher else None
    device = tower.reservation.placement.device
    return [partial(start_encoder, spec.folder, teachers_folder, model.max_image_pixels, tower.plan, device)]


def _log_readiness(replicas: Sequence[ActorGroup[SamplerServer]]) -> None:
    seconds = time.time() - psutil.Process().create_time()
    if not replicas:
        log.info("Ready %.0f s after the start.", seconds)
        return
    replica = replicas[0]
    with suppress(WorkerLost):  # the first real call replaces it
        (features,) = wait_for(
            replica.submit(SamplerServer.features).references, replica.role, "start-up", ANSWER_TIMEOUT
        )
        names = ", ".join(name.replace("_", " ") for name, is_on in features.items() if is_on)
        log.info("Ready %.0f s after the start. SGLang runs with: %s.", seconds, names)
