"""One rank of a Megatron model: forward passes and optimizer steps over ragged batches."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from torch import Tensor

from megaflow.algorithms.aggregation import Loss
from megaflow.batch import Batch, moved
from megaflow.checkpoint.manifest import COMPANIONS, TENSORS, publish, read_manifest
from megaflow.config.schema.megatron import MegatronConfig, OptimConfig, TrainedMegatronConfig
from megaflow.cpu.megatron import building
from megaflow.data.balance import PackLimits, pack
from megaflow.engines.megatron import checkpoint
from megaflow.engines.megatron.attention import PackLayout
from megaflow.engines.megatron.background import BackgroundWriter
from megaflow.engines.megatron.heads import OUTPUTS, apply_head
from megaflow.engines.megatron.model import HAVE_TE, build_chunks, transformer_config
from megaflow.engines.megatron.offload import Offload
from megaflow.engines.megatron.optimizer import Optimizer
from megaflow.engines.megatron.packing import Pack
from megaflow.engines.megatron.parameters import slices_of
from megaflow.engines.megatron.pipeline import KnownShapes
from megaflow.engines.megatron.self_check import check_kernels
from megaflow.models.flops import Work
from megaflow.models.hub import Model
from megaflow.weights.allocator import expand_segments
from megaflow.weights.export import write_companions
from megaflow.weights.layout import TrainLayout
from megaflow.weights.rendezvous import peer_timeout


class Update(NamedTuple):
    shares: dict[str, float]  # this DP replica's part of each metric; empty before the last stage
    grad_norm: float
    work: Work  # of this DP replica


class Engine:
    """Needs the default process group. Without `optim` the model is frozen.

    The ranks of a DP replica all get the same rows, and the replicas each get their own, possibly none.
    """

    def __init__(
        self, model: Model, config: MegatronConfig, dtype: torch.dtype, optim: OptimConfig | None = None
    ) -> None:
        self.model = model
        self.dtype = dtype
        self._config = config
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        )
        if self.device.type == "cuda":
            expand_segments()
            check_kernels(self.device, dtype, has_grouped_experts=bool(model.spec.experts) and not HAVE_TE)
        self.layout = layout = TrainLayout.of(config, dist.get_world_size())
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp if layout.vpp > 1 else None,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=1 if model.spec.experts else None,
            distributed_timeout_minutes=round(peer_timeout().total_seconds() / 60),
        )
        self._groups = ProcessGroupCollection.use_mpu_process_groups()
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # nothing is random, but recompute saves the state
        self.transformer = transformer_config(model.spec, layout, config, dtype, self.device)
        self.optimizer: Optimizer | None = None
        with building(self.device):
            self.chunks = build_chunks(model.spec, self.transformer, self.device)
            if model.checkpoint is None:
                slices_of(self.chunks, model.spec).load(model)
            else:
                checkpoint.load_weights(model.checkpoint / TENSORS, self.chunks)
            if optim is not None:
                assert isinstance(config, TrainedMegatronConfig)
                # With no copies to divide its state among, the distributed optimizer would only copy data about.
                has_copies = layout.dp > 1 or (model.spec.experts > 0 and layout.stage_size > layout.ep)
                distributed = config.use_distributed_optimizer and has_copies
                self.optimizer = Optimizer(self.chunks, optim, distributed, overlap=layout.dp > 1)
        self.slices = slices_of(self.chunks, model.spec)  # DDP has moved the parameters into its buffer
        self._weights = Offload("constant" if optim is None else "changing")
        self._gradients = Offload("disposable")
        self._state = Offload("changing")
        self.writer = BackgroundWriter()
        self.last_work = Work()  # of the latest pass, over all its micro-batches

    @torch.no_grad()
    def infer(self, batch: Batch, limits: PackLimits, temperature: float = 1.0) -> Batch | None:
        """Return the head's outputs for each response token, on the CPU. None before the last stage."""
        parts = self._micro_batches(batch, limits)
        names = OUTPUTS[self.model.spec.head]

        def collect(rows: Batch) -> tuple[Tensor, Batch]:
            return torch.zeros((), device=self.device), rows.only(*names)

        outputs = self._run(batch.split(parts), limits, temperature, collect, forward_only=True)
        if not outputs:
            return None
        in_order_of_parts = Batch.concatenate(outputs).to("cpu")  # one copy, so that no micro-batch waits for its own
        return Batch.merge([in_order_of_parts], [[row for part in parts for row in part]])

    def train(self, batch: Batch, loss: Loss, limits: PackLimits, lr: float, temperature: float = 1.0) -> Update:
        """Take one optimizer step on the sum of `loss` over all micro-batches of all replicas."""
        shares = self.backward(batch, loss, limits, temperature)
        assert self.optimizer is not None
        return Update(shares, self.optimizer.step(lr), self.last_work)

    def backward(self, batch: Batch, loss: Loss, limits: PackLimits, temperature: float = 1.0) -> dict[str, float]:
        assert self.optimizer is not None, "a frozen model cannot be trained"

        def detached_metrics(rows: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            value, metrics = loss(rows)
            return value, {name: metric.detach() for name, metric in metrics.items()}

        self.optimizer.zero_grad()
        totals: Any = Counter()
        parts = batch.split(self._micro_batches(batch, limits))
        for metrics in self._run(parts, limits, temperature, detached_metrics, forward_only=False):
            totals.update(metrics)
        if not totals:
            return {}
        numbers = torch.stack([moved(total, self.device).reshape(()) for total in totals.values()])
        return dict(zip(totals, numbers.double().tolist(), strict=True))

    @torch.no_grad()
    def has_finite_weights(self) -> bool:
        """Say whether all weights are finite.

        A NaN anywhere shows in a tensor's extremes, which take one pass and no memory.
        """
        parameters = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        extremes = [extreme.float() for parameter in parameters for extreme in parameter.aminmax()]
        return bool(torch.stack(extremes).isfinite().all())

    def begin_save(self, folder: Path) -> None:
        """Copy the state to the host. `writer` then writes this role's folder of a checkpoint, its manifest last."""
        assert self.optimizer is not None
        dtype = str(self.dtype).removeprefix("torch.")
        facts = {"head": self.model.spec.head, "dtype": dtype, "optimizer_updates": self.optimizer.updates}

        def complete(checksums: dict[Path, str]) -> None:
            write_companions(folder / COMPANIONS, self.model, self.dtype)
            publish(folder, facts, checksums)

        self.writer.begin(checkpoint.entries_to_save(self.chunks, self.optimizer), folder / TENSORS, complete)

    def save(self, folder: Path) -> None:
        self.begin_save(folder)
        self.writer.finish()

    def resume_optimizer(self) -> None:
        """Load the optimizer's state from the checkpoint that the weights came from."""
        assert self.optimizer is not None and self.model.checkpoint is not None
        updates = read_manifest(self.model.checkpoint)["optimizer_updates"]
        checkpoint.load_optimizer(self.model.checkpoint / TENSORS, self.chunks, self.optimizer, updates)

    def reside(self, weights: bool, state: bool) -> None:
        """Say what has to be on the device. The rest leaves it, as far as the config's offload keys allow."""
        config = self._config
        parameters = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        if weights:
            self._weights.bring_back()
        if state:
            self._gradients.bring_back()
            self._state.bring_back()
        elif self.optimizer is not None and isinstance(config, TrainedMegatronConfig):
            if config.grad_offload:
                self._gradients.put_away(self.optimizer.gradient_buffers())
            if config.optimizer_offload:  # in fp32 the master weights are the parameters themselves
                self._state.put_away(self.optimizer.state_tensors(), but_not=parameters)
        if not weights and config.param_offload:
            self._weights.put_away(parameters)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        parallel_state.destroy_model_parallel()

    def _micro_batches(self, batch: Batch, limits: PackLimits) -> list[list[int]]:
        layout = self.layout
        parts = pack(batch, limits)
        count = len(parts)
        if layout.ep > 1:  # replicas exchange tokens in every micro-batch, so they need equally many
            most = torch.full((), count, device=self.device)
            dist.all_reduce(most, dist.ReduceOp.MAX, parallel_state.get_data_parallel_group())
            count = int(most)
        if layout.vpp > 1:  # the interleaved schedule runs in groups of PP, and deadlocks on a single group
            count = max(math.ceil(count / layout.pp), 2) * layout.pp
        if count > len(parts) and len(evened := pack(batch, limits, at_least=count)) == count:
            return evened
        return parts + [[] for _ in range(count - len(parts))]

    def _run(
        self,
        parts: list[Batch],
        limits: PackLimits,
        temperature: float,
        finish: Callable[[Batch], tuple[Tensor, Any]],
        forward_only: bool,
    ) -> list[Any]:
        """Run Megatron's schedule. On the last stage, `finish` turns rows with their outputs into (loss, result)."""
        spec = self.model.spec
        multiple = self.layout.tp if self.transformer.sequence_parallel else 1
        packs = [Pack.of(rows, limits.share_prompts, multiple) for rows in parts]
        self.last_work = Work.total(packed.work for packed in packs)

        def forward(remaining: Iterator[tuple[Batch, Pack]], chunk: Any) -> tuple[Tensor, Any]:
            rows, on_host = next(remaining)
            packed = on_host.to(self.device)
            hidden = chunk(
                packed.tokens[None],
                position_ids=None,
                attention_mask=None,
                packed_seq_params=PackLayout.of(packed, spec, self.dtype),
                output_processor=lambda hidden_states, **_: hidden_states,
            )

            def loss(hidden: Tensor) -> tuple[Tensor, int, Any]:
                on_device = rows.to(self.device)
                temperatures = moved(_temperatures(rows, temperature)[on_host.places], self.device)
                outputs = apply_head(unwrap_model(chunk), spec, hidden, packed, temperatures)
                columns = [packed.by_response_token(output, on_device["response_mask"]) for output in outputs]
                value, result = finish(on_device.join(**dict(zip(OUTPUTS[spec.head], columns, strict=True))))
                return value, 0, result

            return hidden, loss

        chunks = self.chunks if self.optimizer is None or forward_only else self.optimizer.wrapped
        results: list[Any] = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[zip(parts, packs, strict=True) for _ in chunks],
            model=chunks,
            num_microbatches=len(parts),
            seq_length=multiple,  # unused, since lengths vary
            micro_batch_size=1,
            forward_only=forward_only,
            p2p_communicator=KnownShapes(self.transformer, [len(packed.tokens) for packed in packs]),
            pg_collection=self._groups,
        )
        return results


def _temperatures(rows: Batch, temperature: float) -> Tensor:
    """Return each response token's. Supervised rows among sampled ones were drawn at no temperature, so they get 1."""
    per_row = torch.full((len(rows),), float(temperature))
    if "is_supervised" in rows:
        per_row[rows["is_supervised"]] = 1
    return rows["response_mask"].spread(per_row)
