"""Pools of devices. A pool runs one call at a time, in the order submitted, and decides whose memory is on it."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import psutil
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from megaflow.cluster.host_memory import host_memory
from megaflow.cluster.node import grant_requests, request_copy, withdraw_request
from megaflow.cluster.shell import SHOW_STACKS
from megaflow.cluster.stopwatch import Stopwatch
from megaflow.errors import RunError, UserError
from megaflow.internals.ray import free_resources, logs_of_this_node
from megaflow.tracking.compiling import CompileReporter

type Bundle = dict[str, Any]

_WAIT_S = 120
_WAIT_IF_TOO_SMALL_S = 10
_ANSWER_DEADLINE_S = 300
_LOGS_DEADLINE_S = 15

_APPEARS_WITHIN_S = 15


class NoRoom(RunError):
    """The cluster does not have the devices, or not free."""


def reserve(bundles: list[Bundle], timeout_s: float | None) -> Any:
    """Return a placement group. Without a timeout, only devices that other jobs hold are worth a long wait."""
    wait_s = timeout_s or (_WAIT_IF_TOO_SMALL_S if _is_too_small(bundles) else _WAIT_S)
    group = placement_group(bundles, strategy="SPREAD")
    for _ in range(max(round(wait_s), 1)):  # by the second, since Ray takes no signal while it waits
        if group.wait(1):
            return group
    remove_placement_group(group)
    free = free_resources()
    present = [
        f"{node_name(node)} has {_amounts(node['Resources'])}, with {_amounts(free.get(node['NodeID'], {}))} free"
        for node in _alive()
    ]
    raise NoRoom(
        f"Ray could not place the pools in {wait_s:g} s. They need, each on one node: "
        f"{'; '.join(map(_amounts, bundles))}.\n  " + "\n  ".join(present) + "\nChange trainer.nnodes, "
        "trainer.n_gpus_per_node or placement.pools, or wait longer with placement.timeout_s."
    )


def node_name(node: dict[str, Any]) -> str:
    name = node["NodeName"]
    address = node["NodeManagerAddress"]
    return str(address) if name in ("", address) else f"{name} ({address})"


def _is_too_small(bundles: list[Bundle]) -> bool:
    (resource,) = bundles[0]
    needed = [bundle[resource] for bundle in bundles]
    present = [node["Resources"].get(resource, 0) for node in _alive()]
    return sum(needed) > sum(present) or any(
        sum(other >= size for other in needed) > sum(amount // size for amount in present) for size in set(needed)
    )


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _amounts(resources: dict[str, Any]) -> str:
    return " and ".join(f"{resources[name]:g} {name}" for name in ("GPU", "CPU") if name in resources) or "nothing"


class Residence(IntEnum):
    """How much of a role is on its devices."""

    NONE = 0
    WEIGHTS = 1
    ALL = 2


class Resident(Protocol):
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
    name: str  # for people
    memory: int  # the host's bytes, within its cgroup
    ray_id: str

    @cached_property
    def inspector(self) -> Any:
        """Return the node's `Inspector`, started on first use. As a separate process, it answers if workers hang."""
        return ray.remote(Inspector).options(num_cpus=0, scheduling_strategy=self.scheduling).remote()


class Pool:
    def __init__(self, name: str, nodes: list[Node], compiles: CompileReporter) -> None:
        self.nodes = nodes
        self.compiles = compiles  # one for all of a run's pools
        self.size = sum(node.devices for node in nodes)
        self.is_closed = False
        self.busy = Stopwatch()  # with a model's passes and updates
        self.queue = ThreadPoolExecutor(1, f"pool-{name}")
        self.residences: dict[Resident, Residence] = {}  # as they will be once the queue has run

    def make_room(self, needs: Mapping[Resident, Residence]) -> list[tuple[Resident, Residence]]:
        """Return the moves that meet the needs, those that free memory first.

        A new resident arrives with all it has.
        """
        needs = {resident: need for resident, need in needs.items() if resident.pool is self}
        before = dict.fromkeys(needs, Residence.ALL) | self.residences
        if len(needs) == 1:  # with the pool to itself, a resident keeps what it has there
            needs = {resident: max(need, before[resident]) for resident, need in needs.items()}
        self.residences = {resident: needs.get(resident, Residence.NONE) for resident in before}
        moves = [(resident, after) for resident, after in self.residences.items() if after != before[resident]]
        return sorted(moves, key=lambda move: move[1] > before[move[0]])


