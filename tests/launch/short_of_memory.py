"""`lockstep` with engines that run out of memory under their first plans: python -m tests.launch.short_of_memory ...

The sampler cannot decode more than MOST_REQUESTS together, and the trainer's last rank needs a room that has shrunk.
"""

import sys
from unittest import mock

import torch

from lockstep.launch import cli
from lockstep.launch.cluster import connect
from lockstep.rollout import actor as sampler_actor
from lockstep.trainer import actor as trainer_actor

MOST_REQUESTS = 40
ROOM_AFTER_SHRINKING = 1 << 29


def start_trainer(spec, config, mtp, plan, device, rank, rendezvous):
    trainer = trainer_actor.start_trainer(spec, config, mtp, plan, device, rank, rendezvous)

    def fail(gradient):
        if trainer.passes.plan.room > ROOM_AFTER_SHRINKING and trainer.state.num_updates > 0:
            raise torch.OutOfMemoryError("made up")

    if rank == config.num_ranks - 1:
        next(iter(trainer.state.masters.values())).register_hook(fail)
    return trainer


def run_scheduler(*args):
    """This runs in a scheduler's own process, where nothing is patched."""
    from lockstep.rollout.patches import hooks

    def fail(_mailbox, _scheduler, batch, *_):
        if batch.forward_mode.is_decode() and len(batch.reqs) > MOST_REQUESTS:
            raise torch.OutOfMemoryError("made up")

    with mock.patch.object(hooks, "_count_batch", fail):
        hooks._run_scheduler(*args)


def start_server(*args):
    with mock.patch.dict("os.environ", sampler_actor.ENVIRONMENT):  # SGLang reads it on import
        from lockstep.rollout.patches import hooks
    with mock.patch.object(hooks, "_run_scheduler", run_scheduler):
        return sampler_actor.start_server(*args)


def main():
    with (
        mock.patch.dict("os.environ", connect.ALWAYS | connect.PRIVATE),  # Ray reads them on import
        mock.patch.multiple("lockstep.launch.cluster.workers", start_trainer=start_trainer, start_server=start_server),
    ):
        return cli.main()


if __name__ == "__main__":
    from tests.launch import short_of_memory  # so that workers find the functions by this module's name

    sys.exit(short_of_memory.main())
