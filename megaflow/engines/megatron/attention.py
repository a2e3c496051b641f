"""Attention over a pack, with RoPE at each token's position in its own sequence.

Cost follows the segments' lengths: no token attends to, or is masked from, another sequence.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from megaflow.batch import moved
from megaflow.engines.megatron.kernels.copies import Copies
from megaflow.engines.megatron.kernels.rope import Rotation, rotate
from megaflow.engines.megatron.packing import Pack, Segment
from megaflow.models.spec import ModelSpec

# torch 2.11 takes fewer key heads than query heads without being told, and has no such argument.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)

type Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(kw_only=True)
class PackLayout(PackedSeqParams):
    """What all layers need of one pack. Megatron hands it down to `PackedAttention`."""

    rotation: Rotation
    attend: Attend
    exchanges: dict[Any, Any] = field(default_factory=dict)  # what each layer of experts has sent for this pack

    @classmethod
    def of(cls, pack: Pack, spec: ModelSpec, dtype: torch.dtype) -> "PackLayout":
        device = pack.tokens.device
        frequencies = moved(torch.tensor(spec.rope_frequencies), device)
        angles = torch.outer(pack.positions.float(), frequencies)[:, None]
        return cls(
            qkv_format="thd",
            rotation=Rotation(angles.cos() * spec.rope_scale, angles.sin() * spec.rope_scale),
            attend=over(pack.segments, dtype, device),
        )


class PackedAttention(torch.nn.Module):
    """Takes the place of `core_attention` in Megatron's layer. Tensors are [tokens, heads, head size]."""

    def __init__(self, **megatron_arguments: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> Tensor:
        layout = packed_seq_params
        return layout.attend(rotate(query, layout.rotation), rotate(key, layout.rotation), value)


def over(segments: list[Segment], dtype: torch.dtype, device: torch.device) -> Attend:
    """Return the attention for a pack of these segments."""
    has_flash = device.type == "cuda" and dtype != torch.float32
    return VariableLength(segments, device) if has_flash else Bucketed(segments, dtype, device)


class VariableLength:
    """One call of FlashAttention. With more keys than queries, its causal mask is aligned to the last of both."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        queries = [segment.length for segment in segments]
        keys = [len(segment.path) for segment in segments]
        self.bounds = [moved(torch.tensor([0, *lengths]).cumsum(0).int(), device) for lengths in (queries, keys)]
        self.longest = max(queries), max(keys)
        self.keys: Copies | None = None
        if keys != queries:
            self.keys = Copies.of(_joined([segment.path for segment in segments], device), sum(queries))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.keys is not None:
            key = self.keys.spread(key)
            value = self.keys.spread(value)
        query_bounds, key_bounds = self.bounds
        out = varlen_attn(
            query, key, value, query_bounds, key_bounds, *self.longest, window_size=(-1, 0), **_GROUPED_HEADS
        )
        assert isinstance(out, Tensor)
        return out


class Bucketed:
    """One SDPA call for each bucket of segments with one prefix length and nearly one length.

    With a mask, SDPA computes the hidden half of the square too. So a segment that is longer than its prefix asks for
    the prefix's outputs again and drops them, which costs less and needs no mask.
    """

    _SPREAD = 1.5  # the most by which lengths in a bucket differ, which bounds the padding

    def __init__(self, segments: list[Segment], dtype: torch.dtype, device: torch.device) -> None:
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
            mask = torch.full((asked, longest), -math.inf, dtype=dtype, device=device) if skipped else None
            self.masks.append(None if mask is None else mask.triu_(skipped + 1))
        self.queries = _joined(queries, device)
        self.keys = _joined(keys, device)
        self.places = _joined([places[index] for index in range(len(segments))], device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = query.index_select(0, self.queries).split([count * length for count, length, _ in self.shapes])
        key_sizes = [count * length for count, _, length in self.shapes]
        keys, values = (tensor.index_select(0, self.keys).split(key_sizes) for tensor in (key, value))
        outputs = []
        for (count, _, _), mask, *inputs in zip(self.shapes, self.masks, queries, keys, values, strict=True):
            q, k, v = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in inputs)
            out = scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=True)
            outputs.append(out.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.places)


def _joined(indices: list[np.ndarray], device: torch.device) -> Tensor:
    return moved(torch.from_numpy(np.concatenate(indices)), device)
