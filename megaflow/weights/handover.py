"""A buffer that other processes on the same device can read: CUDA IPC on a GPU, shared memory on a CPU."""

import os
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from megaflow.weights.allocator import fixed_segments

type Handle = Callable[[], Tensor]


def shared_buffer(size: int, dtype: torch.dtype, device: torch.device, readers: int) -> tuple[Tensor, list[Handle]]:
    """Return the buffer, and for each reader a function to pickle that opens it, once, for as long as it lives.

    CUDA keeps the buffer until each of them has been opened and closed.
    """
    if not readers:
        return torch.empty(size, dtype=dtype, device=device), []
    if device.type == "cuda":
        # A pool's workers see the same CUDA_VISIBLE_DEVICES, so the device index in the handle holds for both.
        with fixed_segments():
            buffer = torch.empty(size, dtype=dtype, device=device)
        reductions = [reduce_tensor(buffer) for _ in range(readers)]  # each counts one reader's reference
        return buffer, [partial(rebuild, *arguments) for rebuild, arguments in reductions]
    # Anonymous memory has no name in /dev/shm, so even SIGKILL leaves nothing behind.
    descriptor = os.memfd_create("megaflow-weights")
    handle = partial(_map, f"/proc/{os.getpid()}/fd/{descriptor}", size, dtype)
    buffer = handle()
    weakref.finalize(buffer, os.close, descriptor)
    return buffer, [handle] * readers


def _map(path: str, size: int, dtype: torch.dtype) -> Tensor:
    return torch.from_file(path, shared=True, size=size, dtype=dtype)
