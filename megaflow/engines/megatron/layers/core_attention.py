"""Attention over a pack, in the place of `core_attention` in Megatron's layer."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megaflow.engines.megatron.kernels.rope import Rotation, rotate
from megaflow.engines.megatron.layers.parallel import checkpoint_entry, divided_parameter
from megaflow.engines.megatron.pack_layout import PackLayout
from megaflow.models.spec import ModelSpec


class PackedAttention(torch.nn.Module):
    """Applies RoPE itself, since positions restart within a pack. Tensors are [tokens, heads, head size]."""

    def __init__(self, spec: ModelSpec, config: TransformerConfig, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer = spec.layer_specs[layer_number - 1]
        self._scale = spec.softmax_scale or spec.head_size**-0.5
        self.sinks = divided_parameter(config, spec.heads) if spec.has_sinks else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> Tensor:
        rotation = packed_seq_params.rotations[self._layer.rope]
        attend = packed_seq_params.attentions[self._layer.window]
        context = packed_seq_params.context
        query = context.to_heads(_rotate_first_channels(query, rotation))
        key = context.to_heads(_rotate_first_channels(key, rotation))
        value = context.to_heads(value)
        sinks = None if self.sinks is None else self.sinks[context.own(len(self.sinks))]
        return context.to_tokens(attend(query, key, value, self._scale, sinks))

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        key = f"{prefix}sinks"
        return {} if self.sinks is None else {key: checkpoint_entry(key, self.sinks, sharded_offsets)}


def _rotate_first_channels(heads: Tensor, rotation: Rotation) -> Tensor:
    rotated = 2 * rotation.cos.shape[-1]
    if rotated == heads.shape[-1]:
        return rotate(heads, rotation)
    first, others = heads.split([rotated, heads.shape[-1] - rotated], -1)
    return torch.cat([rotate(first, rotation), others], -1)
