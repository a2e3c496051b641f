"""A mixture of experts without Transformer Engine: Megatron's layer, with all of a rank's experts in one product."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor

from megaflow.engines.megatron.dispatch import Dispatcher, Router
from megaflow.engines.megatron.kernels.products import grouped_linear
from megaflow.engines.megatron.kernels.swiglu import swiglu
from megaflow.engines.megatron.layers.mlp import SharedExpert
from megaflow.engines.megatron.pack_layout import PackLayout
from megaflow.models.spec import ModelSpec

# Of gpt-oss's activation.
_CLAMP = 7.0
_SIGMOID_GAIN = 1.702


class ExpertLayer(MoELayer):
    def __init__(self, spec: ModelSpec, config: TransformerConfig, pg_collection: Any, **arguments: Any) -> None:
        parts = MoESubmodules(
            ClampedExperts if spec.activation == "clamped" else GroupedExperts,
            shared_experts=partial(SharedExpert, submodules=MLPSubmodules(ColumnParallelLinear, RowParallelLinear)),
            router=partial(Router, spec.routing),
        )
        super().__init__(config, parts, pg_collection=pg_collection, **arguments)
        # Options that ask for another exchange, or that drop tokens, keep Megatron's own dispatcher.
        if config.moe_token_dispatcher_type == "alltoall" and config.moe_expert_capacity_factor is None:
            self.token_dispatcher = Dispatcher(config, pg_collection)

    def route(self, *arguments: Any, packed_seq_params: PackLayout, **options: Any) -> Any:
        self.router.chooser = packed_seq_params.chooser
        routed = super().route(*arguments, packed_seq_params=packed_seq_params, **options)
        self.router.chooser = None  # or it would keep the pack's routes on the device
        return routed

    def preprocess(self, *arguments: Any, packed_seq_params: PackLayout) -> Any:
        sees_whole_pack = self.config.mlp_chunks_for_training == 1
        self.token_dispatcher.exchanges = packed_seq_params.exchanges if sees_whole_pack else {}
        return super().preprocess(*arguments, packed_seq_params=packed_seq_params)


class GroupedExperts(MegatronModule):
    """Each parameter stacks one matrix, or one bias, of every expert on this rank."""

    def __init__(self, count: int, config: TransformerConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        self._groups = pg_collection
        hidden = config.hidden_size
        width = config.moe_ffn_hidden_size
        device = "cpu" if config.use_cpu_initialization else "cuda"
        empty = partial(torch.empty, dtype=config.params_dtype, device=device)
        self.linear_fc1 = torch.nn.Parameter(empty(count, 2 * width, hidden))
        self.linear_fc2 = torch.nn.Parameter(empty(count, hidden, width))
        self._count = count
        # By a matrix's name, what adds LoRA's update to its output, given the rows, their counts and that output.
        self.updates: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {}
        if config.add_bias_linear:  # as vectors, which the optimizer spares the weight decay
            self.linear_fc1_bias = torch.nn.Parameter(empty(count * 2 * width))
            self.linear_fc2_bias = torch.nn.Parameter(empty(count * hidden))
        # Without TP and EP, the ranks with copies of an expert are those with copies of everything else.
        is_like_dense = config.tensor_model_parallel_size == config.expert_model_parallel_size == 1
        for parameter in self.parameters():
            parameter.allreduce = is_like_dense

    def forward(self, rows: Tensor, counts: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        gated = swiglu(self._project("linear_fc1", rows, counts), probabilities)
        return self._project("linear_fc2", gated, counts), None

    def _project(self, matrix: str, rows: Tensor, counts: Tensor) -> Tensor:
        output = grouped_linear(rows, getattr(self, matrix), counts)
        return self.updates[matrix](rows, counts, output) if matrix in self.updates else output

    def by_expert(self, stack: Tensor) -> Tensor:
        """Return a view of a parameter, or of a tensor of its shape, with the experts along its first axis."""
        return stack.view(self._count, -1) if stack.ndim == 1 else stack

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        """A checkpoint has the same pieces as Megatron's own experts write: a matrix, or a gate's half of one."""
        entries = {}
        for name, stack in self.named_parameters():
            halves = 2 if name.startswith("linear_fc1") else 1
            entries[prefix + name] = ShardedTensorFactory(
                f"{prefix}experts.{single_name(name)}",
                stack,
                lambda key, tensor, replica, _, halves=halves: list(
                    self._pieces(key, tensor, replica, sharded_offsets, halves)
                ),
                partial(_stacked, shape=stack.shape),
                replica_id=(0, 0, self._groups.expt_dp.rank()),
            )
        return entries

    def _pieces(
        self, key: str, stack: Tensor, replica: Any, outer_offsets: tuple[Any, ...], halves: int
    ) -> Iterator[ShardedTensor]:
        axis = len(outer_offsets)
        first = self._groups.ep.rank() * self._count
        for expert, matrix in enumerate(self.by_expert(stack.detach()), first):
            for half, piece in enumerate(matrix.chunk(halves)):
                offsets = *outer_offsets, (axis, expert, self.config.num_moe_experts), (axis + 1, half, halves)
                yield ShardedTensor.from_rank_offsets(
                    key, piece, *offsets, replica_id=replica, prepend_axis_num=axis + 1
                )


class ClampedExperts(GroupedExperts):
    """gpt-oss's experts. They have biases, and the rows of their gate and of its value alternate."""

    def forward(self, rows: Tensor, counts: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        # Biases are added by a product with this, so that their gradients are summed in fp32 and in a fixed order.
        counts_here = counts.to(rows.device)
        ends = counts_here.cumsum(0)
        row = torch.arange(len(rows), device=rows.device)[:, None]
        is_own_expert = ((ends - counts_here <= row) & (row < ends)).to(rows.dtype)
        probabilities = probabilities[:, None].to(rows.dtype)

        both = self._project("linear_fc1", rows, counts).addmm(is_own_expert, self.by_expert(self.linear_fc1_bias))
        gate, value = both.unflatten(1, (-1, 2)).unbind(2)
        gate = gate.clamp(max=_CLAMP)
        gated = gate * torch.sigmoid(_SIGMOID_GAIN * gate) * (value.clamp(-_CLAMP, _CLAMP) + 1)
        output = self._project("linear_fc2", gated * probabilities, counts)
        return output.addmm(is_own_expert * probabilities, self.by_expert(self.linear_fc2_bias)), None


def single_name(stack: str) -> str:
    """Return the name that one of Megatron's own experts has for its part of a stacked parameter."""
    return stack.replace("_bias", ".bias") if stack.endswith("_bias") else f"{stack}.weight"


def _stacked(pieces: list[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat(pieces).view(shape)
