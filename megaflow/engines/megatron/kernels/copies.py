"""Copy rows to several places and add the copies up again: a token for its experts, a prefix's keys for its branches.

Each is the other's gradient. The sums are taken in fp32 and in a fixed order, which atomic additions would not give.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaflow.engines.megatron.kernels.tiles import KernelTile

_TILE_ELEMENTS = 2048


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


def make_copies(rows: Tensor, index: Copies) -> Tensor:
    """On a GPU each row is read once, where a gather would read it for each copy."""
    if not rows.is_cuda:
        return rows.index_select(0, index.sources)
    copies = rows.new_empty(len(index.sources), *rows.shape[1:])
    width = rows.shape[1:].numel()
    tile = KernelTile.of(width, _TILE_ELEMENTS)
    _copy[tile.grid(len(rows), width)](rows.contiguous(), index.places, index.bounds, copies, len(rows), width, *tile)
    return copies


def sum_copies(copies: Tensor, index: Copies) -> Tensor:
    if not copies.is_cuda:
        return plain_sum_copies(copies, index)
    sums = copies.new_empty(len(index.bounds) - 1, *copies.shape[1:])
    width = copies.shape[1:].numel()
    tile = KernelTile.of(width, _TILE_ELEMENTS)
    _sum[tile.grid(len(sums), width)](copies.contiguous(), index.places, index.bounds, sums, len(sums), width, *tile)
    return sums


def plain_sum_copies(copies: Tensor, index: Copies) -> Tensor:
    sums = copies.new_zeros(len(index.bounds) - 1, *copies.shape[1:], dtype=torch.float32)
    return sums.index_add_(0, index.sources, copies.float()).to(copies.dtype)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Copies) -> Tensor:
        ctx.index = index
        return make_copies(rows, index)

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
        return make_copies(gradient, ctx.index), None


@triton.jit(do_not_specialize=["rows"])
def _copy(
    originals: tl.tensor,
    places: tl.tensor,
    bounds: tl.tensor,
    copies: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.load(bounds + row, row < rows, other=0)
    count = tl.load(bounds + row + 1, row < rows, other=0) - first
    most = tl.max(count)
    values = tl.load(originals + row * WIDTH + column, (count > 0) & (column < WIDTH))
    copy = 0
    while copy < most:
        place = tl.load(places + first + copy, copy < count, other=0)
        tl.store(copies + place * WIDTH + column, values, (copy < count) & (column < WIDTH))
        copy += 1


@triton.jit(do_not_specialize=["rows"])
def _sum(
    copies: tl.tensor,
    places: tl.tensor,
    bounds: tl.tensor,
    sums: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.load(bounds + row, row < rows, other=0)
    count = tl.load(bounds + row + 1, row < rows, other=0) - first
    most = tl.max(count)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    copy = 0
    while copy < most:
        place = tl.load(places + first + copy, copy < count, other=0)
        total += tl.load(copies + place * WIDTH + column, (copy < count) & (column < WIDTH), other=0).to(tl.float32)
        copy += 1
    tl.store(sums + row * WIDTH + column, total, (row < rows) & (column < WIDTH))
