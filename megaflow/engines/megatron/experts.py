"""A mixture of experts without Transformer Engine: Megatron's layer, with all of a rank's experts in one product."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megaflow.engines.megatron.attention import PackLayout
from megaflow.engines.megatron.dispatch import Dispatcher
from megaflow.engines.megatron.kernels.products import grouped_linear, product_in_fp32
from megaflow.engines.megatron.kernels.swiglu import swiglu


class ExpertLayer(MoELayer):
    def __init__(self, config: TransformerConfig, pg_collection: Any, **arguments: Any) -> None:
        super().__init__(config, MoESubmodules(GroupedExperts, router=Router), pg_collection=pg_collection, **arguments)
        # Options that ask for another exchange, or that drop tokens, keep Megatron's own dispatcher.
        if config.moe_token_dispatcher_type == "alltoall" and config.moe_expert_capacity_factor is None:
            self.token_dispatcher = Dispatcher(config, pg_collection)

    def preprocess(self, *arguments: Any, packed_seq_params: PackLayout) -> Any:
        sees_whole_pack = self.config.mlp_chunks_for_training == 1
        self.token_dispatcher.exchanges = packed_seq_params.exchanges if sees_whole_pack else {}
        return super().preprocess(*arguments, packed_seq_params=packed_seq_params)


class Router(TopKRouter):
    """Gives the same fp32 logits as Megatron's, which first copies its inputs to fp32 and so forgoes tensor cores."""

    def gating(self, hidden: Tensor) -> Tensor:
        if self.config.moe_router_dtype != "fp32":
            return super().gating(hidden)
        return _LinearInFp32.apply(hidden.flatten(0, 1), self.weight).unflatten(0, hidden.shape[:2])

    def routing(self, *arguments: Any, **options: Any) -> Any:
        """Without gradients, Megatron leaves a token's experts unsorted, and their weights then round differently."""
        with torch.enable_grad():
            return super().routing(*arguments, **options)


class _LinearInFp32(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product_in_fp32(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ inputs


class GroupedExperts(MegatronModule):
    """Each of the two parameters stacks one matrix of every expert on this rank."""

    def __init__(self, count: int, config: TransformerConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        self._groups = pg_collection
        hidden = config.hidden_size
        width = config.moe_ffn_hidden_size
        device = "cpu" if config.use_cpu_initialization else "cuda"
        empty = partial(torch.empty, dtype=config.params_dtype, device=device)
        self.linear_fc1 = torch.nn.Parameter(empty(count, 2 * width, hidden))
        self.linear_fc2 = torch.nn.Parameter(empty(count, hidden, width))
        # Without TP and EP, the ranks with copies of an expert are those with copies of everything else.
        is_like_dense = config.tensor_model_parallel_size == config.expert_model_parallel_size == 1
        for parameter in self.parameters():
            parameter.allreduce = is_like_dense

    def forward(self, rows: Tensor, counts: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        gated = swiglu(grouped_linear(rows, self.linear_fc1, counts), probabilities)
        return grouped_linear(gated, self.linear_fc2, counts), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        """A checkpoint has the same pieces as Megatron's own experts write: a matrix, or a gate's half of one."""
        entries = {}
        for name, halves in ("linear_fc1", 2), ("linear_fc2", 1):
            stack = getattr(self, name)
            entries[prefix + name] = ShardedTensorFactory(
                f"{prefix}experts.{name}.weight",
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
        first = self._groups.ep.rank() * len(stack)
        for expert, matrix in enumerate(stack.detach(), first):
            for half, piece in enumerate(matrix.chunk(halves)):
                offsets = *outer_offsets, (axis, expert, self.config.num_moe_experts), (axis + 1, half, halves)
                yield ShardedTensor.from_rank_offsets(
                    key, piece, *offsets, replica_id=replica, prepend_axis_num=axis + 1
                )


def _stacked(pieces: list[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat(pieces).view(shape)
