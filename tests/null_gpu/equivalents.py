"""Plain PyTorch for the operators that have no CPU kernel, or one that takes less than CUDA's.

Each takes its operator's arguments as CPU tensors, works in fp32, and returns the leading outputs. The caller rounds
them into the tensors that the real operator allocated.
"""

import itertools
import math

import torch

aten = torch.ops.aten


def _product(operator):
    """Wraps a matrix product so that it also takes `out_dtype`, which follows its tensors."""

    def multiply(*args, out=None, **factors):
        return operator(*(arg.float() if arg.itemsize < 4 else arg for arg in args if torch.is_tensor(arg)), **factors)

    return multiply


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    """What lies past the last offset is undefined on a GPU, so here it is NaN."""
    left = left.float()
    right = right.float()
    if offs is None:
        return left @ right
    groups = [slice(*bounds) for bounds in itertools.pairwise([0, *offs.tolist()])]
    if left.ndim == right.ndim == 2:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result = left.new_full((left.shape[-2], right.shape[-1]), math.nan)
    for index, group in enumerate(groups):
        if left.ndim == 2:
            result[group] = left[group] @ right[index]
        else:
            result[:, group] = left[index] @ right[:, group]
    return result


def _softmax(operator):
    def normalise(logits, dim, half_to_float, out=None):
        return operator(logits.float() if half_to_float else logits, dim, False)

    return normalise


def _softmax_backward(operator):
    def differentiate(grad, output, dim, input_dtype, **out):
        return operator(grad, output, dim, grad.dtype)

    return differentiate


def _rms_norm(values, shape, weight, eps):
    values = values.float()
    mean_square = values.square().mean(list(range(-len(shape), 0)), keepdim=True)
    inverse_rms = (mean_square + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return values * inverse_rms * (1 if weight is None else weight.float()), inverse_rms


def _rms_norm_backward(grad, values, shape, inverse_rms, weight, wanted):
    normalised = values.float() * inverse_rms
    scaled = grad.float() * (1 if weight is None else weight.float())
    along = (scaled * normalised).mean(list(range(-len(shape), 0)), keepdim=True)
    return (scaled - normalised * along) * inverse_rms, (grad.float() * normalised).reshape(-1, *shape).sum(0)


class _Attention:
    """Attention over fp32 tensors of [..., heads, tokens, head size], where query heads may share a key head."""

    def __init__(self, query, key, value, bias, scale):
        self._sharing = query.shape[-3] // key.shape[-3]
        self._scale = query.shape[-1] ** -0.5 if scale is None else scale
        self._query = query.float()
        self._key = key.float().repeat_interleave(self._sharing, -3)
        self._value = value.float().repeat_interleave(self._sharing, -3)
        scores = self._query @ self._key.mT * self._scale + bias
        self.log_sum_exp = scores.logsumexp(-1)
        self._weights = scores.softmax(-1).masked_fill(self.log_sum_exp[..., None] == -math.inf, 0)
        self.output = self._weights @ self._value

    def gradients(self, grad):
        grad = grad.float()
        grad_scores = self._weights * (grad @ self._value.mT - (grad * self.output).sum(-1, keepdim=True)) * self._scale
        grad_key = (grad_scores.mT @ self._query).unflatten(-3, (-1, self._sharing)).sum(-3)
        grad_value = (self._weights.mT @ grad).unflatten(-3, (-1, self._sharing)).sum(-3)
        return grad_scores @ self._key, grad_key, grad_value


def window_bias(queries, keys, left, right):
    """FlashAttention aligns the last query with the last key. A side that is None or negative is open."""
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    bias = torch.zeros(queries, keys)
    if left is not None and left >= 0:
        bias[ahead < -left] = -math.inf
    if right is not None and right >= 0:
        bias[ahead > right] = -math.inf
    return bias


def _flash_sequences(query, key, value, query_bounds, key_bounds, max_q, max_k, dropout, is_causal, **options):
    """Yields the index of each sequence's queries, that of its keys, and its attention."""
    scale = options.pop("scale", None)
    left = options.pop("window_size_left", None)
    right = options.pop("window_size_right", None)
    if dropout or any(option is not None for option in options.values()):
        raise NotImplementedError(f"the null GPU's FlashAttention takes neither dropout nor {list(options)}")
    if query_bounds is None:
        query_places = key_places = range(len(query))
    else:
        query_places = [slice(*bounds) for bounds in itertools.pairwise(query_bounds.tolist())]
        key_places = [slice(*bounds) for bounds in itertools.pairwise(key_bounds.tolist())]
    for queries, keys in zip(query_places, key_places, strict=True):
        if len(query[queries]) > max_q or len(key[keys]) > max_k:
            raise ValueError("a sequence is longer than FlashAttention was told, so a GPU would skip its end")
        bias = window_bias(len(query[queries]), len(key[keys]), left, 0 if is_causal else right)
        by_head = [tensor.transpose(0, 1) for tensor in (query[queries], key[keys], value[keys])]
        yield queries, keys, _Attention(*by_head, bias, scale)


def _flash_forward(query, key, value, query_bounds, key_bounds, max_q, max_k, dropout, is_causal, debug, **options):
    output = torch.full(query.shape, math.nan)
    log_sum_exp = torch.full(query.shape[:-1], math.nan)
    sequences = _flash_sequences(
        query, key, value, query_bounds, key_bounds, max_q, max_k, dropout, is_causal, **options
    )
    for queries, _, attention in sequences:
        output[queries] = attention.output.transpose(0, 1)
        log_sum_exp[queries] = attention.log_sum_exp.T
    return output, log_sum_exp.mT


def _flash_backward(grad, query, key, value, output, log_sum_exp, *layout_and_random_state, **options):
    grads = [torch.full(tensor.shape, math.nan) for tensor in (query, key, value)]
    for queries, keys, attention in _flash_sequences(query, key, value, *layout_and_random_state[:-2], **options):
        parts = attention.gradients(grad[queries].transpose(0, 1))
        for whole, place, part in zip(grads, (queries, keys, keys), parts, strict=True):
            whole[place] = part.transpose(0, 1)
    return grads


def _efficient_attention(query, key, value, bias, dropout, is_causal, scale):
    if dropout:
        raise NotImplementedError("the null GPU's attention takes no dropout")
    future = torch.full((query.shape[-2], key.shape[-2]), -math.inf).triu(1) if is_causal else 0
    return _Attention(query, key, value, future + (0 if bias is None else bias), scale)


def _efficient_forward(query, key, value, bias, keeps_log_sum_exp, dropout=0.0, is_causal=False, *, scale=None):
    return [_efficient_attention(query, key, value, bias, dropout, is_causal, scale).output]


def _efficient_backward(
    grad, query, key, value, bias, output, log_sum_exp, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    if wanted[3]:
        raise NotImplementedError("the null GPU's attention has no gradient for its mask")
    return _efficient_attention(query, key, value, bias, dropout, is_causal, scale).gradients(grad)


def _histc(values, *args, out=None):
    return aten.histc(values.double(), *args)


# By operator, for all of its overloads.
EQUIVALENTS = {
    "mm": _product(aten.mm.default),
    "bmm": _product(aten.bmm.default),
    "addmm": _product(aten.addmm.default),
    "baddbmm": _product(aten.baddbmm.default),
    "_grouped_mm": _grouped_mm,
    "_softmax": _softmax(aten._softmax.default),
    "_log_softmax": _softmax(aten._log_softmax.default),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data.default),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data.default),
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "histc": _histc,
}
