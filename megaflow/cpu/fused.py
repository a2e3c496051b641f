"""The RMS norm and SwiGLU on a CPU. Their gradients are written out, in fewer passes over memory than autograd's."""

from typing import Any

import torch
from torch import Tensor


class CpuRMSNorm(torch.autograd.Function):
    """It takes fp32 alone."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        scales = inverse_rms(inputs, eps)
        normed = inputs * scales
        ctx.save_for_backward(normed, scales, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, scales, weight = ctx.saved_tensors
        by_weight = (gradient * normed).reshape(-1, len(weight))
        # The part of the gradient that lies along a row only changes the row's length, which the norm undoes.
        along = (by_weight @ weight).view_as(scales)
        grad_inputs = (gradient * weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(scales)
        return grad_inputs, by_weight.sum(0), None


def inverse_rms(inputs: Tensor, eps: float) -> Tensor:
    """Return the factor by which the norm scales each row."""
    squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
    return squares.div_(inputs.shape[-1]).add_(eps).rsqrt_()


class CpuSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        gate, value = both.chunk(2, -1)
        activated = torch.nn.functional.silu(gate)
        ctx.save_for_backward(both, activated)
        return activated * value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        both, activated = ctx.saved_tensors
        gate, value = both.chunk(2, -1)
        grad_both = torch.empty_like(both)
        grad_gate, grad_value = grad_both.chunk(2, -1)
        torch.mul(gradient, activated, out=grad_value)
        torch.mul(gradient, value, out=grad_gate)
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_both
