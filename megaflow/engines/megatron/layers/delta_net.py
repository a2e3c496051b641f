"""The gated delta net over a pack. Megatron's own never hands a state from a prefix to its branches."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.nn.functional import silu, softplus

from megaflow.engines.megatron.context import ContextGroup
from megaflow.engines.megatron.layers.norm import RMSNorm
from megaflow.engines.megatron.layers.parallel import checkpoint_entry, column_linear, divided_parameter, row_linear
from megaflow.engines.megatron.pack_layout import PackLayout
from megaflow.models.spec import ModelSpec

_LENGTH_EPS = 1e-6


class DeltaNet(MegatronModule):
    """Each rank has its share of the heads, for all tokens."""

    def __init__(self, spec: ModelSpec, config: TransformerConfig, **_: Any) -> None:
        super().__init__(config)
        assert spec.delta is not None
        sizes = spec.delta
        self._sizes = sizes
        convolved = [sizes.key_size, sizes.key_size, sizes.value_size]  # query, key and value
        others = [sizes.value_size, sizes.value_heads, sizes.value_heads]  # gate, beta and decay
        self._convolved = [size // config.tensor_model_parallel_size for size in convolved]
        self._others = [size // config.tensor_model_parallel_size for size in others]
        self.in_proj: Any = column_linear(config, spec.hidden, sum(convolved + others))
        self.convolution = divided_parameter(config, sum(convolved), sizes.taps)
        self.dt_bias = divided_parameter(config, sizes.value_heads)
        self.A_log = divided_parameter(config, sizes.value_heads)
        self.gated_norm = RMSNorm(config, sizes.value_head_size, spec.norm_eps)
        self.gated_norm.is_centred = False  # unlike the family's other norms
        self.gated_norm.weight.sum_gradients_across_tp_domain = True  # all heads share it
        self.out_proj = row_linear(config, sizes.value_size, spec.hidden)

    def forward(self, hidden: Tensor, packed_seq_params: PackLayout, **_: Any) -> tuple[Tensor, None]:
        sizes = self._sizes
        recurrence = packed_seq_params.recurrence
        assert recurrence is not None
        context = packed_seq_params.context
        projected, _ = self.in_proj(hidden)
        to_convolve, gate, beta, decay = projected[:, 0].split([sum(self._convolved), *self._others], -1)
        convolved = recurrence.convolve(*self._of_own_heads(to_convolve, context))
        query, key, value = silu(convolved).split([size // context.size for size in self._convolved], -1)
        output = recurrence.delta_rule(
            self._unit_heads(query, sizes.key_head_size**-0.5, hidden.dtype),
            self._unit_heads(key, 1.0, hidden.dtype),
            value.to(hidden.dtype).unflatten(1, (-1, sizes.value_head_size)),
            context.to_heads(-self.A_log.float().exp() * softplus(decay.float() + self.dt_bias)),
            context.to_heads(beta.sigmoid()),
        )
        gated = self.gated_norm(context.to_tokens(output)).flatten(1) * silu(gate)
        return self.out_proj(gated[:, None])

    def _of_own_heads(self, channels: Tensor, context: ContextGroup) -> tuple[Tensor, Tensor]:
        """Return all tokens' channels of the heads that this rank of CP mixes, and the convolution's rows for them."""
        if context.size == 1:
            return channels, self.convolution
        inputs = [context.to_heads(section) for section in channels.split(self._convolved, -1)]
        rows = [section[context.own(len(section))] for section in self.convolution.split(self._convolved)]
        return torch.cat(inputs, -1), torch.cat(rows)

    def _unit_heads(self, channels: Tensor, length: float, dtype: torch.dtype) -> Tensor:
        """Scale each key head to a length, and repeat it for its value heads."""
        heads = channels.unflatten(1, (-1, self._sizes.key_head_size))
        scaled = heads * (length * torch.rsqrt(heads.square().sum(-1, keepdim=True) + _LENGTH_EPS))
        return scaled.to(dtype).repeat_interleave(self._sizes.value_heads // self._sizes.key_heads, 1)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        entries = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        sections = {"in_proj.weight": self._convolved + self._others, "convolution": self._convolved}
        for name in "in_proj.weight", "convolution", "dt_bias", "A_log":
            key = prefix + name
            entries[key] = checkpoint_entry(key, self.get_parameter(name), sharded_offsets, sections.get(name))
        return entries
