"""Where the ranks of a new group meet. No port is ever chosen first and bound later, so no two groups can collide."""

import os
import socket
import tempfile
from datetime import timedelta
from urllib.parse import urlsplit

import torch.distributed as dist

CALL_TIMEOUT_VARIABLE = "MEGAFLOW_CALL_TIMEOUT_S"


def peer_timeout() -> timedelta:
    """Ranks wait longer than the driver, which can tell the one that hangs from those that wait for it."""
    return timedelta(seconds=float(os.environ.get(CALL_TIMEOUT_VARIABLE, 3600)), minutes=5)


class Rendezvous:
    """Open while this object lives. Others pass its `url` to `join`."""

    def __init__(self, host: str) -> None:
        if host == "127.0.0.1":  # all on one machine. A TCP store would ask a DNS server for its clients' names.
            self._folder = tempfile.TemporaryDirectory()
            self.url = f"file://{self._folder.name}/store"
            return
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=4096)
        port = listener.getsockname()[1]
        timeout = peer_timeout()
        self._store = dist.TCPStore(host, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach())
        self.url = f"tcp://[{host}]:{port}" if family == socket.AF_INET6 else f"tcp://{host}:{port}"


def join(url: str) -> dist.Store:
    parts = urlsplit(url)
    if parts.scheme == "file":
        store = dist.FileStore(url.removeprefix("file://"), -1)
        store.set_timeout(peer_timeout())  # NCCL waits on the store for a late rank, in each group's first collective
        return store
    assert parts.hostname and parts.port
    return dist.TCPStore(parts.hostname, parts.port, timeout=peer_timeout())
