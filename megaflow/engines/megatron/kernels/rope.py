"""Rotary position embeddings. Heads are [tokens, heads, head size], and their halves are what is rotated together."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaflow.engines.megatron.kernels.tiles import KernelTile

_TILE_ELEMENTS = 2048


class Rotation(NamedTuple):
    """The cosine and the sine of each token's angles, in fp32, as [tokens, 1, half the head size]."""

    cos: Tensor
    sin: Tensor


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    if heads.is_cuda:
        return _Rotate.apply(heads, rotation)
    cos, sin = rotation
    first, second = heads.chunk(2, -1)
    halves = torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)
    return torch.cat(halves, -1).to(heads.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, rotation: Rotation) -> Tensor:
        ctx.rotation = rotation
        return _launch(heads, rotation, direction=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _launch(gradient, ctx.rotation, direction=-1), None


def _launch(heads: Tensor, rotation: Rotation, direction: int) -> Tensor:
    tokens, count, size = heads.shape
    rotated = heads.new_empty(heads.shape)
    rows = tokens * count
    tile = KernelTile.of(size // 2, _TILE_ELEMENTS)
    _rotate[tile.grid(rows)](heads, *rotation, rotated, rows, *heads.stride(), count, size // 2, *tile, direction)
    return rotated


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    rotated: tl.tensor,
    rows: int,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIRECTION: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < rows) & (channel < HALF)
    token = row // HEADS
    cos = tl.load(cosines + token * HALF + channel, is_inside)
    sin = tl.load(sines + token * HALF + channel, is_inside) * DIRECTION
    source = heads + token * TOKEN_STRIDE + row % HEADS * HEAD_STRIDE + channel * CHANNEL_STRIDE
    first = tl.load(source, is_inside).to(tl.float32)
    second = tl.load(source + HALF * CHANNEL_STRIDE, is_inside).to(tl.float32)
    target = rotated + row * 2 * HALF + channel
    tl.store(target, first * cos - second * sin, is_inside)
    tl.store(target + HALF, second * cos + first * sin, is_inside)
