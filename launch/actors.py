"""Places the trainer and the sampler on Ray actors, and calls them with a deadline."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import ray

from launch.placement import Placement
from rl.algorithms import algorithm_of
from rl.config import Config
from rl.errors import RunError, UserError
from rl.model.weights import ModelSpec
from rl.sync.bundle import Bundle
from rl.workers import Sampler, Trainer
from rollout.actor import start_sampler
from trainer.actor import start_trainer

log = logging.getLogger(__name__)

PLACEMENT_TIMEOUT = FETCH_TIMEOUT = 120.0
FREE_GPU_TIMEOUT = 10.0
MAX_CPU_THREADS = 8


def _host_class() -> Any:
    """Defined in here so that Ray sends it whole: a worker may not be able to import this project yet."""

    class Worker:
        def __init__(self, root: str, use_gpu: bool, max_threads: int) -> None:
            # Ray puts the working directory first, where a file named trainer.py would hide our package.
            sys.path.insert(0, root)
            os.environ["OMP_NUM_THREADS"] = str(min(len(os.sched_getaffinity(0)), max_threads))
            if not use_gpu:
                os.environ["CUDA_VISIBLE_DEVICES"] = ""

        def start(self, factory: Callable[..., Any], *args: Any) -> None:
            self.hosted = factory(*args)

        def call(self, method: str, *args: Any) -> Any:
            return getattr(self.hosted, method)(*args)

    return ray.remote(Worker)


@dataclass(frozen=True)
class _Stored(Bundle):
    """A bundle that is in Ray's object store already. It goes on to another actor as a reference, with no copy."""

    origin: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _fetch, (self.shapes, self.origin)


def _fetch(shapes: Any, origin: Any) -> Bundle:
    return replace(ray.get(origin, timeout=FETCH_TIMEOUT), shapes=shapes)


class Remote:
    """An object on an actor, called as if it were here."""

    def __init__(self, role: str, placement: Placement, timeout: float) -> None:
        self.role, self.timeout = role, timeout
        options = _host_class().options(num_cpus=0, num_gpus=placement.gpus_each)
        self.actor = options.remote(str(Path(__file__).parent.parent), placement.device == "cuda", MAX_CPU_THREADS)

    def wait(self, reference: Any, activity: str, timeout: float | None = None) -> Any:
        try:
            return ray.get(reference, timeout=timeout or self.timeout)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError | RunError):
                raise error.cause from None
            raise RunError(f"The {self.role} failed in {activity}:\n{error}") from None
        except ray.exceptions.GetTimeoutError:
            advice = "Other jobs may hold the GPUs." if timeout else "If it needs longer, raise --timeout."
            limit = f"{timeout or self.timeout:g} s"
            raise RunError(f"The {self.role} did not finish {activity} in {limit}. {advice}") from None
        except ray.exceptions.RayError as error:
            raise RunError(f"The {self.role} died in {activity}; its last output is above.\n{error}") from None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            result = self.wait(reference := self.actor.call.remote(method, *args), method)
            return _Stored(**vars(result), origin=reference) if isinstance(result, Bundle) else result

        return call


def _place(requested: str, num_sides: int) -> Placement:
    """Ray takes a moment to notice that a finished job has freed its GPUs."""
    total = 0 if requested == "cpu" else ray.cluster_resources().get("GPU", 0)
    deadline = time.monotonic() + FREE_GPU_TIMEOUT
    while (free := ray.available_resources().get("GPU", 0)) < min(total, 1) and time.monotonic() < deadline:
        time.sleep(0.5)
    return Placement.choose(requested, total, free, num_sides)


def _sampler_call(config: Config, spec: ModelSpec, context: int, placement: Placement) -> tuple[Any, ...]:
    rollout = replace(config.rollout, memory_fraction=config.rollout.memory_fraction or placement.sampler_memory)
    return start_sampler, spec, rollout, context, config.timeout, placement.device


@contextmanager
def _started(calls: Mapping[str, tuple[Any, ...]], placement: Placement, timeout: float) -> Iterator[dict[str, Any]]:
    """By role, what each factory and its arguments make on an actor. They start side by side."""
    workers = {role: Remote(role, placement, timeout) for role in calls}
    try:
        for worker in workers.values():
            worker.wait(worker.actor.__ray_ready__.remote(), "finding a place", PLACEMENT_TIMEOUT)
        starts = {role: workers[role].actor.start.remote(*call) for role, call in calls.items()}
        for role, start in starts.items():
            workers[role].wait(start, "start-up")
        features = ", ".join(name.replace("_", " ") for name, is_on in workers["sampler"].features().items() if is_on)
        seconds = time.time() - psutil.Process().create_time()
        log.info("Ready %.0f s after the start. SGLang runs with: %s.", seconds, features)
        yield workers
        with suppress(RunError):
            workers["sampler"].close()
    finally:
        for worker in workers.values():
            ray.kill(worker.actor)


@contextmanager
def start_workers(config: Config, spec: ModelSpec, context: int) -> Iterator[tuple[Trainer, Sampler]]:
    placement, objective = _place(config.device, 2), algorithm_of(config).objective
    log.info("Starting the Megatron trainer and the SGLang sampler on %s.", placement)
    calls = {
        "trainer": (start_trainer, spec, config.trainer, objective, config.temperature, placement.device),
        "sampler": _sampler_call(config, spec, context, placement),
    }
    with _started(calls, placement, config.timeout) as workers:
        yield workers["trainer"], workers["sampler"]


@contextmanager
def start_sampler_alone(config: Config, spec: ModelSpec, context: int) -> Iterator[Sampler]:
    placement = _place(config.device, 1)
    with _started({"sampler": _sampler_call(config, spec, context, placement)}, placement, config.timeout) as workers:
        yield workers["sampler"]
