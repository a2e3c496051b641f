"""What makes a process quick on a CPU."""

import ctypes

import torch
from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def use_cores(threads: int) -> None:
    """Also has freed memory kept for reuse, as on a GPU: faulting pages in anew can cost as much as the arithmetic."""
    torch.set_num_threads(threads)
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without autograd. PyTorch gives fp32 to MKL, which on AMD processors is half as fast as oneDNN for few rows."""
    if inputs.dtype != torch.float32 or not inputs.numel() or not torch.backends.mkldnn.is_available():
        return torch.nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
