"""SGLang's gated delta net in plain PyTorch. Its own is written in Triton, and refuses fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, rms_norm, silu, softplus

_CHUNK = 64  # tokens of a prompt that are solved for at once
_L2_EPSILON = 1e-6


def _advance(backend: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    """Return the outputs for a batch's new tokens, and move each request's state past them."""
    pools = backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id)
    slots = backend.forward_metadata.mamba_cache_indices.long()
    log_decay = -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)
    inputs = mixed_qkv, log_decay, b.float().sigmoid()
    if forward_batch.forward_mode.is_decode():
        slots = slots[: len(mixed_qkv)]
        outputs = [_run(layer, pools, slots, *(part[: len(slots), None] for part in inputs))[:, 0]]
    else:
        outputs = []
        start = 0
        for slot, count in zip(slots.split(1), forward_batch.extend_seq_lens_cpu, strict=False):
            outputs.append(_run(layer, pools, slot, *(part[None, start : start + count] for part in inputs))[0])
            start += count
    output = torch.cat(outputs).to(mixed_qkv.dtype)
    # Under DP attention, a batch may be padded to the length of another rank's.
    return pad(output, (0, 0, 0, 0, 0, len(mixed_qkv) - len(output)))[None]


def _run(layer: Any, pools: Any, slots: Tensor, mixed: Tensor, log_decay: Tensor, strength: Tensor) -> Tensor:
    """Advance requests that have equally many new tokens. Inputs and result are by request and then by token."""
    history = pools.conv[0]  # by slot, channel and token
    window = torch.cat([history[slots].to(mixed.dtype), mixed.mT], 2)
    history[slots] = window[..., -history.shape[2] :].to(history.dtype)
    convolved = silu(conv1d(window, layer.conv_weights[:, None], groups=window.shape[1])).mT.float()
    query, key, value = convolved.split([layer.q_dim, layer.k_dim, layer.v_dim], 2)
    query = _unit_heads(query, layer) * layer.head_k_dim**-0.5
    by_token = query, _unit_heads(key, layer), value.unflatten(2, (layer.num_v_heads, -1)), log_decay, strength

    state = pools.temporal[slots].float()  # by request, head, value channel and key channel
    outputs = []
    for chunk in zip(*(part.transpose(1, 2).split(_CHUNK, 2) for part in by_token), strict=True):
        outputs.append(_delta_rule(state, *chunk))
    pools.temporal[slots] = state.to(pools.temporal.dtype)
    return torch.cat(outputs, 2).transpose(1, 2)


def _unit_heads(channels: Tensor, layer: Any) -> Tensor:
    """Scale each key head to length 1, and repeat it for the value heads that share it."""
    heads = channels.unflatten(2, (layer.num_k_heads, -1))
    heads = heads * (heads.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()
    return heads.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 2)


def _delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
) -> Tensor:
    """Return a chunk's outputs, and update `state` in place. Tensors are by request, head and token.

    Each token writes the difference between its value and what the state recalls for its key. That depends on the
    earlier tokens' writes, so all of them together solve a triangular system.
    """
    total = log_decay.cumsum(-1)[..., None]
    since_start = total.exp()
    between = (total - total.mT).tril().exp().tril()
    strength = strength[..., None]
    writes = strength * (value - since_start * (key @ state.mT))
    if key.shape[2] > 1:
        overlaps = strength * between * (key @ key.mT)
        writes = torch.linalg.solve_triangular(overlaps, writes, upper=False, unitriangular=True)
    output = since_start * (query @ state.mT) + (between * (query @ key.mT)) @ writes
    state.mul_(since_start[:, :, -1:])
    state.flatten(0, 1).baddbmm_((writes * between[:, :, -1, :, None]).mT.flatten(0, 1), key.flatten(0, 1))
    return output


def _gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    normed = rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)
    return (normed * silu(gate.float())).to(x.dtype)


def _times_sigmoid(x: Tensor, gate: Tensor, **_: Any) -> Tensor:
    return x * gate.sigmoid().reshape(x.shape)


def _add_gated(x: Tensor, gate: Tensor, shared: Tensor, output: Tensor) -> None:
    """Add the shared expert's result to that of the routed ones."""
    output.add_((x @ gate).sigmoid()[:, None] * shared)


def _split_in_order(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    """Separate Qwen3.5's projections, which follow one another."""
    qkv, gate = qkvz.tensor_split([2 * key_heads * key_size + value_heads * value_size], 1)
    return qkv, gate.unflatten(1, (value_heads, value_size)), *ba.chunk(2, 1)


def _split_by_key_head(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    """Separate Qwen3-Next's projections, which are grouped by key head."""
    values = value_heads // key_heads * value_size
    parts = qkvz.unflatten(1, (key_heads, -1)).split([key_size, key_size, values, values], 2)
    qkvz = torch.cat([part.flatten(1) for part in parts], 1)
    ba = torch.cat([part.flatten(1) for part in ba.unflatten(1, (key_heads, -1)).chunk(2, 2)], 1)
    return _split_in_order(qkvz, ba, key_heads, value_heads, key_size, value_size)


# By their targets below `sglang`.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "srt.layers.attention.linear.gdn_backend.GDNAttnBackend.forward_extend": _advance,
    "srt.layers.attention.linear.gdn_backend.GDNAttnBackend.forward_decode": _advance,
    "kernels.ops.attention.fla.layernorm_gated.RMSNorm.forward": _gated_norm,
    "kernels.ops.attention.fla.fused_norm_gate.FusedRMSNormGated.forward": _gated_norm,
    "kernels.ops.elementwise.elementwise.fused_sigmoid_mul": _times_sigmoid,
    "kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add": _add_gated,
    "kernels.ops.attention.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat_contiguous": _split_in_order,
    "kernels.ops.attention.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat": _split_by_key_head,
}
