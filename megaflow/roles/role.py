"""What every model's role has: a worker group on a pool."""

from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from megaflow.cluster.dispatch import remote
from megaflow.cluster.group import Site, Worker, WorkerGroup
from megaflow.cluster.pools import Pool, Pools, Residence
from megaflow.cluster.shell import Place
from megaflow.weights.link import Address, host_store

type Metrics = dict[str, float]


@dataclass(frozen=True)
class Stage:
    """Where a run's roles are placed."""

    pools: Pools
    pool_of_role: dict[str, str]
    site: Site
    dtype: torch.dtype


class MeetingWorker(Worker):
    """A worker that can host a rendezvous for others."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._stores: list[Any] = []

    @remote()
    def open_rendezvous(self, hosts: Container[int]) -> Address | None:
        if self.place.index not in hosts:
            return None
        store, address = host_store(self.place.host)
        self._stores.append(store)
        return address


class Role:
    started: Future[None]

    def __init__(self, name: str, worker_class: type[Worker], stage: Stage, span: int = 1) -> None:
        self.name, self.stage = name, stage
        self.pool: Pool = stage.pools[stage.pool_of_role[name]]
        self.group = WorkerGroup(name, worker_class, self.pool, stage.site, span)

    def reside(self, residence: Residence) -> None:
        raise NotImplementedError

    def submit[Result](self, phase: str, need: Residence, work: Callable[[], Result]) -> Future[Result]:
        return self.stage.pools.submit(phase, {self: need}, work)
