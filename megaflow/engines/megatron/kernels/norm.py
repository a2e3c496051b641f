"""RMSNorm over the last axis. PyTorch's own kernel is slow on the many short rows that a norm of each head has."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaflow.engines.megatron.kernels.tiles import KernelTile

_TILE_ELEMENTS = 4096
_TILES_A_PROGRAM = 16  # in the backward pass, where each program keeps its own sum for the weight's gradient


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The weight may be of a wider type than the inputs."""
    if inputs.is_cuda:
        return _FusedRMSNorm.apply(inputs.contiguous(), weight, eps)[0]
    return torch.nn.functional.rms_norm(inputs.to(weight.dtype), weight.shape, weight, eps).to(inputs.dtype)


def rms_norm_and_residual(inputs: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Also return the inputs. On a GPU, their own gradient is then added in the norm's kernel."""
    if inputs.is_cuda:
        return _FusedRMSNorm.apply(inputs.contiguous(), weight, eps)
    return rms_norm(inputs, weight, eps), inputs


class _FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs, weight)
        ctx.eps = eps
        rows = inputs.numel() // len(weight)
        tile = _tile(len(weight))
        normed = torch.empty_like(inputs)
        _normalize[tile.grid(rows)](inputs, weight, normed, rows, eps, len(weight), *tile)
        return normed, inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, grad_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return grad_residual, None, None
        if grad_residual is not None:
            grad_residual = grad_residual.contiguous()
        inputs, weight = ctx.saved_tensors
        rows = inputs.numel() // len(weight)
        tile = _tile(len(weight))
        programs = triton.cdiv(rows, tile.rows * _TILES_A_PROGRAM)
        grad_inputs = torch.empty_like(inputs)
        grad_weights = weight.new_empty(programs, len(weight), dtype=torch.float32)
        tensors = inputs, weight, gradient.contiguous(), grad_residual, grad_inputs, grad_weights
        _differentiate[(programs,)](*tensors, rows, ctx.eps, len(weight), *tile, _TILES_A_PROGRAM, num_warps=8)
        return grad_inputs, grad_weights.sum(0).to(weight.dtype), None


def _tile(width: int) -> KernelTile:
    """A tile holds whole rows, however wide."""
    return KernelTile.of(width, max(triton.next_power_of_2(width), _TILE_ELEMENTS))


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    inputs: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    values = tl.load(inputs + row * WIDTH + column, is_inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    gain = tl.load(weight + column, column < WIDTH).to(tl.float32)
    tl.store(normed + row * WIDTH + column, values * scale * gain, is_inside)


@triton.jit(do_not_specialize=["rows"])
def _differentiate(
    inputs: tl.tensor,
    weight: tl.tensor,
    gradient: tl.tensor,
    grad_residual: tl.tensor,
    grad_inputs: tl.tensor,
    grad_weights: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, column < WIDTH, other=0).to(tl.float32)
    grad_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    first = program * TILES * ROWS
    end = tl.minimum(first + TILES * ROWS, rows)
    while first < end:
        row = first + tl.arange(0, ROWS)[:, None]
        first += ROWS
        is_inside = (row < rows) & (column < WIDTH)
        values = tl.load(inputs + row * WIDTH + column, is_inside, other=0).to(tl.float32)
        upstream = tl.load(gradient + row * WIDTH + column, is_inside, other=0).to(tl.float32)
        passed = 0.0
        if grad_residual is not None:
            passed = tl.load(grad_residual + row * WIDTH + column, is_inside, other=0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        unit = values * scale
        grad_gain += upstream * unit
        grad_unit = upstream * gain
        along = tl.sum(grad_unit * unit, 1, keep_dims=True) / WIDTH
        tl.store(grad_inputs + row * WIDTH + column, (grad_unit - unit * along) * scale + passed, is_inside)
    tl.store(grad_weights + program * WIDTH + column, tl.sum(grad_gain, 0, keep_dims=True), column < WIDTH)
