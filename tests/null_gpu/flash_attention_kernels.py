"""FlashAttention-4's own Python checks the arguments, chooses its kernels and allocates. Plain PyTorch then computes.

Its kernels are never loaded, since the CuTe DSL's runtime needs a real driver. When counting, they are compiled.
"""

import functools
import inspect
import itertools
import math

import torch

from .counters import is_counting
from .device import current_stream, driver, on_host, rehearsing
from .equivalents import window_bias

variants = set()  # of kernels, for each of which a process on a GPU has to compile or load one
# What the equivalents compute. Any other argument has to keep its default.
_COMPUTED = {"q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "softmax_scale", "causal"}
_COMPUTED |= {"window_size_left", "window_size_right", "learnable_sink", "return_lse", "deterministic"}
_COMPUTED |= {"out", "dout", "lse", "dlse"}


def install(interface):
    for name, function in vars(interface).items():
        if inspect.isfunction(function) and hasattr(function, "compile_cache"):
            function.compile_cache = _Kernels(name, function.compile_cache)
    if not is_counting():
        interface._flash_attn_fwd = _computing(interface._flash_attn_fwd, _forward)
        interface._flash_attn_bwd = _computing(interface._flash_attn_bwd, _backward)


class _Kernels:
    """Takes the place of a cache of compiled kernels. Each that it gives out is one launch."""

    def __init__(self, name, real):
        self._name = name
        self._real = real

    def __contains__(self, key):
        variants.add((self._name, key))
        return not is_counting() or key in self._real

    def __setitem__(self, key, compiled):
        self._real[key] = compiled
        # The backward pass calls what it has just compiled, and does not ask for it again.
        compiled.__class__ = type("Unloaded", (type(compiled),), {"__call__": _launch})

    def __getitem__(self, key):
        return _launch

    def get(self, key):
        return _launch if key in self else None


def _launch(*arguments):
    driver.launch(current_stream())


def _computing(real, equivalent):
    signature = inspect.signature(real)

    @functools.wraps(real)
    def compute(*args, **kwargs):
        with rehearsing():
            outputs = real(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        for name in given.keys() - _COMPUTED:
            if torch.is_tensor(given[name]) or (given[name] and given[name] != signature.parameters[name].default):
                raise NotImplementedError(f"the null GPU's FlashAttention-4 does not take {name}")
        equivalent(*on_host(outputs), call=_Call({name: on_host(value) for name, value in given.items()}))
        return outputs

    return compute


class _Call:
    """A call's arguments. Tensors are [heads, tokens, head size] in fp32, with keys for each head of queries."""

    def __init__(self, given):
        self.given = given
        self.sharing = given["q"].shape[1] // given["k"].shape[1]
        self.scale = given["softmax_scale"] or given["q"].shape[-1] ** -0.5
        self.query = _by_head(given["q"])
        self.key = _by_head(given["k"]).repeat_interleave(self.sharing, 0)
        self.value = _by_head(given["v"]).repeat_interleave(self.sharing, 0)
        sinks = given["learnable_sink"]
        self.sinks = torch.tensor(-math.inf) if sinks is None else sinks.float()[:, None]

    def sequences(self):
        """Yields the index of each sequence's queries, that of its keys, and its logits."""
        given = self.given
        right = 0 if given["causal"] else given["window_size_right"]
        bounds = [itertools.pairwise(given[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k")]
        for query_bounds, key_bounds in zip(*bounds, strict=True):
            queries = slice(*query_bounds)
            keys = slice(*key_bounds)
            logits = self.query[:, queries] @ self.key[:, keys].mT * self.scale
            if logits.shape[1] > given["max_seqlen_q"] or logits.shape[2] > given["max_seqlen_k"]:
                raise ValueError("a sequence is longer than FlashAttention-4 was told")
            yield queries, keys, logits + window_bias(*logits.shape[1:], given["window_size_left"], right)


def _by_head(tensor):
    return tensor.float().transpose(0, 1)


def _forward(out, log_sums, *unused, call):
    out.fill_(math.nan)
    for queries, keys, logits in call.sequences():
        log_sum = logits.logsumexp(-1).logaddexp(call.sinks)
        out[queries] = ((logits - log_sum[..., None]).exp() @ call.value[:, keys]).transpose(0, 1)
        if log_sums is not None:
            log_sums[:, queries] = log_sum


def _backward(query_grad, key_grad, value_grad, sinks_grad=None, *, call):
    """As the kernel does, this starts from the forward pass's rounded outputs and its log-sums."""
    upstream = _by_head(call.given["dout"])
    log_sums = call.given["lse"]
    along = (upstream * _by_head(call.given["out"])).sum(-1)
    if call.given["dlse"] is not None:
        along -= call.given["dlse"]
    grads = [torch.full_like(tensor, math.nan) for tensor in (call.query, call.key, call.value)]
    for queries, keys, logits in call.sequences():
        weights = (logits - log_sums[:, queries, None]).exp()
        logits_grad = weights * (upstream[:, queries] @ call.value[:, keys].mT - along[:, queries, None]) * call.scale
        grads[0][:, queries] = logits_grad @ call.key[:, keys]
        grads[1][:, keys] = logits_grad.mT @ call.query[:, queries]
        grads[2][:, keys] = weights.mT @ upstream[:, queries]
    query_grad.copy_(grads[0].transpose(0, 1))
    key_grad.copy_(grads[1].unflatten(0, (-1, call.sharing)).sum(1).transpose(0, 1))
    value_grad.copy_(grads[2].unflatten(0, (-1, call.sharing)).sum(1).transpose(0, 1))
    if sinks_grad is not None:
        sinks_grad.copy_(-((call.sinks - log_sums).exp() * along).sum(1))
