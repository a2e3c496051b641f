"""Matrix products whose results are kept in fp32, and products with one matrix for each expert."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear


def product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` without rounding it to the inputs' dtype. Autograd does not follow this."""
    if _is_narrow_on_gpu(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the fp32 matrix `total`, with no temporary of its size."""
    if _is_narrow_on_gpu(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())


def add_weight_gradient(inputs: Tensor, grad_outputs: Tensor, main_grad: Tensor) -> None:
    """Add a linear layer's gradient to the fp32 total of its weight."""
    add_product(main_grad, grad_outputs.T, inputs)


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Pass the first `counts[0]` rows through `weights[0]`, the next `counts[1]` through `weights[1]`, and so on."""
    if not len(rows):  # the weights still need a gradient
        return linear(rows, weights[0])
    if _is_narrow_on_gpu(rows):
        ends = counts.to(rows.device).cumsum(0, dtype=torch.int32)
        return grouped_mm(rows, weights.transpose(1, 2), offs=ends)
    groups = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    return torch.cat([linear(group, weight) for group, weight in groups])


def _is_narrow_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.bfloat16
