"""Point-to-point messages among ranks, over NCCL or gloo, and where they meet. No port is chosen before it is bound."""

import os
import socket
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from megaflow.internals.pytorch import end_nccl_group, start_nccl_group, world_backend

CALL_TIMEOUT_VARIABLE = "MEGAFLOW_CALL_TIMEOUT_S"
_PROBE_TIMEOUT = timedelta(minutes=10)
# Ranks that differ in these fail or hang in their first NCCL operation.
_SHARED_SETTINGS = ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE", "NCCL_ALGO", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS")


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


class Link:
    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend = backend
        self.device = device
        self._probe()

    @classmethod
    def of_world(cls, device: torch.device) -> "Link":
        """Link the ranks of the default process group."""
        return cls(world_backend(device), device)

    @classmethod
    def connect(cls, url: str, rank: int, size: int, device: torch.device) -> "Link":
        """Link processes of different groups. Each must be on a device of its own."""
        store = join(url)
        for name in _SHARED_SETTINGS:
            own = os.environ.get(name, "unset")
            if (first := store.compare_set(name, "", own).decode()) != own:
                raise ConnectionError(f"{name} is {own} here but {first} on another rank of the weight sync")
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        return cls(backend(store, rank, size, peer_timeout()), device)

    def post(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> list[Any]:
        """Start them all. Messages between two ranks pair up in order. Wait for each of the works returned."""
        if not sends and not receives:
            return []
        # NCCL must see both directions as one group, or two ranks that send to each other deadlock.
        if is_nccl := self.device.type == "cuda":
            start_nccl_group(self._backend)
        works = [self._backend.recv([tensor], peer, 0) for peer, tensor in receives]
        works += [self._backend.send([tensor], peer, 0) for peer, tensor in sends]
        return [end_nccl_group(self._backend)] if is_nccl else works

    def _probe(self) -> None:
        """Broadcast 1 MB under a deadline. That also makes NCCL build its communicator while all ranks are present."""
        probe = torch.full((1 << 20,), int(self._backend.rank() == 0), dtype=torch.uint8, device=self.device)
        wait([], self.device)  # the thread has a stream of its own
        # NCCL builds the communicator inside the call, where no timeout of PyTorch's applies.
        outcome: Future[None] = Future()
        threading.Thread(target=self._broadcast, args=(probe, outcome), daemon=True).start()
        try:
            outcome.result(_PROBE_TIMEOUT.total_seconds())
        except TimeoutError:
            raise ConnectionError(
                f"a test broadcast between the ranks did not finish in {_PROBE_TIMEOUT.total_seconds():g} s; "
                "check MEGAFLOW_INTERFACE or NCCL_SOCKET_IFNAME, and set NCCL_DEBUG=INFO to see where NCCL waits"
            ) from None
        if not probe.all():
            raise ConnectionError("a test broadcast between the ranks arrived damaged")

    def _broadcast(self, probe: Tensor, outcome: Future[None]) -> None:
        try:
            with torch.cuda.device_of(probe):
                wait([self._backend.broadcast(probe, 0, peer_timeout())], self.device)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)


def wait(works: list[Any], device: torch.device) -> None:
    """Wait until the data is in place for another process to read."""
    for work in works:
        work.wait()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
