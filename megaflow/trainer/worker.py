"""One Megatron rank, as the driver calls it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megaflow.algorithms.aggregation import Loss
from megaflow.algorithms.readout import USUAL_READOUT, Readout
from megaflow.batch import Batch
from megaflow.cluster.group import Collect, Dispatch, remote
from megaflow.cluster.role import MeetingWorker
from megaflow.cluster.shell import Place
from megaflow.config.schema.megatron import MegatronConfig, OptimConfig
from megaflow.engines.cores import sharing_cores, use_cores
from megaflow.models.hub import Model
from megaflow.models.spec import Weight
from megaflow.packing.balance import PackLimits
from megaflow.tracking.metrics import memory_gauges, peak_rate
from megaflow.tracking.profiler import ProfileOrder, Profiler
from megaflow.weights.adapter_export import gathered_adapters, write_adapter
from megaflow.weights.export import staged, write_model
from megaflow.weights.handover import Handle
from megaflow.weights.layout import RolloutLayout
from megaflow.weights.link import Link, join, peer_timeout
from megaflow.weights.plan import Plan
from megaflow.weights.transfer import Sender, whole_tensors

_EXPORT_BUCKET_BYTES = 2 << 30


class TrainerSettings(NamedTuple):
    model: Model
    megatron: MegatronConfig
    limits: PackLimits  # of a micro-batch
    limits_key: str  # the config key that sets them
    optim: OptimConfig | None = None  # without one, the model is frozen
    replays_routes: bool = False
    teachers: Sequence[Model] = ()  # whose output weights it holds, for the exact KL


class TrainerWorker(MeetingWorker):
    modules = ("megaflow.engines.megatron.engine",)

    def __init__(self, place: Place) -> None:
        # Megatron overlaps tensor-parallel communication by launch order, which holds only on one queue.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # before its import starts CUDA
        super().__init__(place)
        self._profiler = Profiler()

    @remote()
    def start(self, url: str, world: int, dtype: torch.dtype, settings: TrainerSettings) -> None:
        from megaflow.engines.megatron.engine import Engine

        if on_gpu := self.place.device_type == "cuda":
            torch.cuda.set_device(self.place.first_local)
        else:
            use_cores(self.place.threads)
        backend = "nccl" if on_gpu else "gloo"
        timeout = peer_timeout()
        dist.init_process_group(backend, store=join(url), rank=self.place.index, world_size=world, timeout=timeout)
        if on_gpu and settings.optim and settings.optim.override_optimizer_config.share_on_host:
            torch.set_num_threads(self.place.threads)  # Ray gives a worker one, and AdamW now runs on the host
        self.engine = Engine(settings.model, settings.megatron, dtype, settings.optim, settings.replays_routes)
        for teacher in settings.teachers:
            self.engine.head.load_teacher(teacher, dtype, self.engine.device)

    @remote()
    def stop(self) -> None:
        self._profiler.end()
        if dist.is_initialized():
            self.engine.close()
            dist.destroy_process_group()

    @remote(Dispatch.SPLIT, Collect.ROWS)
    def infer(
        self,
        batch: Batch,
        limits: PackLimits,
        temperature: float,
        records_routes: bool = False,
        readout: Readout = USUAL_READOUT,
    ) -> Batch | None:
        with self._profiler.phase("megaflow/infer"):
            outputs = self.engine.infer(batch, limits, temperature, records_routes, readout)
        return outputs if self.place.index in self.engine.layout.output_ranks() else None

    @remote(Dispatch.SPLIT, Collect.ROWS)
    def infer_with_base(self, batch: Batch, limits: PackLimits, temperature: float) -> Batch | None:
        assert self.engine.adapters is not None
        with self.engine.adapters.turned_off():
            return self.infer(batch, limits, temperature)

    @remote(Dispatch.SPLIT, Collect.REPLICAS)
    def train(
        self, batch: Batch, loss: Loss, limits: PackLimits, lr: float, temperature: float, readout: Readout
    ) -> Any:
        with self._profiler.phase("megaflow/update"):
            return tuple(self.engine.train(batch, loss, limits, lr, temperature, readout))

    @remote(Dispatch.SPLIT, Collect.REPLICAS)
    def add_gradients(self, batch: Batch, loss: Loss, limits: PackLimits) -> dict[str, float]:
        return self.engine.add_gradients(batch, loss, limits)

    @remote()
    def step(self, lr: float) -> float:
        assert self.engine.optimizer is not None
        return self.engine.optimizer.step(lr)

    @remote()
    def begin_profile(self, order: ProfileOrder) -> None:
        self._profiler.begin(order, self.place.index, self.engine.device)

    @remote()
    def end_profile(self) -> None:
        self._profiler.end()

    @remote()
    def gauges(self) -> tuple[float | None, dict[str, float]]:
        """Return the device's peak FLOP/s, and its memory."""
        return peak_rate(self.engine.device), memory_gauges(self.engine.device)

    @remote()
    def has_finite_weights(self) -> bool:
        return self.engine.has_finite_weights()

    @remote()
    def optimizer_updates(self) -> int:
        assert self.engine.optimizer is not None
        return self.engine.optimizer.updates

    @remote()
    def begin_save(self, folder: Path) -> None:
        self.engine.begin_save(folder)

    @remote()
    def check_save(self) -> None:
        self.engine.writer.check()

    @remote()
    def finish_save(self) -> None:
        self.engine.writer.finish()

    @remote()
    def resume_optimizer(self) -> None:
        self.engine.resume_optimizer()

    @remote()
    def reside(self, weights: bool, state: bool) -> None:
        with self._profiler.phase("megaflow/offload"):
            self.engine.reside(weights, state)

    @remote()
    def connect(self, plan: Plan, url: str | None) -> int:
        """Join the sync's link, and return the bytes that this rank sends to other devices in each sync."""
        device = self.engine.device
        rank = self.place.index
        if url is None:
            link = Link.of_world(device)
        else:
            link = Link.connect(url, rank, plan.trainer.world + plan.engine.world, device)
        self._is_beside_engine = plan.shared
        self.sender = Sender(plan, rank, self.engine.slices, link, self.engine.dtype)
        return self.sender.bytes_sent

    @remote()
    def begin_sync(self, readers_by_rank: list[int]) -> list[Handle]:
        return self.sender.begin(readers_by_rank[self.place.index])

    @remote()
    def exchange(self, round_: int) -> None:
        with self._profiler.phase("megaflow/sync"), sharing_cores(self._is_beside_engine and round_ > 0):
            self.sender.exchange(round_)

    @remote()
    def end_sync(self) -> None:
        self.sender.end()

    @remote()
    def export(self, target: Path) -> None:
        """Export by a transfer like any other, to one receiver of whole tensors, which writes them as they come."""
        engine = self.engine
        spec = self.engine.model.spec
        bucket = _EXPORT_BUCKET_BYTES // engine.dtype.itemsize
        plan = Plan(spec, engine.layout, RolloutLayout(whole=True), shared=True, bucket=bucket)
        sender = Sender(plan, self.place.index, engine.slices, Link.of_world(engine.device), engine.dtype)

        def weights() -> Iterator[tuple[Weight, torch.Tensor]]:
            sender.begin(readers=0)
            for round_ in range(len(plan.rounds)):
                sender.exchange(round_)
                yield from whole_tensors(spec, sender.delivery(round_)).items()
            sender.end()

        if self.place.index == 0:
            write_model(target, engine.model, engine.dtype, weights())
        else:
            list(weights())

    @remote()
    def export_adapter(self, target: Path) -> None:
        engine = self.engine
        assert engine.adapters is not None
        link = Link.of_world(engine.device)
        own = engine.adapters.tensors
        tensors = gathered_adapters(engine.model.spec, engine.layout, self.place.index, own, link, engine.dtype)
        if self.place.index == 0:
            with staged(target, replace=True) as partial:
                write_adapter(partial, engine.model, engine.dtype, tensors)
        else:
            list(tensors)
