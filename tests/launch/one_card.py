"""`lockstep` with every rank on the first GPU: python -m tests.launch.one_card train ...

NCCL refuses two ranks on one card unless they seem to be on different hosts. It then goes through sockets, which shows
whether the exchanges are right and not how fast they are.
"""

import os
import sys
from functools import partial

from lockstep.launch import cli
from lockstep.launch.cluster import connect as cluster
from lockstep.rollout import actor as sampler_actor
from lockstep.trainer import actor as trainer_actor

PRETENDED_GPUS = 4


def pose_as_a_host():
    os.environ.update(NCCL_HOSTID=f"host-{os.getpid()}", NCCL_IB_DISABLE="1")


def start_trainer(*args):
    pose_as_a_host()
    return trainer_actor.start_trainer(*args)


def run_scheduler(spec, mailbox, arguments, ports, _gpu, *others):
    from lockstep.rollout.patches import hooks

    pose_as_a_host()
    hooks._run_scheduler(spec, mailbox, arguments, ports, 0, *others)


def start_sampler(*args):
    os.environ.update(sampler_actor.ENVIRONMENT)
    from lockstep.rollout.patches import hooks

    hooks._run_scheduler = run_scheduler
    return sampler_actor.start_sampler(*args)


def main():
    card = os.environ.pop("CUDA_VISIBLE_DEVICES")
    os.environ.update(cluster.ALWAYS | cluster.PRIVATE)
    from lockstep.launch.cluster import actor_group as crews
    from lockstep.launch.cluster import workers

    cluster._init = partial(cluster._init, num_gpus=PRETENDED_GPUS)
    crews.Reservation.gpus = lambda _, seats: [[card]] * len(seats)
    workers.start_trainer = start_trainer
    workers.start_sampler = start_sampler
    return cli.main()


if __name__ == "__main__":
    from tests.launch import one_card  # so that workers find the functions by this module's name

    sys.exit(one_card.main())
