"""Matrix products by oneDNN. PyTorch gives fp32 to MKL, which on AMD processors can be half as fast."""

import torch
from torch import Tensor
from torch.backends import mkldnn

from megaflow.internals.pytorch import in_onednn_layout, onednn_linear

_USUAL_ROWS = 32  # a hint for the layout; any number works


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply by a weight without autograd, on any device."""
    if not _suits_onednn(inputs):
        return torch.nn.functional.linear(inputs, weight, bias)
    return onednn_linear(inputs, weight, bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for a matrix `right`."""
    return linear(left, right.T)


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
        return linear(inputs, self._copies[weight], bias)

    def forget(self) -> None:
        self._copies.clear()


def _suits_onednn(inputs: Tensor) -> bool:
    return inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() > 0 and mkldnn.is_available()
