"""Multi-head latent attention over a pack.

Megatron's own, without Transformer Engine, never sums the gradient of the shared rotated key over TP.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megaflow.engines.megatron.kernels.rope import Rotation, rotate
from megaflow.engines.megatron.layers.norm import RMSNorm
from megaflow.engines.megatron.layers.parallel import column_linear, row_linear
from megaflow.engines.megatron.pack_layout import PackLayout
from megaflow.models.spec import ModelSpec


class LatentAttention(MegatronModule):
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
