"""The kernels of attention over a pack. Tensors are [tokens, heads, head size].

Cost follows the segments' lengths, and not the square of the pack's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from megaflow.batch import moved
from megaflow.cpu.tiled_attention import LONGEST_PATH, TiledAttention
from megaflow.engines.megatron.kernels.copies import Copies
from megaflow.engines.megatron.packing import Segment

type Attend = Callable[..., Tensor]  # of queries, keys, values, and optionally the scale of their logits


def over(
    segments: list[Segment], dtype: torch.dtype, device: torch.device, window: int | None = None, has_sink: bool = False
) -> Attend:
    """Return the attention for a pack of these segments. A sink is one more token after the pack, which all see."""
    longest = max(len(segment.path) for segment in segments)
    if window is not None and window >= longest:
        window = None
    is_small_tree = longest <= LONGEST_PATH and any(segment.prefix_length for segment in segments)
    if is_small_tree and device.type == "cpu" and dtype == torch.float32 and window is None and not has_sink:
        seen = [path[: end + 1] for path, length in segments for end in range(len(path) - length, len(path))]
        return TiledAttention(seen)
    # FlashAttention's window would hide the sink.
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


class VariableLength:
    """One call of FlashAttention. With more keys than queries, its causal mask is aligned to the last of both."""

    def __init__(self, segments: list[Segment], device: torch.device, window: int | None = None) -> None:
        self.window_size = -1 if window is None else window - 1, 0
        queries = [segment.length for segment in segments]
        keys = [len(segment.path) for segment in segments]
        self.bounds = [moved(torch.tensor([0, *lengths]).cumsum(0).int(), device) for lengths in (queries, keys)]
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


def _joined(indices: list[np.ndarray], device: torch.device) -> Tensor:
    return moved(torch.from_numpy(np.concatenate(indices)), device)
