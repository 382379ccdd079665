"""Joins a Ray cluster or starts a private one. Every hook into Ray is here."""

import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from launch.reaper import reaping
from rl.errors import UserError

CONNECT_TIMEOUT = 10.0

# Ray reads these on import.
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


@contextmanager
def ray_cluster() -> Iterator[None]:
    """The cluster that RAY_ADDRESS names, as it does in a submitted job; otherwise one on loopback, for this run."""
    os.environ.update(ALWAYS)
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():  # by the program that called us
        yield
        return
    with _joined(address) if (address := os.environ.get("RAY_ADDRESS", "local")) != "local" else _private():
        yield


def _init(**options: Any) -> None:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, **options)
    signal.signal(signal.SIGTERM, handler)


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
    os.environ.update(PRIVATE)
    import ray
    from ray._private import ray_constants, services
    from ray._private.node import Node

    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before the variable was set
    # The dashboard's process starts even without a dashboard, and asks cloud metadata addresses where it is.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_, **__: None

    with reaping() as cluster_is_up:
        # `timeout` and a shell's `kill %1` signal a whole process group, and saving needs the cluster.
        stock, services.ConsolePopen = services.ConsolePopen, partial(services.ConsolePopen, process_group=0)
        try:
            _init(address="local", _node_ip_address="127.0.0.1", include_dashboard=False)
        finally:
            services.ConsolePopen = stock
        cluster_is_up()
        try:
            yield
        finally:
            ray.shutdown()
