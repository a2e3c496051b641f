"""Attention over a pack, with RoPE at each token's position in its own sequence.

Cost follows the segments' lengths: no token attends to, or is masked from, another sequence.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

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


def _key_indices(segment: Segment) -> Tensor:
    prefix = torch.arange(segment.prefix_start, segment.prefix_start + segment.prefix_length)
    return torch.cat([prefix, torch.arange(segment.start, segment.start + segment.length)])


class VariableLength:
    """One call of FlashAttention. With more keys than queries, its causal mask is aligned to the last of both."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        queries = [segment.length for segment in segments]
        keys = [segment.prefix_length + segment.length for segment in segments]
        self.bounds = [moved(torch.tensor([0, *lengths]).cumsum(0).int(), device) for lengths in (queries, keys)]
        self.longest = max(queries), max(keys)
        self.keys: Copies | None = None
        if keys != queries:
            self.keys = Copies.of(moved(torch.cat([_key_indices(s) for s in segments]), device), sum(queries))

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
    """One SDPA call for each bucket of segments with one prefix length and nearly one length."""

    _SPREAD = 1.5  # the most by which lengths in a bucket differ, which bounds the padding

    def __init__(self, segments: list[Segment], dtype: torch.dtype, device: torch.device) -> None:
        buckets: dict[tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in segments:
            buckets[segment.prefix_length, int(math.log(max(segment.length, 8), self._SPREAD))].append(segment)

        self.shapes: list[tuple[int, int, int]] = []
        self.masks: list[Tensor | None] = []
        queries = []
        keys = []
        places = {}
        filled = 0
        for (prefix, _), members in buckets.items():
            length = max(segment.length for segment in members)
            for segment in members:
                # Padding repeats the last token. It lies in the future of every real query, so causality hides it.
                padded = _key_indices(segment)[torch.arange(prefix + length).clamp(max=prefix + segment.length - 1)]
                keys.append(padded)
                queries.append(padded[prefix:])
                places[segment] = torch.arange(filled, filled + segment.length)
                filled += length
            self.shapes.append((len(members), length, prefix + length))
            mask = torch.full((length, prefix + length), -math.inf, dtype=dtype, device=device) if prefix else None
            self.masks.append(None if mask is None else mask.triu_(prefix + 1))
        self.queries = moved(torch.cat(queries), device)
        self.keys = moved(torch.cat(keys), device)
        self.places = moved(torch.cat([places[segment] for segment in segments]), device)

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
