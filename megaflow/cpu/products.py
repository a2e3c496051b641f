"""Matrix products by the library that is quickest on this processor.

PyTorch gives fp32 to MKL, which does not use AVX-512 on AMD's processors and is then half as fast as oneDNN.
Without AVX-512, MKL is the quicker one, unless the weight is already in oneDNN's layout.
"""

import torch
from torch import Tensor
from torch.backends import cpu, mkldnn

from megaflow.internals.pytorch import in_onednn_layout, onednn_linear

_USUAL_ROWS = 32  # a hint for the layout; any number works
_BLOCK_ELEMENTS = 1 << 21
_HAS_AVX512 = cpu.get_cpu_capability() == "AVX512"


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply by a weight without autograd, on any device."""
    if _is_quicker_in_onednn(inputs):
        return onednn_linear(inputs, weight, bias)
    return torch.nn.functional.linear(inputs, weight, bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for a matrix `right`."""
    return linear(left, right.T)


def accumulate_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`. All three are matrices of one type, on any device."""
    if not _is_quicker_in_onednn(left):
        total.addmm_(left, right)
        return
    # oneDNN returns a new tensor. In blocks, that is never as large as a vocabulary's weight.
    rows = max(_BLOCK_ELEMENTS // total.shape[1], 1)
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part += product(factor, right)


class PackedWeights:
    """Copies in oneDNN's own layout, which it would otherwise make anew each time: half the cost, for few rows."""

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The product is in the type of `inputs`, which may be wider than the weight's."""
        if not _suits_onednn(inputs):
            return linear(inputs, weight.to(inputs.dtype), bias)
        if weight not in self._copies:
            self._copies[weight] = in_onednn_layout(weight.detach().float(), _USUAL_ROWS)
        return onednn_linear(inputs, self._copies[weight], bias)

    def forget(self) -> None:
        self._copies.clear()


def _is_quicker_in_onednn(inputs: Tensor) -> bool:
    return _HAS_AVX512 and _suits_onednn(inputs)


def _suits_onednn(inputs: Tensor) -> bool:
    return inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() > 0 and mkldnn.is_available()
