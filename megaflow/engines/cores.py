"""What makes a process quick on a CPU."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def use_cores(threads: int) -> None:
    """Set the threads, and keep freed memory for reuse: faulting pages in anew can cost as much as the arithmetic."""
    torch.set_num_threads(threads)
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def sharing_cores(with_another: bool) -> Iterator[None]:
    """Two processes that each want all cores are slower than one after the other, since waiting threads spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // 2, 1) if with_another else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
