"""A worker group: ranks on one pool that the driver calls as if they were one object."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

import ray

from megaflow.batch import Batch
from megaflow.cluster.pools import Node, Pool
from megaflow.cluster.shell import Place, Shell
from megaflow.cluster.watch import Member, watch
from megaflow.config.schema.trainer import TrainerConfig
from megaflow.imports import import_without_gc
from megaflow.packing.balance import balance
from megaflow.weights.link import CALL_TIMEOUT_VARIABLE


class Dispatch(Enum):
    ALL = auto()  # every worker gets the same arguments
    SPLIT = auto()  # the first argument's rows are balanced over the replicas, and copied within each


class Collect(Enum):
    WORKERS = auto()  # a list, by worker
    REPLICAS = auto()  # a list, by replica, each from the worker that holds its outputs
    ROWS = auto()  # the replicas' batches as one, in the order of the input's rows


def remote[Method: Callable[..., Any]](
    dispatch: Dispatch = Dispatch.ALL, collect: Collect = Collect.WORKERS
) -> Callable[[Method], Method]:
    def declare(method: Method) -> Method:
        vars(method).update(dispatch=dispatch, collect=collect)
        return method

    return declare


class Worker:
    """The driver imports a worker's class for its declarations, so engines are named in `modules`, not imported."""

    modules: ClassVar[tuple[str, ...]] = ()

    def __init__(self, place: Place) -> None:
        self.place = place
        import_without_gc(*self.modules)


@dataclass(frozen=True)
class WorkerSettings:
    """What all of a run's workers have in common."""

    device_type: str
    environment: dict[str, str]
    logs: Path
    call_timeout_s: float = TrainerConfig.call_timeout_s


@dataclass(frozen=True)
class Replicas:
    of_worker: Sequence[int]
    output_workers: Sequence[int]
    share_prompts: bool = True  # whether a replica computes its rows' common prefixes once
    pair_cost: float = 0  # of attention, by which long rows count for more than their tokens


@dataclass(frozen=True)
class Call:
    """A call in flight."""

    name: str
    members: dict[Any, Member]  # by Ray's reference to each one's answer
    timeout_s: float
    collect: Callable[[list[Any]], Any] = list

    def result(self) -> Any:
        return gather(self)[0]

    def wait(self, is_needless: Callable[[], bool]) -> None:
        """Wait for the answers as `result` does, but only until `is_needless`."""
        watch(self.members, self.name, self.timeout_s, is_needless)


def gather(*calls: Call) -> list[Any]:
    """Return each call's result, or raise soon after the first failure: other ranks may wait on that one for ever."""
    members = {ref: member for call in calls for ref, member in call.members.items()}
    results = watch(members, calls[0].name, calls[0].timeout_s) if calls else {}
    return [call.collect([results[ref] for ref in call.members]) for call in calls]


