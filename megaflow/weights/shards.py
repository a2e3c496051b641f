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
    offset = sum(spec.length(other) // tp for other in fused[: fused.index(kind)])
    return [Piece(rank * size, (rank + 1) * size, offset)]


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
    """Return what a rank of an SGLang replica holds of a tensor, in the manner of `megatron_pieces`."""
    tp = _sglang_tp(kind, layout)
    rank %= tp
    if kind.is_added_once and rank:
        return []
    if kind.split == "vocab":
        padded = _round_up(spec.vocab, 64)
        padded = _round_up(spec.vocab, 64 * tp) if padded % tp else padded
        return _vocab_pieces(spec, padded // tp, rank)

    def parts(kind: Kind) -> int:
        if kind.split is None:
            return 1
        return min(tp, spec.kv_heads) if kind.split == "key_value" else tp

    part = rank * parts(kind) // tp  # neighbouring ranks repeat a KV head
    fused = [other for other in spec.kinds if other.sglang == kind.sglang]
    shares = {other: spec.length(other) // parts(other) for other in fused}
    # Sections that are stored in alternating runs alternate in SGLang's parameter too.
    sections = [other for other in fused if other.tensor == kind.tensor] if kind.groups else [kind]
    groups = spec.size(kind.groups) // parts(kind) if kind.groups else 1
    run = shares[kind] // groups
    period = sum(shares[other] for other in sections) // groups
    offset = sum(shares[other] for other in fused[: fused.index(sections[0])])
    offset += sum(shares[other] for other in sections[: sections.index(kind)]) // groups
    first = part * shares[kind]
    return [Piece(first + n * run, first + (n + 1) * run, offset + n * period) for n in range(groups)]


def _sglang_tp(kind: Kind, layout: RolloutLayout) -> int:
    """Return how many neighbouring ranks share a tensor. Under DP attention, only MLPs span the whole replica."""
    if kind.in_expert:
        return layout.tp // layout.ep
    return layout.tp if ".mlp." in kind.sglang else layout.attention_tp


def sglang_experts(spec: ModelSpec, layout: RolloutLayout, rank: int) -> range:
    count = spec.experts // layout.ep
    first = rank // (layout.tp // layout.ep) * count
    return range(first, first + count)


def _vocab_pieces(spec: ModelSpec, rows: int, rank: int) -> list[Piece]:
    return [Piece(rank * rows, min((rank + 1) * rows, spec.vocab), 0)] if rank * rows < spec.vocab else []


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
