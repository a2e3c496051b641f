"""Grouped-query attention and multi-head latent attention over a pack, as Megatron's layers."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megaflow.engines.megatron.kernels.qkv import HeadNorms, split_heads
from megaflow.engines.megatron.kernels.rope import Rotation, rotate
from megaflow.engines.megatron.layers.norm import RMSNorm
from megaflow.engines.megatron.layers.parallel import checkpoint_entry, column_linear, divided_parameter, row_linear
from megaflow.engines.megatron.pack_layout import PackLayout
from megaflow.models.spec import ModelSpec


class FusedSelfAttention(SelfAttention):
    """Goes from the projection to rotated heads in one kernel, where Megatron's own takes a pass for each step."""

    def forward(self, hidden: Tensor, packed_seq_params: PackLayout, **options: Any) -> Any:
        rotation = self.core_attention.rotation(packed_seq_params)
        size = self.hidden_size_per_attention_head
        if self._needs_megatrons_steps() or 2 * rotation.cos.shape[-1] < size:
            return super().forward(hidden, packed_seq_params=packed_seq_params, **options)
        norms = None
        if self.config.qk_layernorm:
            norms = HeadNorms(self.q_layernorm.gain(), self.k_layernorm.gain(), self.q_layernorm.eps)
        mixed, _ = self.linear_qkv(hidden)
        by_group = mixed.view(len(mixed), self.num_query_groups_per_partition, -1, size)
        attended = self.core_attention.attend(*split_heads(by_group, rotation, norms), packed_seq_params)
        return self.linear_proj(attended.flatten(1)[:, None])

    def _needs_megatrons_steps(self) -> bool:
        """They gate the output, share a KV head among ranks, and recompute or offload single steps."""
        config = self.config
        shares_heads = config.num_query_groups < config.tensor_model_parallel_size
        saves_memory = self.checkpoint_core_attention or config.fine_grained_activation_offloading
        return config.attention_output_gate or shares_heads or saves_memory


class PackedAttention(torch.nn.Module):
    """Megatron's `core_attention`. It applies RoPE itself, since positions restart within a pack.

    Tensors are [tokens, heads, head size].
    """

    def __init__(self, spec: ModelSpec, config: TransformerConfig, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer = spec.layer_specs[layer_number - 1]
        self._scale = spec.softmax_scale or spec.head_size**-0.5
        self.sinks = divided_parameter(config, spec.heads) if spec.has_sinks else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> Tensor:
        rotation = self.rotation(packed_seq_params)
        query = _rotate_first_channels(query, rotation)
        key = _rotate_first_channels(key, rotation)
        return self.attend(query, key, value, packed_seq_params)

    def rotation(self, layout: PackLayout) -> Rotation:
        return layout.rotations[self._layer.rope]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: PackLayout) -> Tensor:
        """Attend with queries and keys that are rotated already."""
        attend = layout.attentions[self._layer.window]
        context = layout.context
        sinks = None if self.sinks is None else self.sinks[context.own(len(self.sinks))]
        return context.to_tokens(attend(*map(context.to_heads, (query, key, value)), self._scale, sinks))

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        key = f"{prefix}sinks"
        return {} if self.sinks is None else {key: checkpoint_entry(key, self.sinks, sharded_offsets)}


def _rotate_first_channels(heads: Tensor, rotation: Rotation) -> Tensor:
    rotated = 2 * rotation.cos.shape[-1]
    if rotated == heads.shape[-1]:
        return rotate(heads, rotation)
    first, others = heads.split([rotated, heads.shape[-1] - rotated], -1)
    return torch.cat([rotate(first, rotation), others], -1)


class LatentAttention(MegatronModule):
    """Replaces Megatron's, which without Transformer Engine never sums the shared rotated key's gradient over TP."""

    def __init__(self, spec: ModelSpec, config: TransformerConfig, layer_number: int, **_: Any) -> None:
        super().__init__(config)
        assert spec.latent is not None and spec.softmax_scale is not None
        sizes = spec.latent
        self._sizes = sizes
        self._layer = spec.layer_specs[layer_number - 1]
        self._scale = spec.softmax_scale
        self._latent_sizes = [sizes.query_rank or 0, sizes.key_value_rank, sizes.rotated_size]
        # Each rank applies the whole of this to its own tokens.
        to_latents: Any = torch.nn.Linear(spec.hidden, sum(self._latent_sizes), bias=False)
        to_latents.weight.sequence_parallel = config.sequence_parallel  # has Megatron sum its gradient over TP
        self.to_latents = to_latents
        self.query_norm = RMSNorm(config, sizes.query_rank, sizes.norm_eps) if sizes.query_rank else None
        self.key_value_norm = RMSNorm(config, sizes.key_value_rank, sizes.norm_eps)
        self.to_queries = column_linear(config, sizes.query_rank or spec.hidden, spec.query_size)
        self.to_keys_and_values = column_linear(config, sizes.key_value_rank, sizes.expanded_size)
        self.linear_proj = row_linear(config, sizes.value_size, spec.hidden)

    def forward(self, hidden: Tensor, packed_seq_params: PackLayout, **_: Any) -> tuple[Tensor, None]:
        """`hidden` is [tokens, 1, size], or this rank's share of the tokens under sequence parallelism."""
        sizes = self._sizes
        rotation = packed_seq_params.rotations[self._layer.rope]
        context = packed_seq_params.context
        query_latent, key_value_latent, shared_key = self.to_latents(hidden).split(self._latent_sizes, -1)
        queries, _ = self.to_queries(self.query_norm(query_latent) if self.query_norm else hidden)
        keys_and_values, _ = self.to_keys_and_values(self.key_value_norm(key_value_latent))
        plain_query, rotated_query = _by_head(queries, sizes.plain_size, sizes.rotated_size)
        plain_key, value = _by_head(keys_and_values, sizes.plain_size, sizes.value_head_size)
        rotated_key = _rotate_pairs(self._for_all_heads(shared_key), rotation).expand_as(rotated_query)
        query = torch.cat([plain_query, _rotate_pairs(rotated_query, rotation)], -1)
        key = torch.cat([plain_key, rotated_key], -1)

        attend = packed_seq_params.attentions[self._layer.window]
        attended = attend(*map(context.to_heads, (query, key, value)), self._scale)
        return self.linear_proj(context.to_tokens(attended).flatten(1)[:, None])

    def _for_all_heads(self, shared_key: Tensor) -> Tensor:
        """Give every rank all tokens' rotated key. Its gradient is the sum over the ranks' heads."""
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(shared_key.contiguous())
        return tensor_parallel.copy_to_tensor_model_parallel_region(shared_key)


def _by_head(projected: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    return projected.view(len(projected), -1, sum(sizes)).split(list(sizes), -1)


def _rotate_pairs(heads: Tensor, rotation: Rotation) -> Tensor:
    """Rotate neighbouring channels together. Queries and keys come out in one new order, so their products hold."""
    return rotate(heads.unflatten(-1, (-1, 2)).mT.flatten(-2), rotation)
