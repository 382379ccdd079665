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

from launch.crews import Crew, Site, reserve, start_side_by_side
from launch.fleet import Fleet
from rl.algorithms import algorithm_of
from rl.config import Config
from rl.errors import RunError, WorkerFailed, WorkerLost
from rl.model.weights import ModelSpec
from rollout.actor import start_sampler
from trainer.actor import start_trainer
from trainer.meeting import open_meeting

log = logging.getLogger(__name__)

CLOSE_TIMEOUT = 30.0


@dataclass
class Ranks:
    """Implements `rl.workers.Trainer`: every rank gets each call, and the first answers."""

    crew: Crew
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
    site: Site
    trainer: Any  # `Ranks`, if there are any
    sampler: Fleet


def _trainer_calls(crew: Crew, specs: Sequence[ModelSpec]) -> list[Any]:
    config, meeting = crew.site.config, None
    if len(specs) > 1:
        addresses = [crew.run(rank, ray.util.get_node_ip_address) for rank in range(len(specs))]
        meeting = crew.run(0, open_meeting, addresses[0] if len(set(addresses)) > 1 else None, config.timeout)
        log.info("The trainer has %d ranks on %s.", len(specs), ", ".join(dict.fromkeys(addresses)))
    settings = config.trainer, algorithm_of(config).objective, config.temperature, crew.site.placement.device
    return [(start_trainer, spec, *settings, rank, meeting) for rank, spec in enumerate(specs)]


def _sampler_calls(context: int, crew: Crew, specs: Sequence[ModelSpec]) -> list[Any]:
    config, placement = crew.site.config, crew.site.placement
    rollout = replace(config.rollout, memory_fraction=config.rollout.memory_fraction or placement.sampler_memory)
    spec = replace(specs[0], adapter=specs[0].adapter.served(rollout.speculate > 0))
    return [(start_sampler, spec, rollout, context, config.timeout, placement.device)]


@contextmanager
def start_workers(config: Config, spec: ModelSpec, context: int, with_trainer: bool = True) -> Iterator[Workers]:
    with reserve(config, spec, with_trainer) as site:
        seats = site.placement.replicas
        roles = [f"sampler {index}" if len(seats) > 1 else "sampler" for index in range(len(seats))]
        replicas = [
            Crew(site, role, [seat], partial(_sampler_calls, context)) for role, seat in zip(roles, seats, strict=True)
        ]
        trainer = Crew(site, "trainer", site.placement.trainer, _trainer_calls)
        log.info("Starting %sthe SGLang sampler on %s.", "the Megatron trainer and " * with_trainer, site.placement)
        try:
            start_side_by_side([trainer, *replicas])
            with suppress(WorkerLost):  # the first real call replaces it
                (features,) = replicas[0].wait(replicas[0].submit("features"), "start-up")
                names = ", ".join(name.replace("_", " ") for name, is_on in features.items() if is_on)
                seconds = time.time() - psutil.Process().create_time()
                log.info("Ready %.0f s after the start. SGLang runs with: %s.", seconds, names)
            yield Workers(site, Ranks(trainer), Fleet(replicas, config.rollout.stall_timeout))
            with suppress(WorkerLost):
                replicas[0].wait([call for crew in replicas for call in crew.submit("close")], "closing", CLOSE_TIMEOUT)
        finally:
            site.is_open = False
            for crew in (trainer, *replicas):
                crew.dismiss()
