"""The private cluster and its workers, with Ray but without a model."""

import json
import os
import sys

import pytest

from tests.launch.isolated import Isolated

SCRIPT = """import json, os, tempfile, time
from unittest import mock
from lockstep.launch.cluster import connect as cluster
start = cluster._init
cluster._init = lambda **options: start(num_gpus=2, **options)
with mock.patch("os.cpu_count", lambda: 96), mock.patch("multiprocessing.cpu_count", lambda: 96), cluster.ray_cluster():
    import ray
    from lockstep.launch.cluster.actor_group import ActorGroup
    from lockstep.launch.cluster.actors import wait_for
    from lockstep.launch.cluster.reservation import reserve
    from lockstep.rl.config import Config, RolloutConfig, TrainerConfig

    def start_group(reservation):
        slots = reservation.placement.trainer + reservation.placement.replicas
        group = ActorGroup(reservation, "worker", slots, factories=None)
        group.create_actors()
        return group

    found = {"cpus": ray.cluster_resources()["CPU"]}
    for name, config in dict(
        apart=Config(), shared=Config(trainer=TrainerConfig(dp=2), rollout=RolloutConfig(tp=2)),
        many=Config(trainer=TrainerConfig(dp=3)), elsewhere=Config(trainer=TrainerConfig(resource="H100")),
    ).items():
        began = time.monotonic()
        try:
            with reserve(config, with_trainer=True) as reservation:
                group = start_group(reservation)
                ranks = range(len(group.slots))
                found[name] = [group.run_on(rank, os.getenv, "CUDA_VISIBLE_DEVICES") for rank in ranks]
                group.stop()
        except ValueError as error:
            found[name] = [str(error), time.monotonic() - began]

    def fail():
        raise MemoryError("out of memory")

    def die():
        time.sleep(1)
        os._exit(1)

    with reserve(Config(), with_trainer=True) as reservation:
        group = start_group(reservation)
        found["litter"] = group.run_on(0, tempfile.mkdtemp)
        cases = [("fails", [fail, int], 60), ("hangs", [lambda: time.sleep(2)], 0.2), ("dies", [fail, die], 60)]
        for name, works, timeout in cases:
            try:
                calls = [actor.run.remote(work) for actor, work in zip(group._actors, works)]
                wait_for(calls, "worker", "a step", timeout)
            except RuntimeError as error:
                found[name] = type(error).__name__
        group.stop()
    deadline = time.monotonic() + 20
    while os.path.exists(found["litter"]) and time.monotonic() < deadline:
        time.sleep(0.1)
    found["litter"] = os.path.exists(found["litter"])
json.dump(found, open("found.json", "w"))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with Isolated([sys.executable, "-c", SCRIPT], folder, CUDA_VISIBLE_DEVICES="2,3") as command:
        command.finish()
    return json.loads((folder / "found.json").read_text())


def test_workers_get_the_gpus_that_ray_gave_and_too_many_are_refused_in_seconds(found):
    assert sorted(found["apart"]) == sorted(found["shared"][:2]) == ["2", "3"] and found["shared"][2] == "2,3"
    assert "needs 3 GPUs" in found["many"][0] and "of 2" in found["many"][0] and found["many"][1] < 10
    assert "No machine has 1 GPU and H100" in found["elsewhere"][0] and found["elsewhere"][1] < 10


def test_a_host_with_many_cores_gets_few_idle_workers(found):
    assert found["cpus"] <= min(4, len(os.sched_getaffinity(0)))


def test_only_a_death_or_a_timeout_counts_as_a_lost_worker(found):
    assert (found["fails"], found["hangs"], found["dies"]) == ("WorkerFailed", "WorkerLost", "WorkerLost")


def test_a_workers_temporary_files_end_with_it(found):
    assert found["litter"] is False


STUCK = """import ctypes, pathlib, signal
from lockstep.rl import interrupts
interrupts.GRACE_SECONDS = 0.5
with interrupts.interruptible(), interrupts.before_forced_exit(pathlib.Path("last-words").touch):
    interrupts.force_exit_after_sigterm()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    print("stuck", flush=True)
    ctypes.CDLL(None).sleep(60)  # as Ray's calls do without their cluster, it runs no handler
"""


def test_sigterm_ends_a_driver_that_is_stuck_in_a_library(tmp_path):
    with Isolated([sys.executable, "-c", STUCK], tmp_path) as command:
        command.wait_until(lambda: "stuck" in command.log.read_text())
        command.process.terminate()
        assert command.process.wait(10) == 143 and (tmp_path / "last-words").exists()
