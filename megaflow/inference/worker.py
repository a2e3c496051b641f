"""One node's part of an SGLang replica, as the driver calls it. The replica's first node speaks for all."""

from pathlib import Path
from typing import Any

import torch

from megaflow.cluster.group import Collect, remote
from megaflow.cluster.role import MeetingWorker
from megaflow.cluster.shell import Place
from megaflow.cluster.toolkit import export_toolkit
from megaflow.engines.sglang.gate import GatePass
from megaflow.sampling.direct import Caller, DirectLoad
from megaflow.sampling.messages import Probe, Request, Response
from megaflow.sampling.settings import EngineSettings
from megaflow.tracking.gpus import name_gpus_by_index
from megaflow.tracking.profiler import ProfileOrder
from megaflow.weights.handover import Handle
from megaflow.weights.plan import Plan


def replica_of(place: Place, settings: EngineSettings) -> int:
    """Return a worker's replica. The first replicas of all devices are numbered before the second ones."""
    config = settings.config
    return place.tier * (settings.replicas // config.replicas_per_device) + place.first_rank // config.replica_size


class RolloutWorker(MeetingWorker):
    modules = ("megaflow.engines.sglang.replica",)

    def prepare_gpu_host(self) -> None:
        super().prepare_gpu_host()
        name_gpus_by_index()  # SGLang's custom all-reduce cannot read UUIDs
        toolkit = export_toolkit()
        for reason in toolkit.passed_over:
            print(f"passed over the CUDA toolkit in {reason}", flush=True)
        print(f"compiling with nvcc {toolkit.version} in {toolkit.home}", flush=True)

    @remote()
    def start(self, settings: EngineSettings, rendezvous: dict[int, str], gate: str = "") -> None:
        from megaflow.engines.sglang.replica import Replica, ReplicaPlace

        place = self.place
        config = settings.config
        size = config.replica_size
        replica = replica_of(place, settings)
        node = place.first_rank % size // place.devices
        replica_place = ReplicaPlace(
            replica, node, size // place.devices, place.first_local, place.host, rendezvous[replica], place.threads
        )
        if gate:
            first_rank = place.first_rank - place.first_rank % size
            gate_pass = GatePass(gate, first_rank, config.replicas_per_device, config.gpu_memory_utilization)
            replica_place = replica_place._replace(gate=gate_pass)
        self.engine = Replica(settings, replica_place)
        self.leads = node == 0

    @remote(collect=Collect.REPLICAS)
    def longest_sequence(self) -> int | None:
        return self.engine.longest_sequence() if self.leads else None

    @remote(collect=Collect.REPLICAS)
    def probe(self) -> list[Probe] | None:
        return self.engine.probe() if self.leads else None

    @remote()
    def warm_up(self) -> None:
        if self.leads:
            self.engine.warm_up()

    @remote()
    def check_routes(self) -> None:
        if self.leads:
            self.engine.check_routes()

    @remote()
    def stop(self) -> None:
        self.engine.shutdown()

    @remote()
    def use_tokenizer(self, tokenizer: Any) -> None:
        if self.leads:
            self.engine.in_schedulers("use_tokenizer", tokenizer)

    @remote()
    def begin(self, requests: dict[int, Request], caller: Caller | None = None) -> None:
        if self.leads:
            self.engine.requests.begin(requests, caller)

    @remote()
    def abort(self, numbers: set[int], caller_name: str | None = None) -> None:
        if self.leads:
            self.engine.requests.abort(numbers, caller_name)

    @remote()
    def dismiss(self, caller_name: str) -> None:
        if self.leads:
            self.engine.requests.dismiss(caller_name)

    @remote()
    def direct_load(self) -> DirectLoad | None:
        return self.engine.requests.direct_load() if self.leads else None

    @remote()
    def pause(self) -> None:
        if self.leads:
            self.engine.pause()

    @remote()
    def resume(self) -> None:
        if self.leads:
            self.engine.resume()

    @remote()
    def finished(self) -> dict[int, Response] | None:
        return self.engine.requests.finished() if self.leads else None

    @remote()
    def reside(self, weights: bool, cache: bool) -> None:
        if self.leads:
            self.engine.reside(weights, cache)

    @remote()
    def connect(self, plan: Plan, url: str | None, dtype: torch.dtype, ranks: list[int]) -> None:
        """Join the sync's link. `ranks` has the pool's rank of each of the plan's engine ranks."""
        if self.leads:
            self.engine.in_schedulers("connect", plan, ranks.index(self.place.first_rank), url, dtype)

    @remote(collect=Collect.REPLICAS)
    def open_inbox(self, readers_by_rank: list[int]) -> list[Handle] | None:
        return self.engine.open_inbox(readers_by_rank) if self.leads else None

    @remote()
    def read_inbox(self, handles_by_rank: list[list[Handle]], reader: int) -> None:
        if self.leads:
            self.engine.read_inbox(handles_by_rank, reader)

    @remote()
    def load(self, round_: int) -> None:
        if self.leads:
            self.engine.in_schedulers("load", round_)

    @remote()
    def end_sync(self, version: int) -> None:
        if self.leads:
            self.engine.end_update(version)

    @remote()
    def begin_profile(self, order: ProfileOrder) -> None:
        if self.leads and self.place.tier == 0:  # a rank has one file
            self.engine.in_schedulers("begin_profile", order, self.place.first_rank)

    @remote()
    def end_profile(self) -> None:
        if self.leads:
            self.engine.in_schedulers("end_profile")

    @remote()
    def verify(self, model: Path) -> None:
        if self.leads:
            self.engine.in_schedulers("verify", model)
