"""Starts a policy's engines on Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lockstep.launch.cluster.connect import ray_cluster
from lockstep.rl.config import PolicyConfig
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.layouts import split_of
from lockstep.rl.task.model import PolicyModel

if TYPE_CHECKING:
    from lockstep.launch.cluster.workers import Workers


@contextmanager
def running_workers(
    config: PolicyConfig, model: PolicyModel, context: int, with_trainer: bool = True
) -> Iterator["Workers"]:
    """Join or start a cluster and run the engines on it. `context` is the longest prompt and response together."""
    spec = ModelSpec(
        model.checkpoint.folder, model.adapter, config.weights, split_of(config, with_trainer=with_trainer)
    )
    with ray_cluster():
        from lockstep.launch.cluster.workers import start_workers  # Ray reads its settings on import

        with start_workers(config, spec, config.mtp, context, with_trainer) as workers:
            yield workers
