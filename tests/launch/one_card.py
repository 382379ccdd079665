"""`lockstep` with every rank on the first GPU: python -m tests.launch.one_card train ...

NCCL refuses two ranks on one GPU unless they seem to be on different hosts. It then goes through sockets, which shows
whether the exchanges are right and not how fast they are.
"""

import os
import sys
from functools import partial
from unittest import mock

from lockstep.launch import cli
from lockstep.launch.cluster import connect
from lockstep.rollout import actor as sampler_actor
from lockstep.trainer import actor as trainer_actor

PRETENDED_GPUS = 4


def pose_as_a_host():
    os.environ.update(NCCL_HOSTID=f"host-{os.getpid()}", NCCL_IB_DISABLE="1")


def start_trainer(*args):
    pose_as_a_host()
    return trainer_actor.start_trainer(*args)


def run_scheduler(spec, plan, mailbox, arguments, ports, _gpu, *other_args):
    """This runs in a scheduler's own process, where nothing is patched."""
    from lockstep.rollout.patches import hooks

    pose_as_a_host()
    hooks._run_scheduler(spec, plan, mailbox, arguments, ports, 0, *other_args)


def start_server(*args):
    os.environ.update(sampler_actor.ENVIRONMENT)  # SGLang reads it on import
    with mock.patch("lockstep.rollout.patches.hooks._run_scheduler", run_scheduler):
        return sampler_actor.start_server(*args)


def main():
    gpu = os.environ.pop("CUDA_VISIBLE_DEVICES")
    os.environ.update(connect.ALWAYS | connect.PRIVATE)  # Ray reads them on import
    with (
        mock.patch.object(connect, "_init", partial(connect._init, num_gpus=PRETENDED_GPUS)),
        mock.patch("lockstep.launch.cluster.reservation.Reservation.gpu_ids", lambda _, slots: [[gpu]] * len(slots)),
        mock.patch.multiple("lockstep.launch.cluster.workers", start_trainer=start_trainer, start_server=start_server),
    ):
        return cli.main()


if __name__ == "__main__":
    from tests.launch import one_card  # so that workers find the functions by this module's name

    sys.exit(one_card.main())
