"""What every model's role has: a worker group on a pool."""

from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from megaflow.cluster.group import Worker, WorkerGroup, WorkerSettings, remote
from megaflow.cluster.pools import Pool, Pools, Residence
from megaflow.cluster.shell import Place
from megaflow.cluster.toolkit import export_kernel_cache, require_c_compiler
from megaflow.errors import UserError
from megaflow.tracking.compiling import announce_compiling
from megaflow.weights.link import Rendezvous

type Metrics = dict[str, float]


@dataclass(frozen=True)
class Deployment:
    """Where a run's roles are placed, and what all of their workers have in common."""

    pools: Pools
    pool_of_role: dict[str, str]
    worker_settings: WorkerSettings
    dtype: torch.dtype


class MeetingWorker(Worker):
    """A worker of one of the two engines. It can host a rendezvous for others."""

    def __init__(self, place: Place) -> None:
        if place.device_type == "cuda":
            self.prepare_gpu_host()
        super().__init__(place)
        self._meetings: list[Rendezvous] = []

    def prepare_gpu_host(self) -> None:
        """Run before the engine's import, so that a host that cannot compile kernels is refused in seconds."""
        export_kernel_cache()
        require_c_compiler()
        announce_compiling()

    @remote()
    def open_rendezvous(self, hosts: Container[int]) -> str | None:
        if self.place.index not in hosts:
            return None
        self._meetings.append(Rendezvous(self.place.host))
        return self._meetings[-1].url

    @remote()
    def stop(self) -> None:
        raise NotImplementedError


class Role:
    started: Future[None]
    has_failed_call = False

    def __init__(
        self, name: str, worker_class: type[Worker], deployment: Deployment, span: int = 1, tiers: int = 1
    ) -> None:
        self.name = name
        self.deployment = deployment
        self.pool: Pool = deployment.pools[deployment.pool_of_role[name]]
        self.has_own_pool = list(deployment.pool_of_role.values()).count(deployment.pool_of_role[name]) == 1
        self.group = WorkerGroup(name, worker_class, self.pool, deployment.worker_settings, span, tiers)

    def require_open(self) -> None:
        if self.pool.is_closed:
            raise UserError("the cluster is closed, and takes no more calls")

    def reside(self, residence: Residence) -> None:
        raise NotImplementedError

    def stop(self) -> Future[object]:
        """Stop the workers of a run that ends well. After a failure, they are ended without being asked."""
        return self.pool.queue.submit(lambda: self.group.call(MeetingWorker.stop).result())

    def submit[Result](self, phase: str, need: Residence, work: Callable[[], Result]) -> Future[Result]:
        def counted() -> Result:
            self.pool.busy.start()
            try:
                return work()
            finally:
                self.pool.busy.stop()

        return self.deployment.pools.submit(phase, {self: need}, counted)
