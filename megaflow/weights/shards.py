"""Which stretch of a Hugging Face tensor a tensor-parallel rank holds, and where in its fused parameter.

Both engines divide a tensor along the same one axis, so a shard is an interval.
"""

from collections.abc import Iterator
from typing import NamedTuple

from megaflow.models.architecture import Kind
from megaflow.models.spec import ModelSpec
from megaflow.weights.layout import RolloutLayout


class Piece(NamedTuple):
    """The tensor's `start:stop` sits at `offset` in the parameter."""

    start: int
    stop: int
    offset: int


def megatron_vocab(spec: ModelSpec, tp: int) -> int:
    return _round_up(spec.vocab, 8 * tp)


def megatron_pieces(spec: ModelSpec, kind: Kind, tp: int, rank: int) -> list[Piece]:
    """Return what a Megatron rank holds of a tensor. The pieces are consecutive in the tensor. A rank may hold none."""
    if kind.split is None or kind.in_expert:
        tp = 1
        rank = 0
    if kind.split == "vocab":
        return _vocab_pieces(spec, megatron_vocab(spec, tp) // tp, rank)
    fused = [other for other in spec.kinds if other.megatron == kind.megatron]
    if kind.split in ("query", "key_value"):
        return list(_interleaved_pieces(spec, kind, fused, tp, rank))
    size = spec.length(kind) // tp
    return [Piece(rank * size, (rank + 1) * size, fused.index(kind) * size)]


def _interleaved_pieces(spec: ModelSpec, kind: Kind, fused: list[Kind], tp: int, rank: int) -> Iterator[Piece]:
    """Megatron orders the fused rows q..., k, v for each KV head in turn, then cuts them into `tp` equal runs."""
    sizes = [spec.length(other) // spec.kv_heads for other in fused]
    size = sizes[fused.index(kind)]
    before = sum(sizes[: fused.index(kind)])
    run = sum(sizes) * spec.kv_heads // tp
    for head in range(spec.kv_heads):
        at = head * sum(sizes) + before
        low = max(at, rank * run)
        high = min(at + size, (rank + 1) * run)
        if low < high:
            yield Piece(head * size + low - at, head * size + high - at, low - rank * run)


def sglang_pieces(spec: ModelSpec, kind: Kind, layout: RolloutLayout, rank: int) -> list[Piece]:
    if kind.split == "vocab":
        padded = _round_up(spec.vocab, 64)
        padded = _round_up(spec.vocab, 64 * layout.tp) if padded % layout.tp else padded
        return _vocab_pieces(spec, padded // layout.tp, rank)

    def parts(kind: Kind) -> int:
        if kind.split is None:
            return 1
        if kind.in_expert:
            return layout.tp // layout.ep
        return min(layout.tp, spec.kv_heads) if kind.split == "key_value" else layout.tp

    # Neighbouring ranks repeat a KV head, and share the experts of one expert-parallel group.
    part = rank % parts(kind) if kind.in_expert else rank * parts(kind) // layout.tp
    fused = [other for other in spec.kinds if other.sglang == kind.sglang]
    offset = sum(spec.length(other) // parts(other) for other in fused[: fused.index(kind)])
    size = spec.length(kind) // parts(kind)
    return [Piece(part * size, (part + 1) * size, offset)]


def sglang_experts(spec: ModelSpec, layout: RolloutLayout, rank: int) -> range:
    count = spec.experts // layout.ep
    first = rank // (layout.tp // layout.ep) * count
    return range(first, first + count)


def _vocab_pieces(spec: ModelSpec, rows: int, rank: int) -> list[Piece]:
    return [Piece(rank * rows, min((rank + 1) * rows, spec.vocab), 0)] if rank * rows < spec.vocab else []


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
