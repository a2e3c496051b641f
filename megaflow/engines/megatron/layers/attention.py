"""Grouped-query attention over a pack, in Megatron's layer."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from megaflow.engines.megatron.kernels.qkv import HeadNorms, split_heads
from megaflow.engines.megatron.kernels.rope import Rotation, rotate
from megaflow.engines.megatron.layers.parallel import checkpoint_entry, divided_parameter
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
