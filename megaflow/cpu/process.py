"""What makes a process quick on a CPU."""

import ctypes

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def use_cores(threads: int) -> None:
    """Also has freed memory kept for reuse, as on a GPU: faulting pages in anew can cost as much as the arithmetic."""
    torch.set_num_threads(threads)
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
