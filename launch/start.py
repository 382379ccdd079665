"""Starts a policy's engines on Ray."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from lockstep.launch.cluster.connect import ray_cluster
from lockstep.launch.memory.planner import Workload
from lockstep.rl.config import PolicyConfig
from lockstep.rl.policy import Policy
from lockstep.rl.task.model import PolicyModel

if TYPE_CHECKING:
    from lockstep.launch.cluster.workers import Workers


@contextmanager
def running_workers(
    config: PolicyConfig, model: PolicyModel, workload: Workload, with_trainer: bool = True, with_sampler: bool = True
) -> Iterator["Workers"]:
    """Join or start a cluster and run the engines on it."""
    with ray_cluster():
        from lockstep.launch.cluster.workers import start_workers  # Ray reads its settings on import

        with start_workers(config, model, workload, with_trainer, with_sampler) as workers:
            yield workers


def open_policy(
    workers: "Workers", model: PolicyModel, config: PolicyConfig, max_staleness: int = 0
) -> closing[Policy]:
    """Make the policy over running engines, for a `with` block."""
    policy = Policy(
        model,
        workers.trainer,
        workers.sampler,
        config,
        speculates=config.rollout.speculate > 0,
        max_staleness=max_staleness,
        takes_turns=workers.takes_turns,
        encoder=workers.encoder,
    )
    return closing(policy)
