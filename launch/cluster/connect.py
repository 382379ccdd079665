"""Joins a Ray cluster or starts a private one. Every hook into Ray is here."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from lockstep.launch.cluster.cleanup import cleaning_up
from lockstep.launch.cluster.requirements import require_usable_gpus
from lockstep.rl.config import ClusterConfig
from lockstep.rl.errors import UserError
from lockstep.rl.pool.user_code import ADDED_FOLDERS

CONNECT_TIMEOUT = 10.0
MAX_CPUS = 4  # Ray starts an idle worker for each. Lockstep's own workers use the cores without reserving them.
LONGEST_TEMPORARY_ROOT = 24  # characters; the paths of Ray's sockets below it must fit in 107

# Ray reads these variables on import: the first for every cluster, the second for a private one.
ALWAYS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would build a new environment for the workers
    "RAY_DEDUP_LOGS": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a call after the end would start a cluster with Ray's own defaults
}
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else it swaps 127.0.0.1 for an address found by probing a public one
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # other users of the machine can reach loopback too
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # one for the process, since Ray keeps the first that it reads
}


_connection = ExitStack()
_num_users = 0


@contextmanager
def ray_cluster() -> Iterator[None]:
    """Joins the cluster that RAY_ADDRESS names, as in a submitted job, or else starts one on loopback.

    Blocks that overlap, such as those of two policies, share the cluster, and it ends with the last of them.
    """
    global _num_users
    os.environ.update(ALWAYS)
    if not _is_connected():
        address = _address()
        _connection.enter_context(_joined(address) if address else _private())
    _num_users += 1
    try:
        yield
    finally:
        _num_users -= 1
        if not _num_users:
            _connection.close()


def check_own_gpus(config: ClusterConfig) -> None:
    """Refuses at once a run that would start a cluster on unusable GPUs. Another cluster's workers check their own."""
    if config.device != "cpu" and not _is_connected() and not _address():
        require_usable_gpus()


def _is_connected() -> bool:
    """Whether the program that calls Lockstep has started Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def _init(**options: Any) -> None:
    import ray

    # Ray sets two handlers for SIGTERM. Its Python one would exit with 15 during the start, and its C++ one stays.
    handler = signal.getsignal(signal.SIGTERM)
    with mock.patch("ray._private.utils.set_sigterm_handler"), _with_own_folders_only():
        ray.init(logging_level=logging.ERROR, **options)
    signal.signal(signal.SIGTERM, handler)


def _with_own_folders_only() -> AbstractContextManager[object]:
    """Let workers import from the working directory only if the user's own program does.

    Ray would put it first on their path, where any script of the user's could stand in for a library. The files of a
    --loss.function travel with it.
    """
    from ray.job_config import JobConfig

    own_folders = {Path(folder).resolve() for folder in sys.path if folder not in ADDED_FOLDERS}
    serialize = JobConfig._serialize

    def serialize_own(config: Any) -> Any:
        config._py_driver_sys_path = [folder for folder in config._py_driver_sys_path if Path(folder) in own_folders]
        return serialize(config)

    return mock.patch.object(JobConfig, "_serialize", serialize_own)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        host, _, port = address.rpartition("/")[2].rpartition(":")
        if port.isdigit():  # Ray itself would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT).close()
        _init(address=address)
    except OSError as error:
        raise UserError(f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). Unset it to run here.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private() -> Iterator[None]:
    """Starts a cluster that only this process can use, and that ends with it."""
    os.environ.update(PRIVATE)
    import ray
    from ray._private import ray_constants, services
    from ray._private.node import Node

    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before the variable was set
    # The dashboard's process starts even without a dashboard, and asks cloud metadata addresses where it is.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_, **__: None

    scratch = _new_scratch()
    with cleaning_up(scratch) as cluster_is_up:
        with _out_of_reach_of_signals(services):
            _init(
                address="local",
                num_cpus=min(MAX_CPUS, len(os.sched_getaffinity(0))),
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(scratch),
            )
        cluster_is_up()
        try:
            yield
        finally:
            with mock.patch.object(services.ConsolePopen, "terminate", services.ConsolePopen.kill):
                ray.shutdown()


def _new_scratch() -> Path:
    """A folder for Ray's sockets, logs and spilled objects."""
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="lockstep-", dir=root if len(root) <= LONGEST_TEMPORARY_ROOT else "/tmp"))


@contextmanager
def _out_of_reach_of_signals(services: Any) -> Iterator[None]:
    """Gives the processes that Ray starts in the block a group of their own, and has them block SIGTERM.

    `timeout` signals a whole process group and `scancel` every process, and saving needs the cluster.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        with mock.patch.object(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0)):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
