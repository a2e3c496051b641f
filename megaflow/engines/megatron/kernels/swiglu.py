"""SwiGLU. The last axis holds the gate and then the value that it gates."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaflow.engines.megatron.kernels.tiles import KernelTile

_TILE_ELEMENTS = 1024


def swiglu(both: Tensor, scales: Tensor | None = None) -> Tensor:
    """Return silu(gate) times the value, and times each row's entry of `scales` if there are any."""
    if not both.is_cuda:
        return plain_swiglu(both, scales)
    return _SwiGLU.apply(both.contiguous(), None if scales is None else scales.float().contiguous())


def plain_swiglu(both: Tensor, scales: Tensor | None = None) -> Tensor:
    gate, value = both.chunk(2, -1)
    gated = torch.nn.functional.silu(gate) * value
    return gated if scales is None else (gated * scales[..., None]).to(both.dtype)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, scales: Tensor | None) -> Tensor:
        ctx.save_for_backward(both, scales)
        width = both.shape[-1] // 2
        gated = both.new_empty(*both.shape[:-1], width)
        rows = gated.numel() // width
        tile = KernelTile.of(width, _TILE_ELEMENTS)
        _gate[tile.grid(rows, width)](both, scales, gated, rows, width, *tile)
        return gated

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        both, scales = ctx.saved_tensors
        width = gradient.shape[-1]
        grad_both = torch.empty_like(both)
        rows = gradient.numel() // width
        tile = KernelTile.of(width, _TILE_ELEMENTS)
        grid = tile.grid(rows, width)
        # Each program sums over its own columns.
        grad_scales = None if scales is None else scales.new_empty(grid[1], *scales.shape)
        _differentiate[grid](both, scales, gradient.contiguous(), grad_both, grad_scales, rows, width, *tile)
        return grad_both, None if grad_scales is None else grad_scales.sum(0)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    both: tl.tensor,
    scales: tl.tensor,
    gated: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    gate = tl.load(both + 2 * row * WIDTH + column, is_inside).to(tl.float32)
    value = tl.load(both + 2 * row * WIDTH + WIDTH + column, is_inside).to(tl.float32)
    result = gate * tl.sigmoid(gate) * value
    if scales is not None:
        result *= tl.load(scales + row, row < rows)
    tl.store(gated + row * WIDTH + column, result, is_inside)


@triton.jit(do_not_specialize=["rows"])
def _differentiate(
    both: tl.tensor,
    scales: tl.tensor,
    gradient: tl.tensor,
    grad_both: tl.tensor,
    grad_scales: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    at_gate = 2 * row * WIDTH + column
    gate = tl.load(both + at_gate, is_inside, other=0).to(tl.float32)
    value = tl.load(both + at_gate + WIDTH, is_inside, other=0).to(tl.float32)
    upstream = tl.load(gradient + row * WIDTH + column, is_inside, other=0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    if scales is not None:
        grad_scale = tl.sum(upstream * silu * value, 1, keep_dims=True)
        tl.store(grad_scales + tl.program_id(1).to(tl.int64) * rows + row, grad_scale, row < rows)
        upstream *= tl.load(scales + row, row < rows, other=0)
    tl.store(grad_both + at_gate, upstream * value * (sigmoid + silu * (1 - sigmoid)), is_inside)
    tl.store(grad_both + at_gate + WIDTH, upstream * silu, is_inside)
