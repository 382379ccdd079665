"""Read-only memory that the processes on one device share by name. No process owns it.

A name is an abstract Unix socket, which has no file. Whoever binds it first fills the memory. A later process is sent
the memory's descriptor and the listening socket itself, so any holder can answer the next. The kernel frees the name
and the memory when the last holder has ended, however it ends.
"""

import errno
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import xxhash
from torch import Tensor

from lockstep.rl.errors import RunError
from lockstep.rl.memory.backend import for_device

FILL_TIMEOUT = 1800.0  # for another process to read one block from a slow disk
RETRY_SECONDS = 0.01
CREDENTIALS = struct.Struct("iII")  # a peer's process, user and group

type Holding = tuple[socket.socket, int]  # the listening socket and the memory's descriptor


def shared_memory(name: str, num_bytes: int, device: torch.device, fill: Callable[[Tensor], None]) -> Tensor:
    """Return the bytes of this name, and hold them for the life of the process. `fill` runs if nobody has them."""
    backend = for_device(device)
    address = "\0lockstep-" + xxhash.xxh3_128_hexdigest(f"{backend.device_id()} {name} {num_bytes}".encode())
    deadline = time.monotonic() + FILL_TIMEOUT
    while True:
        holding = _create(address, num_bytes, device, fill) or _receive(address, deadline)
        if holding:
            break
        if time.monotonic() > deadline:
            raise TimeoutError(f"No process has handed over {name} in {FILL_TIMEOUT:g} s.")
        time.sleep(RETRY_SECONDS)
    listener, descriptor = holding
    threading.Thread(target=_hand_out, args=(listener, descriptor), daemon=True).start()
    return backend.map_memory(descriptor, num_bytes, writable=False)


def _create(address: str, num_bytes: int, device: torch.device, fill: Callable[[Tensor], None]) -> Holding | None:
    """Take the name and fill its memory, unless another process has the name. Others wait in the socket's queue."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        listener.listen()
        backend = for_device(device)
        descriptor = backend.allocate(num_bytes)
        try:
            fill(backend.map_memory(descriptor, num_bytes, writable=True))
            torch.get_device_module(device).synchronize()
        except BaseException:
            os.close(descriptor)
            raise
        return listener.dup(), descriptor


def _receive(address: str, deadline: float) -> Holding | None:
    """Ask a holder. Return None if it has died, or does not listen yet."""
    with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionError, BlockingIOError):
        connection.settimeout(max(RETRY_SECONDS, deadline - time.monotonic()))
        connection.connect(address)
        if not _is_own_user(connection):
            raise RunError("Another user's process has taken the name under which this run shares its weights.")
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if descriptors:
            listening, memory = descriptors
            return socket.socket(fileno=listening), memory
    return None


def _hand_out(listener: socket.socket, descriptor: int) -> None:
    while True:
        connection, _ = listener.accept()
        with connection, suppress(ConnectionError):
            if _is_own_user(connection):
                socket.send_fds(connection, [b"!"], [listener.fileno(), descriptor])


def _is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions, so each end checks the other."""
    _, user, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return user == os.geteuid()
