"""How the ranks of a trainer find each other."""

import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

from lockstep.rl.errors import RunError

_listeners: dict[int, socket.socket] = {}


@dataclass(frozen=True)
class Rendezvous:
    place: str  # the address of rank 0, or a file if all ranks share its machine
    port: int | None
    timeout: float

    def store(self, rank: int) -> dist.Store:
        if self.port is None:
            return dist.FileStore(self.place)
        descriptor = _listeners.pop(self.port).detach() if rank == 0 else None
        timeout = timedelta(seconds=self.timeout)
        return dist.TCPStore(
            self.place, self.port, None, rank == 0, timeout, wait_for_workers=False, master_listen_fd=descriptor
        )

    def interface(self) -> str:
        """The one over which this machine reaches rank 0. Connecting a datagram socket sends nothing."""
        if self.port is None:
            return "lo"
        with socket.socket(socket.AF_INET6 if ":" in self.place else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((self.place, self.port))
            own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == own for address in addresses):
                return name
        raise RunError(f"No network interface has the address {own}. Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME.")


def open_rendezvous(host: str | None, timeout: float) -> Rendezvous:
    """In the process of rank 0. Left to itself, a TCP store would listen on every interface."""
    if host is None:
        return Rendezvous(f"{tempfile.mkdtemp(prefix='lockstep-')}/store", None, timeout)
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    _listeners[port := listener.getsockname()[1]] = listener
    return Rendezvous(host, port, timeout)
