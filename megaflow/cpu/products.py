"""Matrix products by oneDNN. PyTorch gives fp32 to MKL, which on AMD processors can be half as fast."""

import torch
from torch import Tensor

_USUAL_ROWS = 32  # a hint for the layout; any number works


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without autograd."""
    if not _suits_onednn(inputs):
        return torch.nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for a matrix `right`, without autograd, on any device."""
    return linear(left, right.T) if left.device.type == "cpu" else left @ right


class PackedWeights:
    """Copies in oneDNN's own layout, which it would otherwise make anew for each product. That halves a decode step."""

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not _suits_onednn(inputs):
            return linear(inputs, weight, bias)
        if weight not in self._copies:
            self._copies[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
        return linear(inputs, self._copies[weight], bias)

    def forget(self) -> None:
        self._copies.clear()


def _suits_onednn(inputs: Tensor) -> bool:
    return inputs.dtype == torch.float32 and inputs.numel() > 0 and torch.backends.mkldnn.is_available()
