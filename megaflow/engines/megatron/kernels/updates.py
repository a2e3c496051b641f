"""Add an adapter's small update to a layer's output without losing it.

The output lies on bf16's values, so rounding the sum to the nearest would undo every update under half a step.
Here a hash of the sum decides whether it is rounded up or down, with chances that keep the update on average.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from megaflow.engines.megatron.kernels.tiles import KernelTile

_ELEMENTS = 1024
_PRODUCT_TILE = KernelTile(64, 128)
_RANKS_AT_A_TIME = 32
_MIXER = tl.constexpr(0x2C1B3C6D)  # odd, and without a pattern in its bits
_LOW_BITS = tl.constexpr(0xFFFF)
_HIGH_BITS = tl.constexpr(-0x10000)


def add_update(output: Tensor, update: Tensor) -> Tensor:
    if output.dtype != torch.bfloat16:
        return output + update
    return _Sum.apply(output.contiguous(), update.contiguous())


def add_low_rank(output: Tensor, narrow: Tensor, up: Tensor) -> Tensor:
    """Add the update `narrow @ up.T`. A GPU never writes that out."""
    if not output.is_cuda or output.dtype != torch.bfloat16:
        return add_update(output, linear(narrow, up))
    matrices = output.flatten(0, -2), narrow.flatten(0, -2), up
    return _LowRankSum.apply(*(matrix.contiguous() for matrix in matrices)).view(output.shape)


def plain_sum(output: Tensor, update: Tensor) -> Tensor:
    total = output.float() + update
    bits = total.view(torch.int32)
    thresholds = (bits * _MIXER.value >> 16) & _LOW_BITS.value
    rounded = ((bits + thresholds) & _HIGH_BITS.value).view(torch.float32)
    return torch.where(total.isnan(), total, rounded).bfloat16()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, update: Tensor) -> Tensor:
        if not output.is_cuda:
            return plain_sum(output, update)
        total = torch.empty_like(output)
        _add[(triton.cdiv(total.numel(), _ELEMENTS),)](output, update, total, total.numel(), _ELEMENTS)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


class _LowRankSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, narrow: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(narrow, up)
        total = torch.empty_like(output)
        rows, width = output.shape
        sizes = width, up.shape[1], *_PRODUCT_TILE, _RANKS_AT_A_TIME
        _add_product[_PRODUCT_TILE.grid(rows, width)](output, narrow, up, total, rows, *sizes, num_warps=8)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        narrow, up = ctx.saved_tensors
        return gradient, gradient @ up, gradient.T @ narrow


@triton.jit(do_not_specialize=["count"])
def _add(output: tl.tensor, update: tl.tensor, result: tl.tensor, count: int, ELEMENTS: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    is_inside = index < count
    total = tl.load(output + index, is_inside).to(tl.float32) + tl.load(update + index, is_inside).to(tl.float32)
    tl.store(result + index, _rounded(total), is_inside)


@triton.jit(do_not_specialize=["rows"])
def _add_product(
    output: tl.tensor,
    narrow: tl.tensor,
    up: tl.tensor,
    result: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    base = tl.load(output + row * WIDTH + column, is_inside)
    update = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, RANK, RANKS):
        rank = first + tl.arange(0, RANKS)
        left = tl.load(narrow + row * RANK + rank[None, :], (row < rows) & (rank[None, :] < RANK), other=0)
        right = tl.load(up + column * RANK + rank[:, None], (column < WIDTH) & (rank[:, None] < RANK), other=0)
        update = tl.dot(left, right, update)
    tl.store(result + row * WIDTH + column, _rounded(base.to(tl.float32) + update), is_inside)


@triton.jit
def _rounded(total: tl.tensor) -> tl.tensor:
    bits = total.to(tl.int32, bitcast=True)
    thresholds = (bits * _MIXER >> 16) & _LOW_BITS
    rounded = ((bits + thresholds) & _HIGH_BITS).to(tl.float32, bitcast=True)
    return tl.where(total != total, total, rounded)