class Pools:
    """All of a run's pools, in one placement group. `sizes` has each pool's number of devices on each of its nodes."""

    def __init__(self, sizes: Mapping[str, Sequence[int]], device: str, timeout_s: float | None = None) -> None:
        self.device = device
        self._queueing = threading.Lock()  # scorers submit from threads, and moves must keep the order of the work
        self.timings: dict[str, float] = defaultdict(float)
        counts = [count for nodes in sizes.values() for count in nodes]
        # On a CPU a device is a rank, and ranks may outnumber cores.
        bundles = [{"GPU": count} if device == "cuda" else {"CPU": 0.01 * count} for count in counts]
        self._group = reserve(bundles, timeout_s)
        try:
            nodes = iter(list(self._survey(counts, bundles)))
        except BaseException:
            remove_placement_group(self._group)
            raise
        self.compiles = CompileReporter()
        self._pools = {name: Pool(name, [next(nodes) for _ in sizes[name]], self.compiles) for name in sizes}

    def __getitem__(self, name: str) -> Pool:
        return self._pools[name]

    def nodes_without(self, path: Path) -> list[str]:
        """Return the names of the nodes that cannot see a file or folder."""
        nodes = self._nodes_by_name()
        look = ray.remote(sees)
        looks = [look.options(num_cpus=0, scheduling_strategy=node.scheduling).remote(path) for node in nodes.values()]
        return [name for name, is_seen in zip(nodes, _answers(looks, list(nodes)), strict=True) if not is_seen]

    def require_model(self, folder: Path) -> None:
        """Refuse a model's folder unless every node sees it."""
        if nodes := self.nodes_without(folder):
            raise UserError(
                f"the model in {folder} cannot be seen from {', '.join(nodes)}; "
                "put it, or HF_HOME, on a file system that every node shares"
            )

    @contextmanager
    def keeping_rays_logs(self, folder: Path) -> Iterator[None]:
        """Unless the block ends well, put each node's Ray logs into a folder of that node's name."""
        self._on_each_node(request_copy, lambda name: [folder / re.sub(r"[ ()]+", "_", name).strip("_")])
        try:
            yield
        except UserError:  # its message says all
            self._on_each_node(withdraw_request)
            raise
        except Exception:
            self._on_each_node(grant_requests)
            raise
        self._on_each_node(withdraw_request)

    def submit[Result](
        self, phase: str, needs: Mapping[Resident, Residence], work: Callable[[], Result]
    ) -> Future[Result]:
        """Queue `work` on the pools of all the residents that it needs. Its time is added to `timings[phase]`."""
        first, *others = pools = list(dict.fromkeys(resident.pool for resident in needs))

        def run() -> Result:
            for preparation in preparations:
                preparation.result()
            with self.timed(phase):
                return work()

        with self._queueing:
            preparations = [pool.queue.submit(self._move, pool.make_room(needs)) for pool in pools]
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
        """Remove the placement group, which ends its workers and any call that is still waiting."""
        self.compiles.close()
        for pool in self._pools.values():
            pool.is_closed = True
            pool.queue.shutdown(wait=False, cancel_futures=True)
        remove_placement_group(self._group)
        for pool in self._pools.values():
            pool.queue.shutdown()

    def _nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for pool in self._pools.values() for node in pool.nodes}

    def _on_each_node(self, action: Callable[..., None], arguments: Callable[[str], list[Any]] = lambda _: []) -> None:
        """Do something with Ray's logs. A node that is lost, or fails at it, is passed over."""
        task = ray.remote(with_rays_logs)
        tasks = []
        for name, node in self._nodes_by_name().items():
            if node.ray_id == ray.get_runtime_context().get_node_id():  # which spares the start of a process
                with suppress(OSError):
                    with_rays_logs(action, *arguments(name))
            else:  # not within the placement group, which waits for a new node once it has lost one
                there = NodeAffinitySchedulingStrategy(node.ray_id, soft=False)
                tasks.append(task.options(num_cpus=0, scheduling_strategy=there).remote(action, *arguments(name)))
        if tasks:
            ray.wait(tasks, num_returns=len(tasks), timeout=_LOGS_DEADLINE_S)

    def _move(self, moves: list[tuple[Resident, Residence]]) -> None:
        for resident, residence in moves:
            with self.timed("offload"):
                resident.reside(residence)

    def _survey(self, counts: list[int], bundles: list[Bundle]) -> Iterator[Node]:
        strategies = [PlacementGroupSchedulingStrategy(self._group, index) for index in range(len(bundles))]
        by_id = {node["NodeID"]: node for node in ray.nodes()}
        placed = placement_group_table(self._group)["bundles_to_node_id"]
        members = [by_id[placed[index]] for index in range(len(bundles))]
        surveys = [
            ray.remote(describe).options(num_cpus=0, num_gpus=bundle.get("GPU", 0), scheduling_strategy=on).remote()
            for bundle, on in zip(bundles, strategies, strict=True)
        ]
        names = list(map(node_name, members))
        hosts = [member["NodeManagerAddress"] for member in members]
        for index, (gpus, cores, memory) in enumerate(_answers(surveys, names)):
            on_host = sum(count for count, host in zip(counts, hosts, strict=True) if host == hosts[index])
            threads = max(min(cores, int(members[index]["Resources"].get("CPU", cores))) // on_host, 1)
            visible = gpus if self.device == "cuda" else ""
            yield Node(
                counts[index], hosts[index], visible, threads, strategies[index], names[index], memory, placed[index]
            )


def _answers(tasks: list[Any], nodes: list[str]) -> Iterator[Any]:
    """Yield the answer of one task on each node."""
    deadline = time.monotonic() + _ANSWER_DEADLINE_S
    for task, node in zip(tasks, nodes, strict=True):
        try:
            yield ray.get(task, timeout=max(deadline - time.monotonic(), 1))
        except ray.exceptions.GetTimeoutError:
            raise RunError(f"the node {node} did not start a process in {_ANSWER_DEADLINE_S} s") from None
        except ray.exceptions.RayError as error:
            raise RunError(f"the node {node} cannot run megaflow, which every node needs: {error}") from None


def describe() -> tuple[str, int, int]:
    """Return the GPUs' names, the number of cores and the bytes of memory.

    Run it as a task that takes a bundle's GPUs, so that Ray names them as the site's CUDA_VISIBLE_DEVICES does.
    """
    gpus = ",".join(ray.get_runtime_context().get_accelerator_ids()["GPU"])
    return gpus, len(os.sched_getaffinity(0)), host_memory()


def sees(path: Path) -> bool:
    """Say whether this node sees a path. A network file system may take a moment to show a new file."""
    deadline = time.monotonic() + _APPEARS_WITHIN_S
    while not os.path.exists(path) and time.monotonic() < deadline:
        with suppress(OSError):
            os.listdir(path.parent)  # makes NFS ask its server again
        time.sleep(0.5)
    return os.path.exists(path)


def with_rays_logs(action: Callable[..., None], *arguments: Any) -> None:
    """Call `action` with the folder of this node's Ray logs and this job's id."""
    action(logs_of_this_node(), ray.get_runtime_context().get_job_id(), *arguments)


class Inspector:
    """A Ray actor that looks at the processes of the workers on its node."""

    def in_state(self, pid: int, state: str) -> list[str]:
        """Return which of a worker's processes, such as SGLang's schedulers, are in one of psutil's states."""
        found = []
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(pid)
            for process in worker, *worker.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if process.status() == state:
                        found.append(f"{process.pid} ({process.name()})")
        return found

    def show_stacks(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, SHOW_STACKS)
            time.sleep(0.5)  # for it to write them
