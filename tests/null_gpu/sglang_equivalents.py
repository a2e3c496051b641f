"""Plain PyTorch for SGLang's and FlashInfer's kernels. Each takes its kernel's arguments as CPU tensors, works in fp32,
and writes where the kernel writes."""

import functools
import itertools
import math

import torch
from torch.nn import functional

from .equivalents import window_bias

_ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def _normalised(values, weight, eps, offset=0):
    return functional.rms_norm(values.float(), weight.shape, offset + weight.float(), eps)


def _norm(out, values, weight, eps, pdl=False, *, offset=0):
    out.copy_(_normalised(values, weight, eps, offset))


def _add_and_norm(values, residual, weight, eps, pdl=False, *, offset=0):
    total = values.float() + residual.float()
    residual.copy_(total)
    values.copy_(_normalised(total, weight, eps, offset))


def _norm_queries_and_keys(query, key, query_weight, key_weight, eps):
    _norm(query, query, query_weight, eps)
    _norm(key, key, key_weight, eps)


def _gated_activation(both, out, name):
    gate, up = both.float().chunk(2, -1)
    out.copy_(_ACTIVATIONS[name](gate) * up)


def _rope(query, key, cos_and_sin, positions, *, is_neox):
    cos, sin = cos_and_sin[positions.long(), None].float().chunk(2, -1)
    half = cos.shape[-1]
    first = slice(0, half) if is_neox else slice(0, 2 * half, 2)
    second = slice(half, 2 * half) if is_neox else slice(1, 2 * half, 2)
    for heads in query, key:
        turned = torch.complex(heads[..., first].float(), heads[..., second].float()) * torch.complex(cos, sin)
        heads[..., first] = turned.real
        heads[..., second] = turned.imag


def _store(key, value, keys, values, places, *limits):
    keys[places.long()] = key.flatten(1)
    values[places.long()] = value.flatten(1)


def _rope_and_store(query, key, value, keys, values, cos_and_sin, positions, places, *, is_neox):
    _rope(query, key, cos_and_sin, positions, is_neox=is_neox)
    _store(key, value, keys, values, places)


def _store_latents(cache, places, latent, rotated, *options):
    cache[places.long()] = torch.cat([latent, rotated], -1)


def _last_positions(out, lengths):
    out.copy_((lengths - 1).clamp(min=0))


def _route_by_groups(logits, bias, groups, kept_groups, chosen, scale, weights, experts, pdl, replayed):
    scores = logits.float().sigmoid()
    by_group = (scores + bias.float()).unflatten(-1, (groups, -1))
    best_groups = by_group.topk(2).values.sum(-1).topk(kept_groups).indices
    is_kept = torch.zeros(by_group.shape[:2], dtype=torch.bool).scatter(1, best_groups, True)
    best = by_group.masked_fill(~is_kept[..., None], -math.inf).flatten(1).topk(chosen).indices
    experts.copy_(best)
    weights.copy_(scale * functional.normalize(scores.gather(1, best), p=1))


def product_of_experts(A, B, bias, C, topk_weights, topk_ids, mul_routed_weight, top_k, **tuning):
    """Row i of C is the product of row i // top_k of A with expert i of `topk_ids`. Another rank's expert is -1."""
    experts = topk_ids.flatten()
    rows = A.float().repeat_interleave(top_k, 0)
    results = torch.zeros(len(experts), B.shape[1])
    for expert in set(experts.tolist()) - {-1}:
        own = (experts == expert).nonzero()[:, 0]
        results[own] = functional.linear(rows[own], B[expert].float(), None if bias is None else bias[expert].float())
    if mul_routed_weight:
        results *= topk_weights.reshape(-1, 1)
    C.view(-1, C.shape[-1])[: len(results)] = results


def sum_of_experts(nothing, input, output, routed_scaling_factor):
    output.copy_(input.float().sum(1) * routed_scaling_factor)


def _sum_of_experts_in_triton(results, *strides_and_output, routed_scaling_factor, **sizes):
    sum_of_experts(None, results, strides_and_output[results.ndim], routed_scaling_factor)


def _row_log_sum_exp(logits, largest, rest, *strides, **tuning):
    largest.copy_(logits.amax(1))
    rest.copy_((logits.float() - largest[:, None]).logsumexp(1))


def _join_keys(keys, own, rotated, *sizes, **tuning):
    keys.copy_(torch.cat([own, rotated.expand(-1, own.shape[1], -1)], -1))


