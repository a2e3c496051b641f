"""SwiGLU. The last axis holds the gate and then the value that it gates."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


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
        _gate[gated.numel() // width, triton.cdiv(width, _BLOCK)](both, scales, gated, width, _BLOCK)
        return gated

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        both, scales = ctx.saved_tensors
        width = gradient.shape[-1]
        grad_both = torch.empty_like(both)
        grad_scales = None if scales is None else torch.empty_like(scales)
        rows = gradient.numel() // width
        _differentiate[(rows,)](both, scales, gradient.contiguous(), grad_both, grad_scales, width, _BLOCK)
        return grad_both, grad_scales


@triton.jit
def _gate(both: tl.tensor, scales: tl.tensor, gated: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + 2 * row * WIDTH + at, at < WIDTH).to(tl.float32)
    value = tl.load(both + 2 * row * WIDTH + WIDTH + at, at < WIDTH).to(tl.float32)
    result = gate * tl.sigmoid(gate) * value
    if scales is not None:
        result *= tl.load(scales + row)
    tl.store(gated + row * WIDTH + at, result, at < WIDTH)


@triton.jit
def _differentiate(
    both: tl.tensor,
    scales: tl.tensor,
    gradient: tl.tensor,
    grad_both: tl.tensor,
    grad_scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    grad_scale = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        gate = tl.load(both + 2 * row * WIDTH + at, at < WIDTH, other=0).to(tl.float32)
        value = tl.load(both + 2 * row * WIDTH + WIDTH + at, at < WIDTH, other=0).to(tl.float32)
        upstream = tl.load(gradient + row * WIDTH + at, at < WIDTH, other=0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        if scales is not None:
            grad_scale += upstream * silu * value
            upstream *= tl.load(scales + row)
        tl.store(grad_both + 2 * row * WIDTH + at, upstream * value * (sigmoid + silu * (1 - sigmoid)), at < WIDTH)
        tl.store(grad_both + 2 * row * WIDTH + WIDTH + at, upstream * silu, at < WIDTH)
    if scales is not None:
        tl.store(grad_scales + row, tl.sum(grad_scale))
