"""The kernels of attention over a pack. Tensors are [tokens, heads, head size].

Cost follows the segments' lengths, and not the square of the pack's.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from megaflow.batch import moved
from megaflow.engines.megatron.kernels.copies import Copies
from megaflow.engines.megatron.packing import Segment
from megaflow.models.spec import ModelSpec

# Of queries, keys, values, and optionally the scale of their logits and a sink for each head.
type Attend = Callable[..., Tensor]

_SINK_CHANNELS = 8  # one is used, but FlashAttention takes heads in multiples of this
# FlashAttention-4 compiles other kernels for more sequences than this, and for sequences that all fit one of its tiles.
FA4_FEW_SEQUENCES = 256
_FA4_OVER_A_TILE = 256


class Heads(NamedTuple):
    """The heads that one rank attends with."""

    queries: int
    keys: int
    size: int  # of a query or a key
    value_size: int

    @classmethod
    def of(cls, spec: ModelSpec, tp: int, cp: int) -> "Heads":
        queries = spec.heads // (tp * cp)
        if spec.latent:
            size = spec.latent.plain_size + spec.latent.rotated_size
            return cls(queries, queries, size, spec.latent.value_head_size)
        keys = max(spec.kv_heads // tp, 1)
        return cls(queries, keys // math.gcd(keys, cp), spec.head_size, spec.head_size)


def over(
    segments: list[Segment],
    dtype: torch.dtype,
    device: torch.device,
    window: int | None = None,
    has_sink: bool = False,
    fa4_heads: Heads | None = None,
) -> Attend:
    """Return the attention for a pack of these segments. With `fa4_heads`, it is FlashAttention-4 for those heads."""
    longest = max(len(segment.path) for segment in segments)
    if window is not None and window >= longest:
        window = None
    if fa4_heads is None:
        return Padded(_pytorch_kernel(segments, dtype, device, window, has_sink))
    if window is not None:
        return FlashAttention4(list(_within_window(segments, window, longest=None)), device, window)
    if prefixes := _worth_a_call(shared_prefixes(segments), segments, fa4_heads):
        return PrefixesApart(segments, prefixes, device)
    return FlashAttention4(segments, device)


def _pytorch_kernel(
    segments: list[Segment], dtype: torch.dtype, device: torch.device, window: int | None, has_sink: bool
) -> Attend:
    """A sink is one more token after the pack, which all see."""
    # FlashAttention-2's window would hide the sink.
    has_flash = device.type == "cuda" and dtype != torch.float32 and not (window and has_sink)
    if window is not None:
        segments = list(_within_window(segments, window, longest=None if has_flash else max(window // 2, 1)))
    if has_sink:
        sink = np.array([sum(segment.length for segment in segments)])
        segments = [Segment(np.r_[sink, segment.path], segment.length) for segment in segments] + [Segment(sink, 1)]
    return (
        VariableLength(segments, device, window) if has_flash else Bucketed(segments, dtype, device, window, has_sink)
    )


def _within_window(segments: list[Segment], window: int, longest: int | None) -> Iterator[Segment]:
    """Cut the segments to `longest`, and their prefixes to what their first token sees."""
    for segment in segments:
        step = longest or segment.length
        for start in range(segment.prefix_length, len(segment.path), step):
            stop = min(start + step, len(segment.path))
            yield Segment(segment.path[max(start - window + 1, 0) : stop], stop - start)


@dataclass(frozen=True)
class Padded:
    """Adapts a kernel that has no sinks, and takes one size of head."""

    kernel: Attend

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        tokens, _, value_size = value.shape
        scale = scale or query.shape[-1] ** -0.5
        size = max(query.shape[-1], value_size)
        if sinks is not None:
            # Add a token with no value. A further channel makes its logit each head's sink, in any kernel.
            size += _SINK_CHANNELS
            query, key, value = (pad(heads, (0, size - heads.shape[-1], 0, 0, 0, 1)) for heads in (query, key, value))
            query[:, :, -1] = sinks
            key[-1, :, -1] = 1 / scale
        elif query.shape[-1] == value_size:
            return self.kernel(query, key, value, scale)
        elif value_size < size:
            value = pad(value, (0, size - value_size))
        else:
            query, key = (pad(heads, (0, size - heads.shape[-1])) for heads in (query, key))
        return self.kernel(query, key, value, scale)[:tokens, :, :value_size]


class VariableLength:
    """One call of FlashAttention-2. With more keys than queries, its causal mask is aligned to the last of both."""

    def __init__(self, segments: list[Segment], device: torch.device, window: int | None = None) -> None:
        self.window_size = -1 if window is None else window - 1, 0
        queries = [segment.length for segment in segments]
        keys = [len(segment.path) for segment in segments]
        self.bounds = [_bounds(lengths, device) for lengths in (queries, keys)]
        self.longest = max(queries), max(keys)
        self.keys: Copies | None = None
        if keys != queries:
            self.keys = Copies.of(_joined([segment.path for segment in segments], device), sum(queries))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
        if self.keys is not None:
            key = self.keys.spread(key)
            value = self.keys.spread(value)
        query_bounds, key_bounds = self.bounds
        options: dict[str, Any] = {"scale": scale, "window_size": self.window_size, "enable_gqa": True}
        out = varlen_attn(query, key, value, query_bounds, key_bounds, *self.longest, **options)
        assert isinstance(out, Tensor)
        return out


class FlashAttention4:
    """One call of FlashAttention-4, which takes FlashAttention-2's layout. It has sinks, and values of any size."""

    def __init__(self, segments: list[Segment], device: torch.device, window: int | None = None) -> None:
        self._layout = VariableLength(segments, device, window)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        return self.with_log_sums(query, key, value, scale, sinks)[0]

    def with_log_sums(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        layout = self._layout
        if layout.keys is not None:
            key = layout.keys.spread(key)
            value = layout.keys.spread(value)
        if sinks is not None:
            sinks = sinks.to(query.dtype)
        options = {"softmax_scale": scale, "causal": True, "window_size": layout.window_size, "learnable_sink": sinks}
        return _call_fa4(query, key, value, layout.bounds, layout.longest, **options)


class SharedPrefix(NamedTuple):
    """The segments from `start` to `stop` all begin with the same `length` tokens, which are none of their own."""

    start: int
    stop: int
    length: int


def shared_prefixes(segments: list[Segment]) -> list[SharedPrefix]:
    """Group neighbours whose prefixes are within a factor of two. Being depth first, they share the shortest."""
    prefixes = []
    start = 0
    for _, group in itertools.groupby((segment.prefix_length for segment in segments), int.bit_length):
        lengths = list(group)
        if len(lengths) > 1 and min(lengths):
            prefixes.append(SharedPrefix(start, start + len(lengths), min(lengths)))
        start += len(lengths)
    return prefixes


def _worth_a_call(prefixes: list[SharedPrefix], segments: list[Segment], heads: Heads) -> list[SharedPrefix]:
    """Keep those for which `PrefixesApart` holds less for the backward pass than copies of their keys and values.

    It holds a branch's queries once more and its outputs twice more, and the whole pack's outputs once more.
    """
    savings = {}
    for prefix in prefixes:
        copies = (prefix.stop - prefix.start - 1) * prefix.length * heads.keys * (heads.size + heads.value_size)
        tokens = sum(segment.length for segment in segments[prefix.start : prefix.stop])
        added = tokens * heads.queries * (heads.size + 2 * heads.value_size)
        if copies > added:
            savings[prefix] = copies - added
    best = sorted(savings, key=savings.__getitem__, reverse=True)[:FA4_FEW_SEQUENCES]
    outputs = sum(segment.length for segment in segments) * heads.queries * heads.value_size
    if sum(savings[prefix] for prefix in best) <= outputs:
        return []
    return sorted(best)


class PrefixesApart:
    """Two calls of FlashAttention-4, so that a shared prefix's keys are not copied for each of its branches.

    In one, all the branches of a prefix are one sequence that sees the prefix. The other has the rest of the tree.
    One call cannot do it: the backward pass takes neither paged keys nor, with variable lengths, sparse blocks.
    """

    def __init__(self, segments: list[Segment], prefixes: list[SharedPrefix], device: torch.device) -> None:
        starts = np.cumsum([0, *(segment.length for segment in segments)])
        rest = list(segments)
        queries = []
        keys = []
        for start, stop, length in prefixes:
            queries.append(np.arange(starts[start], starts[stop]))
            keys.append(segments[start].path[:length])
            rest[start:stop] = [Segment(segment.path[length:], segment.length) for segment in segments[start:stop]]
        self._rest = FlashAttention4(rest, device)
        self._queries = _joined(queries, device)
        self._keys = Copies.of(_joined(keys, device), int(starts[-1]))
        self._bounds = [_bounds([len(run) for run in runs], device) for runs in (queries, keys)]
        self._longest = max(map(len, queries)), max(map(len, keys))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        rows = self._queries
        out, log_sums = self._rest.with_log_sums(query, key, value, scale, sinks)
        inputs = query.index_select(0, rows), self._keys.spread(key), self._keys.spread(value)
        of_prefix, prefix_log_sums = _call_fa4(*inputs, self._bounds, self._longest, softmax_scale=scale)
        prefix_share = (prefix_log_sums - log_sums.index_select(1, rows)).sigmoid().T[..., None]
        merged = torch.addcmul(out.index_select(0, rows) * (1 - prefix_share), of_prefix, prefix_share)  # in fp32
        return out.index_copy(0, rows, merged.to(out.dtype))


def _call_fa4(
    query: Tensor, key: Tensor, value: Tensor, bounds: list[Tensor], longest: tuple[int, int], **options: Any
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the log of each softmax's denominator as [heads, tokens]."""
    from flash_attn.cute import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query,
        key,
        value,
        cu_seqlens_q=bounds[0],
        cu_seqlens_k=bounds[1],
        max_seqlen_q=max(longest[0], _FA4_OVER_A_TILE),
        max_seqlen_k=max(longest[1], _FA4_OVER_A_TILE),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        return_lse=True,  # or a pass without gradients would compile a kernel of its own
        **options,
    )


class Bucketed:
    """One SDPA call for each bucket of segments with one prefix length and nearly one length.

    With a mask, SDPA computes the hidden half of the square too. So a segment that is longer than its prefix asks for
    the prefix's outputs again and drops them, which costs less and needs no mask.
    """

    _SPREAD = 1.5  # the most by which lengths in a bucket differ, which bounds the padding

    def __init__(
        self,
        segments: list[Segment],
        dtype: torch.dtype,
        device: torch.device,
        window: int | None = None,
        has_sink: bool = False,
    ) -> None:
        buckets: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, segment in enumerate(segments):
            skipped = segment.prefix_length if segment.prefix_length > segment.length else 0
            asked = len(segment.path) - skipped
            buckets[skipped, int(math.log(max(asked, 8), self._SPREAD))].append(index)

        self.shapes: list[tuple[int, int, int]] = []
        self.masks: list[Tensor | None] = []
        queries = []
        keys = []
        places = {}
        filled = 0
        for (skipped, _), members in buckets.items():
            longest = max(len(segments[index].path) for index in members)
            asked = longest - skipped
            for index in members:
                segment = segments[index]
                # Padding repeats the last token. It lies in the future of every real query, so causality hides it.
                padded = segment.path.take(np.arange(longest), mode="clip")
                keys.append(padded)
                queries.append(padded[skipped:])
                places[index] = filled + segment.prefix_length - skipped + np.arange(segment.length)
                filled += asked
            self.shapes.append((len(members), asked, longest))
            if not skipped and (window is None or longest <= window):
                self.masks.append(None)
                continue
            hidden = torch.full((asked, longest), -math.inf, dtype=dtype, device=device)
            mask = hidden.triu(skipped + 1)
            if window is not None:
                first = int(has_sink)
                mask[:, first:] += hidden.tril_(skipped - window)[:, first:]
            self.masks.append(mask)
        self.queries = _joined(queries, device)
        self.keys = _joined(keys, device)
        self.places = _joined([places[index] for index in range(len(segments))], device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
        queries = query.index_select(0, self.queries).split([count * length for count, length, _ in self.shapes])
        key_sizes = [count * length for count, _, length in self.shapes]
        keys, values = (tensor.index_select(0, self.keys).split(key_sizes) for tensor in (key, value))
        outputs = []
        for (count, _, _), mask, *inputs in zip(self.shapes, self.masks, queries, keys, values, strict=True):
            q, k, v = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in inputs)
            out = scaled_dot_product_attention(
                q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )
            outputs.append(out.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.places)


def _bounds(lengths: list[int], device: torch.device) -> Tensor:
    return moved(torch.tensor([0, *lengths]).cumsum(0).int(), device)


def _joined(indices: list[np.ndarray], device: torch.device) -> Tensor:
    return moved(torch.from_numpy(np.concatenate(indices)), device)