def _product(left, right, out, bias, *sizes, **tuning):
    out.copy_(left.float() @ right.float() + (bias if torch.is_tensor(bias) else 0))


def _sample(probs, samples, valid, rows, top_ks, top_k, top_ps, top_p, deterministic, seeds, seed, offsets, offset):
    ordered, tokens = probs.sort(descending=True)
    is_kept = torch.arange(probs.shape[1]) < (top_k if top_ks is None else top_ks[:, None])
    is_kept = is_kept & (ordered.cumsum(1) - ordered < (top_p if top_ps is None else top_ps[:, None]))
    generator = torch.Generator().manual_seed(hash((seed, offset)))
    samples.copy_(tokens.gather(1, (ordered * is_kept).multinomial(1, generator=generator))[:, 0])
    valid.fill_(True)


def attention(outputs, *, q, k, v, q_v, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, sinks, **options):
    """FlashAttention-3, over packed queries and either a paged cache or packed keys."""
    output, log_sum_exp, *_ = outputs
    right = 0 if options["is_causal"] else options["window_size_right"]
    for sequence, bounds in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        queries = slice(*bounds)
        if page_table is None:
            key, value = (each[cu_seqlens_k[sequence] : cu_seqlens_k[sequence + 1]] for each in (k, v))
        else:
            length = int(seqused_k[sequence])
            pages = page_table[sequence, : math.ceil(length / k.shape[1])].long()
            key, value = (each[pages].flatten(0, 1)[:length] for each in (k, v))
        sharing = q.shape[1] // key.shape[1]
        key = key.float().repeat_interleave(sharing, 1)
        value = value.float().repeat_interleave(sharing, 1)
        scores = torch.einsum("qhc,khc->hqk", q[queries].float(), key)
        if q_v is not None:  # latent attention, whose values are also a part of its keys
            scores += torch.einsum("qhc,khc->hqk", q_v[queries].float(), value)
        scores = scores * options["softmax_scale"] + window_bias(*scores.shape[1:], options["window_size_left"], right)
        total = scores.logsumexp(-1)
        if sinks is not None:
            total = total.logaddexp(sinks.float()[:, None])
        output[queries] = torch.einsum("hqk,khc->qhc", (scores - total[..., None]).exp(), value)
        log_sum_exp[:, queries] = total


OF_FLASHINFER = {
    "rmsnorm": _norm,
    "fused_add_rmsnorm": _add_and_norm,
    "gemma_rmsnorm": functools.partial(_norm, offset=1),
    "gemma_fused_add_rmsnorm": functools.partial(_add_and_norm, offset=1),
    "NoAuxTc": _route_by_groups,
    "top_k_top_p_sampling_from_probs": _sample,
}
# The interpreter would take too long over these, which have a program for each row or tile.
OF_TRITON = {
    "_row_logsumexp_kernel": _row_log_sum_exp,
    "_moe_sum_reduce_kernel": _sum_of_experts_in_triton,
    "concat_and_cast_mha_k_kernel": _join_keys,
    "matmul_kernel_persistent": _product,
    "bmm_kernel_persistent": _product,
    "_log_softmax_kernel": lambda logits, out, *sizes, **tuning: out.copy_(logits.float().log_softmax(1)),
    "mean_kernel": lambda values, out, *sizes: out.copy_(values.float().mean(1).view(out.shape)),
    "_rms_norm_kernel": lambda values, weight, out, *rest, **tuning: _norm(out, values, weight, eps=rest[-1]),
}
_OF_SGLANG = {
    "rmsnorm": lambda values, weight, out, eps: _norm(out, values, weight, eps),
    "fused_add_rmsnorm": _add_and_norm,
    "qknorm": _norm_queries_and_keys,
    "run_activation": _gated_activation,
    "run_activation_filtered": lambda both, out, experts, step, name: _gated_activation(both, out, name),
    "store_cache": _store,
    "set_mla_kv_buffer": _store_latents,
    "dsv3_fused_a_gemm": lambda left, right, out: out.copy_(left.float() @ right.float()),
    "clamp_position": _last_positions,
}


def of_sglang_module(name, *template_arguments):
    """Returns the equivalents of one of SGLang's modules of kernels, by their functions' names."""
    if name != "fused_rope":
        return _OF_SGLANG
    is_neox = template_arguments[0] == "true"
    return {
        "run_rope": functools.partial(_rope, is_neox=is_neox),
        "run_rope_store": functools.partial(_rope_and_store, is_neox=is_neox),
    }
