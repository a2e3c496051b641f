"""A buffer that another process on the same device can read: CUDA IPC on a GPU, shared memory on a CPU."""

import os
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from megaflow.weights.allocator import fixed_segments

type Handle = Callable[[], Tensor]


def shared_buffer(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Handle]:
    """Return the buffer, and a function to pickle that opens it elsewhere, once, for as long as the buffer lives."""
    if device.type == "cuda":
        # Trainer and engine see the same CUDA_VISIBLE_DEVICES, so the device index in the handle holds for both.
        with fixed_segments():
            buffer = torch.empty(size, dtype=dtype, device=device)
        rebuild, arguments = reduce_tensor(buffer)
        return buffer, partial(rebuild, *arguments)
    # Anonymous memory has no name in /dev/shm, so even SIGKILL leaves nothing behind.
    descriptor = os.memfd_create("megaflow-weights")
    handle = partial(_map, f"/proc/{os.getpid()}/fd/{descriptor}", size, dtype)
    buffer = handle()
    weakref.finalize(buffer, os.close, descriptor)
    return buffer, handle


def _map(path: str, size: int, dtype: torch.dtype) -> Tensor:
    return torch.from_file(path, shared=True, size=size, dtype=dtype)
