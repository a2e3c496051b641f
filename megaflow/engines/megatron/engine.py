"""One rank of a Megatron model: forward passes and optimizer steps over ragged batches."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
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
from megaflow.algorithms.readout import USUAL_READOUT, Readout
from megaflow.batch import ROUTES, TEMPERATURE, Batch, moved
from megaflow.checkpoint.manifest import COMPANIONS, LORA, TENSORS, publish, read_manifest
from megaflow.config.schema.megatron import MegatronConfig, OptimConfig, TrainedMegatronConfig
from megaflow.engines.megatron import checkpoint
from megaflow.engines.megatron.adapters import Adapters
from megaflow.engines.megatron.attention import Heads
from megaflow.engines.megatron.checkpoint import BackgroundWriter
from megaflow.engines.megatron.context import ContextGroup
from megaflow.engines.megatron.cpu import building
from megaflow.engines.megatron.heads import HeadInputs, OutputHead
from megaflow.engines.megatron.model import build_chunks, transformer_config, uses_transformer_engine
from megaflow.engines.megatron.offload import Offload
from megaflow.engines.megatron.on_gpu import set_determinism
from megaflow.engines.megatron.optimizer import Optimizer
from megaflow.engines.megatron.pack_layout import PackLayout
from megaflow.engines.megatron.packing import Pack
from megaflow.engines.megatron.parameters import slices_of
from megaflow.engines.megatron.pipeline import KnownShapes
from megaflow.engines.megatron.replay import Recording, Replay, RoutedPass
from megaflow.engines.megatron.self_check import DeltaRuleShape, check_kernels, takes_fa4
from megaflow.models.flops import Work, pair_cost
from megaflow.models.hub import Model
from megaflow.models.lora import as_facts
from megaflow.packing.balance import PackLimits, pack
from megaflow.packing.routes import RouteFormat
from megaflow.weights.export import write_checkpoint_companions
from megaflow.weights.handover import expand_segments
from megaflow.weights.layout import TrainLayout
from megaflow.weights.link import peer_timeout
from megaflow.weights.merging import MergedSlices


class Update(NamedTuple):
    shares: dict[str, float]  # this DP replica's part of each metric; empty before the last stage
    grad_norm: float
    work: Work  # of this DP replica


class Engine:
    """Needs the default process group. Without `optim` the model is frozen.

    The ranks of a DP replica all get the same rows, and the replicas each get their own, possibly none.
    A micro-batch's limit on tokens is for each rank of CP.
    With `replays_routes`, rows that have routes are computed on those.
    """

    def __init__(
        self,
        model: Model,
        config: MegatronConfig,
        dtype: torch.dtype,
        optim: OptimConfig | None = None,
        replays_routes: bool = False,
    ) -> None:
        self.model = model
        self.dtype = dtype
        self._config = config
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        )
        self._replays_routes = replays_routes
        self._pair_cost = pair_cost(model.spec)
        with_te = uses_transformer_engine(model.spec, replays_routes)
        self.layout = layout = TrainLayout.of(config, dist.get_world_size())
        if self.device.type == "cuda":
            expand_segments()
            has_grouped_experts = bool(model.spec.experts) and not with_te
            check_kernels(self.device, dtype, has_grouped_experts, DeltaRuleShape.of(model.spec, layout.tp * layout.cp))
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp if layout.vpp > 1 else None,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=1 if model.spec.experts else None,
            distributed_timeout_minutes=round(peer_timeout().total_seconds() / 60),
        )
        self._groups = ProcessGroupCollection.use_mpu_process_groups()
        self._context = ContextGroup.of(layout)
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # nothing is random, but recompute saves the state
        self.transformer = transformer_config(model.spec, layout, config, dtype, self.device, with_te)
        self.fa4_heads: Heads | None = None  # where attention is FlashAttention-4
        if self.device.type == "cuda":
            set_determinism(self.transformer.deterministic_mode)  # first, since it chooses the kernel that is checked
            heads = Heads.of(model.spec, layout.tp, layout.cp)
            has_window = any(layer.window for layer in model.spec.layer_specs)
            if dtype != torch.float32 and takes_fa4(self.device, dtype, heads, has_window, model.spec.has_sinks):
                self.fa4_heads = heads
        self.head = OutputHead(model.spec, isinstance(config, TrainedMegatronConfig) and config.keeps_logits)
        self.optimizer: Optimizer | None = None
        self.adapters: Adapters | None = None
        with building(self.device):
            self.chunks = build_chunks(model.spec, self.transformer, self.device, with_te)
            self._load_weights()
            if optim is not None:
                assert isinstance(config, TrainedMegatronConfig)
                # With no copies to divide its state among, the distributed optimizer would only copy data about.
                has_copies = layout.copies > 1 or (model.spec.experts > 0 and layout.stage_size > layout.ep)
                distributed = config.use_distributed_optimizer and has_copies
                self.optimizer = Optimizer(self.chunks, optim, distributed, overlap=layout.copies > 1)
        self.slices = slices_of(self.chunks, model.spec)  # DDP has moved the parameters into its buffer
        if self.adapters:
            self.slices = MergedSlices(self.slices, self.adapters.update_of)
        self._frozen_weights = Offload("constant")
        self._trained_weights = Offload("changing")
        self._gradients = Offload("disposable")
        self._accumulated_gradients = Offload("changing")
        self.writer = BackgroundWriter()
        self.last_work = Work()  # of the latest pass, over all its micro-batches

    @torch.no_grad()
    def infer(
        self,
        batch: Batch,
        limits: PackLimits,
        temperature: float = 1.0,
        records_routes: bool = False,
        readout: Readout = USUAL_READOUT,
    ) -> Batch | None:
        """Return the head's outputs for each response token, on the CPU, and the routes if they are to be recorded.

        It returns None before the last stage.
        """
        parts = self._micro_batches(batch, limits)
        names = self.head.output_names(readout)

        def collect(rows: Batch) -> tuple[Tensor, Batch]:
            outputs = rows.only(*names)
            is_large = readout.kind == "hidden_states"  # a whole batch's would fill the device
            return torch.zeros((), device=self.device), outputs.to("cpu") if is_large else outputs

        recording = self._routed_pass(Recording) if records_routes else None
        routed = recording or self._replay_of(batch)
        outputs = self._run(batch.split(parts), limits, temperature, readout, collect, routed, forward_only=True)
        routes = recording.gather(is_wanted=bool(outputs)) if recording else None
        if not outputs:
            return None
        in_order_of_parts = Batch.concatenate(outputs).to("cpu")  # one copy, so that no micro-batch waits for its own
        return Batch.merge([in_order_of_parts.join(routes)], [[row for part in parts for row in part]])

    def train(
        self,
        batch: Batch,
        loss: Loss,
        limits: PackLimits,
        lr: float,
        temperature: float = 1.0,
        readout: Readout = USUAL_READOUT,
    ) -> Update:
        """Take one optimizer step on the sum of `loss` over all micro-batches of all replicas."""
        assert self.optimizer is not None
        assert not self.optimizer.is_accumulating, "the gradients of `add_gradients` are waiting for their own step"
        shares = self.backward(batch, loss, limits, temperature, readout)
        return Update(shares, self.optimizer.step(lr), self.last_work)

    def backward(
        self, batch: Batch, loss: Loss, limits: PackLimits, temperature: float = 1.0, readout: Readout = USUAL_READOUT
    ) -> dict[str, float]:
        """Compute the gradient of the sum of `loss`, and return this replica's share of each of its metrics."""
        assert self.optimizer is not None, "a frozen model cannot be trained"

        def detached_metrics(rows: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            value, metrics = loss(rows)
            return value, {name: metric.detach() for name, metric in metrics.items()}

        if not self.optimizer.is_accumulating:
            self.optimizer.zero_grad()
        totals: Any = Counter()
        parts = batch.split(self._micro_batches(batch, limits))
        replay = self._replay_of(batch)
        for metrics in self._run(parts, limits, temperature, readout, detached_metrics, replay, forward_only=False):
            totals.update(metrics)
        of_all_replicas = replay.metrics() if replay else {}
        if not totals:
            return {}
        numbers = torch.stack([moved(total, self.device).reshape(()) for total in totals.values()])
        shares = dict(zip(totals, numbers.double().tolist(), strict=True))
        return shares | {name: value / self.layout.dp for name, value in of_all_replicas.items()}

    def add_gradients(self, batch: Batch, loss: Loss, limits: PackLimits) -> dict[str, float]:
        """Run `backward`, and keep the gradient so that further calls add to it until the optimizer's step."""
        assert self.optimizer is not None, "a frozen model cannot be trained"
        with self.optimizer.accumulating():
            return self.backward(batch, loss, limits)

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
        spec = self.model.spec
        facts = {"head": spec.head, "dtype": dtype, "optimizer_updates": self.optimizer.updates}
        of_lora = {LORA: as_facts(spec.lora)} if spec.lora else {}

        def complete(checksums: dict[Path, str]) -> None:
            write_checkpoint_companions(folder / COMPANIONS, self.model, self.dtype)
            publish(folder, facts | of_lora, checksums)

        self.writer.begin(checkpoint.entries_to_save(self._saved_tensors(), self.optimizer), folder / TENSORS, complete)

    def resume_optimizer(self) -> None:
        """Load the optimizer's state from the checkpoint that the weights came from."""
        folder = self.model.saved_adapters or self.model.checkpoint
        assert self.optimizer is not None and folder is not None
        updates = read_manifest(folder)["optimizer_updates"]
        checkpoint.load_optimizer(folder / TENSORS, self._saved_tensors(), self.optimizer, updates)

    def reside(self, weights: bool, state: bool) -> None:
        """Say what has to be on the device. The rest leaves it, as far as the config's offload keys allow."""
        config = self._config
        parameters = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        if weights:
            self._frozen_weights.bring_back()
            self._trained_weights.bring_back()
        if state and self.optimizer is not None:
            self._gradients.bring_back()
            self._accumulated_gradients.bring_back()
            self.optimizer.state.allocate()  # it is filled during the next passes
        elif self.optimizer is not None and isinstance(config, TrainedMegatronConfig):
            if config.grad_offload:
                gradients = self._accumulated_gradients if self.optimizer.is_accumulating else self._gradients
                gradients.put_away(self.optimizer.gradient_buffers())
            if config.optimizer_offload:  # in fp32 the master weights are the parameters themselves
                self.optimizer.state.put_away(self.optimizer.state_tensors(), but_not=parameters)
        if not weights and config.param_offload:
            trained = {parameter for parameter in parameters if self.optimizer and parameter.requires_grad}
            self._trained_weights.put_away(parameter for parameter in parameters if parameter in trained)
            frozen = [parameter for parameter in parameters if parameter not in trained]
            self._frozen_weights.put_away(frozen + [weight for weight in self.head.teachers if len(weight)])
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        if self._context.group is not None:
            dist.destroy_process_group(self._context.group)
        parallel_state.destroy_model_parallel()

    def _load_weights(self) -> None:
        model = self.model
        if model.checkpoint is None:
            slices_of(self.chunks, model.spec).load(model)
        else:
            checkpoint.load_weights(model.checkpoint / TENSORS, checkpoint.describe(self.chunks, model.spec))
        if model.spec.lora:
            self.adapters = Adapters(self.chunks, model.spec)
        if model.saved_adapters:
            checkpoint.load_weights(model.saved_adapters / TENSORS, self._saved_tensors())

    def _saved_tensors(self) -> checkpoint.Description:
        if self.adapters:
            return self.adapters.checkpoint_entries()
        return checkpoint.describe(self.chunks, self.model.spec)

    def _replay_of(self, batch: Batch) -> Replay | None:
        return self._routed_pass(Replay) if batch.has_routes else None

    def _routed_pass[Pass: RoutedPass](self, kind: type[Pass]) -> Pass:
        assert self._replays_routes, "this engine's layers may have no router that takes or reports routes"
        return kind(RouteFormat.of(self.model.spec), self.transformer.sequence_parallel, self._context, self.device)

    def _micro_batches(self, batch: Batch, limits: PackLimits) -> list[list[int]]:
        layout = self.layout
        limits = replace(limits, max_tokens=limits.max_tokens * layout.cp, pair_cost=self._pair_cost)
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
        readout: Readout,
        finish: Callable[[Batch], tuple[Tensor, Any]],
        routed: RoutedPass | None,
        forward_only: bool,
    ) -> list[Any]:
        """Run Megatron's schedule. On the last stage, `finish` turns rows with their outputs into (loss, result)."""
        spec = self.model.spec
        context = self._context
        multiple = context.size * (self.layout.tp if self.transformer.sequence_parallel else 1)
        packs = [Pack.of(rows, limits.share_prompts, multiple) for rows in parts]
        own_parts = [packed.part(context.own(len(packed.tokens))) for packed in packs]
        self.last_work = Work.total(packed.work for packed in packs)

        def forward(remaining: Iterator[int], chunk: Any) -> tuple[Tensor, Any]:
            number = next(remaining)
            rows = parts[number]
            on_host = own_parts[number]
            chooser = routed.chooser(number, rows, packs[number]) if routed else None
            packed = on_host.to(self.device)
            layout = PackLayout.of(packed, spec, self.dtype, context, chooser, self.fa4_heads)
            if self.optimizer is not None:
                self.optimizer.state.send(1 / (len(parts) - number))
            hidden = chunk(
                packed.tokens[None],
                position_ids=None,
                attention_mask=None,
                packed_seq_params=layout,
                output_processor=lambda hidden_states, **_: hidden_states,
            )

            def loss(hidden: Tensor) -> tuple[Tensor, int, Any]:
                on_device = rows.without(ROUTES, *readout.inputs).to(self.device)
                temperatures = _temperatures(rows, temperature)[on_host.places]
                inputs = HeadInputs(rows, on_host, temperatures, packed)
                outputs = self.head.apply(unwrap_model(chunk), hidden, inputs, readout)
                mask = on_device["response_mask"]
                columns = [mask.like(context.add_up(packed.by_response_token(each, mask).values)) for each in outputs]
                value, result = finish(
                    on_device.join(**dict(zip(self.head.output_names(readout), columns, strict=True)))
                )
                return value, 0, result

            return hidden, loss

        chunks = self.chunks if self.optimizer is None or forward_only else self.optimizer.wrapped
        results: list[Any] = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(range(len(parts))) for _ in chunks],
            model=chunks,
            num_microbatches=len(parts),
            seq_length=multiple,  # unused, since lengths vary
            micro_batch_size=1,
            forward_only=forward_only,
            p2p_communicator=KnownShapes(self.transformer, [len(packed.tokens) for packed in own_parts]),
            pg_collection=self._groups,
        )
        return results


def _temperatures(rows: Batch, temperature: float) -> Tensor:
    """Return each response token's temperature. The rows' own column holds over the call's `temperature`."""
    per_row: Any = rows.columns.get(TEMPERATURE, torch.full((len(rows),), temperature))
    return rows["response_mask"].spread(per_row.float())
