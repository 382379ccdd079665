"""What ends with a private cluster, on stand-ins for Ray's processes."""

import subprocess
from contextlib import suppress

import psutil

from lockstep.launch.cluster.cleanup import cleaning_up


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_worker_whose_parent_has_died_ends_too_and_a_later_child_of_the_driver_does_not(tmp_path):
    with cleaning_up(tmp_path) as cluster_is_up:
        script = "read _; sleep 60 > /dev/null & echo $!"
        raylet = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cluster_is_up()
        worker = psutil.Process(int(raylet.communicate(b"\n", timeout=10)[0]))
        assert is_running(worker)
        with suppress(psutil.TimeoutExpired):
            worker.wait(0.5)  # the watcher has heard by then that the cluster is up
        own = subprocess.Popen(["sleep", "60"])
    try:
        assert not is_running(worker) and own.poll() is None
    finally:
        own.kill()
