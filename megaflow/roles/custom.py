"""A worker group of the user's own class."""

from concurrent.futures import Future
from typing import Any

from megaflow.cluster.group import Replicas
from megaflow.cluster.pools import Residence
from megaflow.cluster.role import Deployment, Role
from megaflow.roles.specs import Workers


class CustomRole(Role):
    """Each worker is a replica, and keeps its own memory on its device."""

    def __init__(self, spec: Workers, deployment: Deployment) -> None:
        super().__init__(spec.name, spec.worker_class, deployment)
        self.group.replicas = Replicas(range(self.pool.size), range(self.pool.size))
        self.started = self.submit("start", Residence.ALL, self.group.wait_until_up)

    def call(self, method: Any, *arguments: Any) -> Future[Any]:
        """Run a method that is declared with `@remote`, once the calls before it on this pool are done."""
        return self.submit(self.name, Residence.ALL, lambda: self.group.call(method, *arguments).result())

    def reside(self, residence: Residence) -> None:
        pass

    def stop(self) -> Future[object]:
        return self.pool.queue.submit(lambda: None)
