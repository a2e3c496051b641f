"""Pools of devices. A pool runs one call at a time, in the order submitted, and decides whose memory is on it."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from megaflow.errors import RunError

_PLACEMENT_DEADLINE_S = 120


class Residence(IntEnum):
    """How much of a role is on its devices."""

    NONE = 0
    WEIGHTS = 1
    ALL = 2


class Tenant(Protocol):
    pool: "Pool"

    def reside(self, residence: Residence) -> None: ...


@dataclass(frozen=True)
class Node:
    """A pool's devices on one machine."""

    devices: int
    host: str
    visible_gpus: str
    threads: int  # for each device
    scheduling: Any


class Pool:
    def __init__(self, name: str, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.size = sum(node.devices for node in nodes)
        self.queue = ThreadPoolExecutor(1, f"pool-{name}")
        self.residences: dict[Tenant, Residence] = {}  # as they will be once the queue has run

    def make_room(self, needs: Mapping[Tenant, Residence]) -> list[tuple[Tenant, Residence]]:
        """The moves that meet the needs, those that free memory first. A new tenant arrives with all it has."""
        needs = {tenant: need for tenant, need in needs.items() if tenant.pool is self}
        before = dict.fromkeys(needs, Residence.ALL) | self.residences
        if len(needs) == 1:  # with the pool to itself, a tenant keeps what it has there
            needs = {tenant: max(need, before[tenant]) for tenant, need in needs.items()}
        self.residences = {tenant: needs.get(tenant, Residence.NONE) for tenant in before}
        moves = [(tenant, after) for tenant, after in self.residences.items() if after != before[tenant]]
        return sorted(moves, key=lambda move: move[1] > before[move[0]])


class Pools:
    """All of a run's pools, in one placement group. `sizes` has each pool's number of devices on each of its nodes."""

    def __init__(self, sizes: Mapping[str, Sequence[int]], device: str) -> None:
        self.device = device
        self.timings: dict[str, float] = defaultdict(float)
        counts = [count for nodes in sizes.values() for count in nodes]
        # On a CPU a device is a rank, and ranks may outnumber cores.
        bundles = [{"GPU": count} if device == "cuda" else {"CPU": 0.01 * count} for count in counts]
        self._group = placement_group(bundles, strategy="SPREAD")
        if not self._group.wait(_PLACEMENT_DEADLINE_S):
            remove_placement_group(self._group)
            raise RunError(_shortage(bundles))
        nodes = iter(self._survey(counts, bundles))
        self._pools = {name: Pool(name, [next(nodes) for _ in sizes[name]]) for name in sizes}

    def __getitem__(self, name: str) -> Pool:
        return self._pools[name]

    def submit[Result](
        self, phase: str, needs: Mapping[Tenant, Residence], work: Callable[[], Result]
    ) -> Future[Result]:
        """Queue `work` on the pools of all the tenants that it needs. Its time is added to `timings[phase]`."""
        first, *others = pools = list(dict.fromkeys(tenant.pool for tenant in needs))
        preparations = [pool.queue.submit(self._move, pool.make_room(needs)) for pool in pools]

        def run() -> Result:
            for preparation in preparations:
                preparation.result()
            with self.timed(phase):
                return work()

        result = first.queue.submit(run)
        for pool in others:
            pool.queue.submit(wait, [result])
        return result

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[phase] += time.perf_counter() - start

    def close(self) -> None:
        """Removing the placement group ends its workers, and with them any call that is still waiting."""
        for pool in self._pools.values():
            pool.queue.shutdown(wait=False, cancel_futures=True)
        remove_placement_group(self._group)
        for pool in self._pools.values():
            pool.queue.shutdown()

    def _move(self, moves: list[tuple[Tenant, Residence]]) -> None:
        for tenant, residence in moves:
            with self.timed("offload"):
                tenant.reside(residence)

    def _survey(self, counts: list[int], bundles: list[dict[str, Any]]) -> Iterator[Node]:
        strategies = [PlacementGroupSchedulingStrategy(self._group, index) for index in range(len(bundles))]
        describe = ray.remote(_describe_node)
        facts = ray.get(
            [
                describe.options(num_cpus=0, num_gpus=bundle.get("GPU", 0), scheduling_strategy=strategy).remote()
                for bundle, strategy in zip(bundles, strategies, strict=True)
            ]
        )
        for count, strategy, (host, gpus, cores) in zip(counts, strategies, facts, strict=True):
            on_host = sum(other for other, fact in zip(counts, facts, strict=True) if fact[0] == host)
            yield Node(count, host, gpus if self.device == "cuda" else "", max(cores // on_host, 1), strategy)


def _describe_node() -> tuple[str, str, int]:
    """Run as a task that takes a bundle's GPUs, so that Ray names them as the site's CUDA_VISIBLE_DEVICES does."""
    return ray.util.get_node_ip_address(), os.environ.get("CUDA_VISIBLE_DEVICES", ""), len(os.sched_getaffinity(0))


def _shortage(bundles: list[dict[str, Any]]) -> str:
    def amounts(resources: dict[str, Any]) -> str:
        return " and ".join(f"{resources[name]:g} {name}" for name in ("GPU", "CPU") if name in resources)

    nodes = [f"{node['NodeManagerAddress']} has {amounts(node['Resources'])}" for node in ray.nodes() if node["Alive"]]
    return (
        f"Ray could not place the pools in {_PLACEMENT_DEADLINE_S} s. They need, each on one node: "
        f"{'; '.join(map(amounts, bundles))}. Counting what other jobs hold, {'; '.join(nodes)}."
    )