class WorkerGroup:
    """A worker takes `span` consecutive devices of the pool, or as many of them as are on its node.

    The pool is filled `tiers` times over, so each device has that many workers.
    """

    def __init__(
        self, name: str, worker_class: type[Worker], pool: Pool, settings: WorkerSettings, span: int = 1, tiers: int = 1
    ) -> None:
        self.name = name
        self.settings = settings
        self.places: list[Place] = []
        self.members: list[Member] = []
        self._worker_class = worker_class
        self._shells = []
        self._starts = []
        for node, place in _places(pool, span, tiers, settings.device_type):
            title = f"{name} worker {place.index} on {node.name}"
            self.members.append(Member(title, settings.logs / f"{name}-{place.index}.log", pool, node))
            self.places.append(place)
            shell, start = self._spawn(self.members[-1], place)
            self._shells.append(shell)
            self._starts.append(start)
        self.replicas = Replicas([0] * len(self.places), [0])

    def only(self, replicas: Sequence[int]) -> "WorkerGroup":
        """Return some replicas' present workers as a group of their own, in which they are numbered anew."""
        workers = [worker for replica in replicas for worker in self._workers_of(replica)]
        part = copy.copy(self)
        for name in "places", "members", "_shells", "_starts":
            setattr(part, name, [getattr(self, name)[worker] for worker in workers])
        part.replicas = Replicas(
            [replicas.index(self.replicas.of_worker[worker]) for worker in workers],
            [workers.index(self.replicas.output_workers[replica]) for replica in replicas],
            self.replicas.share_prompts,
            self.replicas.pair_cost,
        )
        return part

    def kill(self) -> None:
        for shell in self._shells:
            ray.kill(shell)

    def respawn(self, replica: int) -> None:
        """Put new workers in the places of a replica's, which have been killed."""
        for worker in self._workers_of(replica):
            self.members[worker].pid = None
            self._shells[worker], self._starts[worker] = self._spawn(self.members[worker], self.places[worker])

    def _spawn(self, member: Member, place: Place) -> tuple[Any, tuple[Any, Any]]:
        """Return a new worker's actor, and Ray's references to the two stages of its start."""
        settings = self.settings
        own = {"CUDA_VISIBLE_DEVICES": member.node.visible_gpus, CALL_TIMEOUT_VARIABLE: str(settings.call_timeout_s)}
        if settings.device_type == "cuda":
            member.pool.compiles.follow(member.title, member.log)
        shell = spawn(self._worker_class, member.node)
        entered = shell.enter.remote(settings.environment | own, member.log, member.title)
        return shell, (entered, shell.create.remote(self._worker_class, place))

    def wait_until_up(self) -> None:
        """Wait for the workers, which have been importing their engines since the group was made."""
        entered, created = map(list, zip(*self._starts, strict=True))
        for member, pid in zip(self.members, self._in_flight("start", entered, self.members).result(), strict=True):
            member.pid = pid
        self._in_flight("start", created, self.members).result()

    def members_of(self, replica: int) -> list[Member]:
        return [self.members[worker] for worker in self._workers_of(replica)]

    def actor_of(self, replica: int) -> Any:
        """Return the Ray actor that speaks for a replica, for other workers to call."""
        return self._shells[self.replicas.output_workers[replica]]

    def call(self, method: Any, *arguments: Any, replica: int | None = None) -> Call:
        """Start a method of the worker class, declared with `@remote`, on every worker or on those of one `replica`."""
        if replica is not None:
            return self._call_replica(replica, method, arguments)
        replicas = self.replicas
        parts: list[list[int]] = []
        if method.dispatch is Dispatch.SPLIT:
            parts = balance(arguments[0], len(replicas.output_workers), replicas.share_prompts, replicas.pair_cost)
            payloads = [ray.put((rows, *arguments[1:])) for rows in arguments[0].split(parts)]
        else:
            payloads = [ray.put(arguments)] * len(replicas.output_workers)

        def collect(results: list[Any]) -> Any:
            if method.collect is Collect.WORKERS:
                return results
            outputs = [results[worker] for worker in replicas.output_workers]
            return Batch.merge(outputs, parts) if method.collect is Collect.ROWS else outputs

        workers = zip(self._shells, replicas.of_worker, strict=True)
        refs = [shell.call.remote(method.__name__, payloads[replica]) for shell, replica in workers]
        return self._in_flight(method.__name__, refs, self.members, collect)

    def _call_replica(self, replica: int, method: Any, arguments: tuple[Any, ...]) -> Call:
        """Call one replica's workers. The result is a list that holds this replica's output alone."""
        workers = self._workers_of(replica)
        output = workers.index(self.replicas.output_workers[replica])
        refs = [self._shells[worker].call.remote(method.__name__, arguments) for worker in workers]
        return self._in_flight(method.__name__, refs, self.members_of(replica), lambda results: [results[output]])

    def _workers_of(self, replica: int) -> list[int]:
        return [worker for worker, its in enumerate(self.replicas.of_worker) if its == replica]

    def _in_flight(
        self, name: str, refs: list[Any], members: list[Member], collect: Callable[[list[Any]], Any] = list
    ) -> Call:
        return Call(name, dict(zip(refs, members, strict=True)), self.settings.call_timeout_s, collect)


def spawn(worker_class: type[Worker], node: Node) -> Any:
    # The bundle holds the devices. Workers claim none, so that any number of roles can share them.
    return ray.remote(Shell).options(num_cpus=0, scheduling_strategy=node.scheduling).remote()


def _places(pool: Pool, span: int, tiers: int, device_type: str) -> Iterator[tuple[Node, Place]]:
    index = 0
    for tier in range(tiers):
        rank = 0
        for node in pool.nodes:
            devices = min(span, node.devices)
            threads = max(node.threads // tiers, 1)
            for local in range(0, node.devices, devices):
                yield node, Place(index, rank, local, devices, device_type, node.host, threads, tier)
                index = index + 1
                rank = rank + devices
