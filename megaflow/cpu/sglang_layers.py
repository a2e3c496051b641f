"""RoPE and the RMS norm for SGLang on a CPU, in fewer operations than its own take.

A decode step's tensors are small, so its time goes by the number of operations and not by their size.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from megaflow.cpu.fused import inverse_rms

_KEPT_ROTATIONS = 2  # a model may have one RoPE for its windows and another for full attention


def rotate_together(
    rope: Any,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    offsets: Tensor | None = None,
    fused_set_kv_buffer_arg: None = None,
) -> tuple[Tensor, Tensor]:
    """Apply RoPE to queries and keys at once. They are [tokens, heads, head size], or have the last two flattened."""
    assert fused_set_kv_buffer_arg is None, "only a GPU's kernel also fills the cache"
    if offsets is not None:
        positions = positions + offsets
    cos, sin = _rotation(rope, tuple(positions.flatten().tolist()))
    both = torch.cat([query, key], 1)
    turning = both.view(cos.shape[0], -1, rope.head_size)[..., : rope.rotary_dim]
    if rope.is_neox_style:
        partners = turning.roll(rope.rotary_dim // 2, -1)
    else:
        partners = torch.stack([turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    turning.mul_(cos).addcmul_(partners, sin)
    queries, keys = both.tensor_split([query.shape[1]], 1)
    return queries, keys


@lru_cache(_KEPT_ROTATIONS)
def _rotation(rope: Any, positions: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the factors of each channel and of its partner, which all the layers of a pass have in common."""
    cos, sin = rope.cos_sin_cache[torch.tensor(positions, dtype=torch.long), None].chunk(2, -1)
    axis = -2 if rope.is_neox_style else -1  # a partner is in the other half of the channels, or else a neighbour
    return torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2)


def add_and_norm(
    original: Callable[..., Any],
    norm: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    quant_linear: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Norm the sum of a layer's output and the residual, and return both. Other uses are left to SGLang."""
    has_options = norm.override_orig_dtype or norm.variance_size_override or post_residual_addition is not None
    if residual is None or x.dtype != torch.float32 or has_options:
        return original(norm, x, residual, post_residual_addition, quant_linear)
    total = x + residual
    return (total * inverse_rms(total, norm.variance_epsilon)).mul_(norm.weight), total
