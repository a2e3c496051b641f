"""Rotary position embeddings. Heads are [tokens, heads, head size], and their halves are what is rotated together."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Rotation(NamedTuple):
    """The cosine and the sine of each token's angles, in fp32, as [tokens, 1, half the head size]."""

    cos: Tensor
    sin: Tensor


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    if not heads.is_cuda:
        return plain_rotate(heads, rotation)
    return _Rotate.apply(heads, rotation)


def plain_rotate(heads: Tensor, rotation: Rotation) -> Tensor:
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
    blocks = triton.next_power_of_2(count), triton.next_power_of_2(size // 2)
    _rotate[(tokens,)](heads, *rotation, rotated, *heads.stride(), count, size // 2, *blocks, direction)
    return rotated


@triton.jit
def _rotate(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    rotated: tl.tensor,
    token_stride: int,
    head_stride: int,
    channel_stride: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    DIRECTION: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEADS_BLOCK)[:, None]
    channel = tl.arange(0, HALF_BLOCK)[None, :]
    is_inside = (head < HEADS) & (channel < HALF)
    cos = tl.load(cosines + token * HALF + channel, channel < HALF)
    sin = tl.load(sines + token * HALF + channel, channel < HALF) * DIRECTION
    source = heads + token * token_stride + head.to(tl.int64) * head_stride + channel * channel_stride
    first = tl.load(source, is_inside).to(tl.float32)
    second = tl.load(source + HALF * channel_stride, is_inside).to(tl.float32)
    target = rotated + (token * HEADS + head) * 2 * HALF + channel
    tl.store(target, first * cos - second * sin, is_inside)
    tl.store(target + HALF, second * cos + first * sin, is_inside)
