"""How the ranks of a trainer find each other."""

import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

from lockstep.rl.errors import RunError

_listeners: dict[int, socket.socket] = {}  # by port: the sockets that rank 0 has opened for its store


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks' `torch.distributed` store is."""

    address: str  # the host of rank 0, or the path of a file if all ranks are on its machine
    port: int | None  # None for a file
    timeout: float

    def store(self, rank: int) -> dist.Store:
        """Connect to the store. Over TCP, rank 0 serves it on the socket from `open_rendezvous`."""
        if self.port is None:
            return dist.FileStore(self.address)
        return dist.TCPStore(
            self.address,
            self.port,
            is_master=rank == 0,
            timeout=timedelta(seconds=self.timeout),
            wait_for_workers=False,
            master_listen_fd=_listeners.pop(self.port).detach() if rank == 0 else None,
        )

    def interface(self) -> str:
        """Name the network interface over which this machine reaches rank 0."""
        if self.port is None:
            return "lo"
        with socket.socket(_address_family(self.address), socket.SOCK_DGRAM) as probe:
            probe.connect((self.address, self.port))  # connecting a datagram socket sends nothing
            local_address = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == local_address for address in addresses):
                return name
        raise RunError(
            f"No network interface has the address {local_address}. Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        )


def open_rendezvous(host: str | None, timeout: float) -> Rendezvous:
    """Open a rendezvous in the process of rank 0: on a free port of `host`, or in a file if there is no host.

    The socket is opened here because a TCP store would listen on every interface.
    """
    if host is None:
        folder = tempfile.mkdtemp(prefix="lockstep-")
        return Rendezvous(f"{folder}/store", None, timeout)
    listener = socket.create_server((host, 0), family=_address_family(host))
    port = listener.getsockname()[1]
    _listeners[port] = listener
    return Rendezvous(host, port, timeout)


def _address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
