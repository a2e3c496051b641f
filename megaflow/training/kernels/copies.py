"""Copy rows to several places and add the copies up again: a token for its experts, a prompt's keys for responses.

Each is the other's gradient. The sums are taken in fp32 and in a fixed order, which atomic additions would not give.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_BLOCK = 2048


class Copies(NamedTuple):
    """Copy `c` is of row `sources[c]`. The copies of row `r` are `places[bounds[r] : bounds[r + 1]]`."""

    sources: Tensor
    places: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, sources: Tensor, rows: int) -> "Copies":
        in_order, places = sources.sort(stable=True)
        return cls(sources, places, torch.searchsorted(in_order, torch.arange(rows + 1, device=sources.device)))

    def spread(self, rows: Tensor) -> Tensor:
        return _Spread.apply(rows, self)

    def add_up(self, copies: Tensor) -> Tensor:
        return _AddUp.apply(copies, self)


def sum_copies(copies: Tensor, index: Copies) -> Tensor:
    if not copies.is_cuda:
        return plain_sum_copies(copies, index)
    sums = copies.new_empty(len(index.bounds) - 1, *copies.shape[1:])
    width = copies.shape[1:].numel()
    block = min(triton.next_power_of_2(width), _MOST_BLOCK)
    grid = len(sums), triton.cdiv(width, block)
    _sum[grid](copies.contiguous(), index.places, index.bounds, sums, width, block)
    return sums


def plain_sum_copies(copies: Tensor, index: Copies) -> Tensor:
    sums = copies.new_zeros(len(index.bounds) - 1, *copies.shape[1:], dtype=torch.float32)
    return sums.index_add_(0, index.sources, copies.float()).to(copies.dtype)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Copies) -> Tensor:
        ctx.index = index
        return rows.index_select(0, index.sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_copies(gradient, ctx.index), None


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, index: Copies) -> Tensor:
        ctx.index = index
        return sum_copies(copies, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_select(0, ctx.index.sources), None


@triton.jit
def _sum(
    copies: tl.tensor, places: tl.tensor, bounds: tl.tensor, sums: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    copy = tl.load(bounds + row)
    end = tl.load(bounds + row + 1)
    while copy < end:
        total += tl.load(copies + tl.load(places + copy) * WIDTH + at, at < WIDTH, other=0).to(tl.float32)
        copy += 1
    tl.store(sums + row * WIDTH + at, total, at < WIDTH)
