"""Split a layer's fused projection into queries, keys and values. The first two are normed and rotated on the way.

The projection is [tokens, groups, slots, head size]. A group's slots hold its queries, then its key and its value.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaflow.engines.megatron.kernels.norm import rms_norm
from megaflow.engines.megatron.kernels.rope import Rotation, rotate
from megaflow.engines.megatron.kernels.tiles import KernelTile

_TILE_ELEMENTS = 2048  # of one half of the heads
_TILES_A_PROGRAM = 16  # in the backward pass, where each program keeps its own sums for the gains' gradients


class HeadNorms(NamedTuple):
    query_gain: Tensor
    key_gain: Tensor
    eps: float


def split_heads(mixed: Tensor, rotation: Rotation, norms: HeadNorms | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values, each as [tokens, heads, head size]. RoPE has to turn all channels."""
    if mixed.is_cuda:
        return _Split.apply(mixed.contiguous(), rotation, *(norms or (None, None, 0.0)))
    query, key, value = (part.flatten(1, 2) for part in mixed.split([mixed.shape[2] - 2, 1, 1], 2))
    if norms:
        query = rms_norm(query, norms.query_gain, norms.eps)
        key = rms_norm(key, norms.key_gain, norms.eps)
    return rotate(query, rotation), rotate(key, rotation), value


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mixed: Tensor, rotation: Rotation, query_gain: Tensor | None, key_gain: Tensor | None, eps: float
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(None if query_gain is None else mixed, query_gain, key_gain)
        ctx.rotation = rotation
        ctx.eps = eps
        ctx.shape = tokens, groups, slots, size = mixed.shape
        heads = [mixed.new_empty(tokens, count, size) for count in (groups * (slots - 2), groups, groups)]
        rows = tokens * groups * slots
        tile = KernelTile.of(size // 2, _TILE_ELEMENTS)
        tensors = mixed, query_gain, key_gain, *rotation, *heads
        _split[tile.grid(rows)](*tensors, rows, eps, groups, slots, size // 2, *tile, num_warps=8)
        return tuple(heads)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        mixed, query_gain, key_gain = ctx.saved_tensors
        tokens, groups, slots, size = ctx.shape
        rows = tokens * groups * slots
        tile = KernelTile.of(size // 2, _TILE_ELEMENTS)
        tiles = 1 if mixed is None else _TILES_A_PROGRAM
        programs = triton.cdiv(rows, tile.rows * tiles)
        grad_mixed = gradients[0].new_empty(ctx.shape)
        grad_gains = None if mixed is None else mixed.new_empty(programs, 2, size, dtype=torch.float32)
        inputs = mixed, query_gain, key_gain, *ctx.rotation, *(gradient.contiguous() for gradient in gradients)
        sizes = groups, slots, size // 2, *tile, tiles
        _differentiate[(programs,)](*inputs, grad_mixed, grad_gains, rows, ctx.eps, *sizes, num_warps=8)
        if grad_gains is None:
            return grad_mixed, None, None, None, None
        return grad_mixed, None, *grad_gains.sum(0).to(query_gain.dtype), None


@triton.jit
def _locate(row: tl.tensor, GROUPS: tl.constexpr, SLOTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A row is one slot. Return its token, its index among the heads of its kind, and whether it is a query or key."""
    group = row // SLOTS
    slot = row % SLOTS
    is_query = slot < SLOTS - 2
    head = tl.where(is_query, group * (SLOTS - 2) + slot, group)
    return (group // GROUPS).to(tl.int64), head.to(tl.int64), is_query, slot == SLOTS - 2


@triton.jit
def _halves(at: tl.tensor, is_wanted: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(at, is_wanted, other=0).to(tl.float32), tl.load(at + HALF, is_wanted, other=0).to(tl.float32)


@triton.jit
def _gains(
    query_gain: tl.tensor, key_gain: tl.tensor, channel: tl.tensor, is_query: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    query_first, query_second = _halves(query_gain + channel, channel < HALF, HALF)
    key_first, key_second = _halves(key_gain + channel, channel < HALF, HALF)
    return tl.where(is_query, query_first, key_first), tl.where(is_query, query_second, key_second)


@triton.jit(do_not_specialize=["rows"])
def _split(
    mixed: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: int,
    eps: float,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < rows) & (channel < HALF)
    token, head, is_query, is_key = _locate(row, GROUPS, SLOTS)
    target = head * 2 * HALF + channel
    first, second = _halves(mixed + row.to(tl.int64) * 2 * HALF + channel, is_inside, HALF)
    is_value = is_inside & ~(is_query | is_key)
    tl.store(values + target, first, is_value)
    tl.store(values + target + HALF, second, is_value)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        first_gain, second_gain = _gains(query_gain, key_gain, channel, is_query, HALF)
        first *= scale * first_gain
        second *= scale * second_gain
    cos = tl.load(cosines + token * HALF + channel, is_inside)
    sin = tl.load(sines + token * HALF + channel, is_inside)
    first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(queries + target, first, is_inside & is_query)
    tl.store(queries + target + HALF, second, is_inside & is_query)
    tl.store(keys + target, first, is_inside & is_key)
    tl.store(keys + target + HALF, second, is_inside & is_key)


@triton.jit(do_not_specialize=["rows"])
def _differentiate(
    mixed: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    grad_queries: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    grad_mixed: tl.tensor,
    grad_gains: tl.tensor,
    rows: int,
    eps: float,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    channel = tl.arange(0, COLUMNS)[None, :]
    of_queries_first = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_queries_second = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_keys_first = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_keys_second = tl.zeros((ROWS, COLUMNS), tl.float32)
    start = program * TILES * ROWS
    end = tl.minimum(start + TILES * ROWS, rows)
    while start < end:
        row = start + tl.arange(0, ROWS)[:, None]
        start += ROWS
        is_inside = (row < rows) & (channel < HALF)
        token, head, is_query, is_key = _locate(row, GROUPS, SLOTS)
        is_turned = is_inside & (is_query | is_key)
        source = head * 2 * HALF + channel
        target = row.to(tl.int64) * 2 * HALF + channel
        query_first, query_second = _halves(grad_queries + source, is_inside & is_query, HALF)
        key_first, key_second = _halves(grad_keys + source, is_inside & is_key, HALF)
        value_first, value_second = _halves(grad_values + source, is_inside & ~is_turned, HALF)
        cos = tl.load(cosines + token * HALF + channel, is_turned, other=0)
        sin = tl.load(sines + token * HALF + channel, is_turned, other=0)
        first = (query_first + key_first) * cos + (query_second + key_second) * sin
        second = (query_second + key_second) * cos - (query_first + key_first) * sin
        if query_gain is not None:
            unit_first, unit_second = _halves(mixed + target, is_turned, HALF)
            square = tl.sum(unit_first * unit_first + unit_second * unit_second, 1, keep_dims=True)
            scale = tl.rsqrt(square / (2 * HALF) + eps)
            unit_first *= scale
            unit_second *= scale
            of_queries_first += tl.where(is_query, first * unit_first, 0)
            of_queries_second += tl.where(is_query, second * unit_second, 0)
            of_keys_first += tl.where(is_key, first * unit_first, 0)
            of_keys_second += tl.where(is_key, second * unit_second, 0)
            first_gain, second_gain = _gains(query_gain, key_gain, channel, is_query, HALF)
            first *= first_gain
            second *= second_gain
            along = tl.sum(first * unit_first + second * unit_second, 1, keep_dims=True) / (2 * HALF)
            first = (first - unit_first * along) * scale
            second = (second - unit_second * along) * scale
        tl.store(grad_mixed + target, tl.where(is_turned, first, value_first), is_inside)
        tl.store(grad_mixed + target + HALF, tl.where(is_turned, second, value_second), is_inside)
    if query_gain is not None:
        sums = grad_gains + program.to(tl.int64) * 4 * HALF + channel
        tl.store(sums, tl.sum(of_queries_first, 0, keep_dims=True), channel < HALF)
        tl.store(sums + HALF, tl.sum(of_queries_second, 0, keep_dims=True), channel < HALF)
        tl.store(sums + 2 * HALF, tl.sum(of_keys_first, 0, keep_dims=True), channel < HALF)
        tl.store(sums + 3 * HALF, tl.sum(of_keys_second, 0, keep_dims=True), channel < HALF)
