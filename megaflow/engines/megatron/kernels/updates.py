"""Add an adapter's small update to a layer's output without losing it.

The output lies on bf16's values, so rounding the sum to the nearest would undo every update under half a step.
Here a hash of the sum decides whether it is rounded up or down, with chances that keep the update on average.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS = 1024
_MIXER = tl.constexpr(0x2C1B3C6D)  # odd, and without a pattern in its bits
_LOW_BITS = tl.constexpr(0xFFFF)
_HIGH_BITS = tl.constexpr(-0x10000)


def add_update(output: Tensor, update: Tensor) -> Tensor:
    if output.dtype != torch.bfloat16:
        return output + update
    return _Sum.apply(output.contiguous(), update.contiguous())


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


@triton.jit(do_not_specialize=["count"])
def _add(output: tl.tensor, update: tl.tensor, result: tl.tensor, count: int, ELEMENTS: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    is_inside = index < count
    total = tl.load(output + index, is_inside).to(tl.float32) + tl.load(update + index, is_inside).to(tl.float32)
    bits = total.to(tl.int32, bitcast=True)
    thresholds = (bits * _MIXER >> 16) & _LOW_BITS
    rounded = ((bits + thresholds) & _HIGH_BITS).to(tl.float32, bitcast=True)
    tl.store(result + index, tl.where(total != total, total, rounded), is_inside)
