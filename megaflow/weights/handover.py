"""A buffer that other processes on the same device can read: CUDA IPC on a GPU, shared memory on a CPU."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from megaflow.internals.pytorch import allocator_settings, set_allocator_options

_OPTION = "expandable_segments"
type Handle = Callable[[], Tensor]


def expand_segments() -> None:
    """Turn expandable segments on, unless the user has chosen. Without them, ragged batches fragment the memory."""
    if _is_native() and not any(_OPTION in option for option in _options()):
        _switch(True)


@contextmanager
def fixed_segments() -> Iterator[None]:
    """Allocate outside expandable segments. To share one of those takes `pidfd_getfd`, which containers refuse."""
    if not (_is_native() and allocator_settings()[_OPTION]):
        yield
        return
    _switch(False)
    try:
        yield
    finally:
        _switch(True)


def _is_native() -> bool:
    """The other backend, `cudaMallocAsync`, has no segments."""
    return torch.cuda.get_allocator_backend() == "native"


def _options() -> list[str]:
    """Return the options that were given last, in the environment or at run time."""
    return [option for option in allocator_settings()["PYTORCH_CUDA_ALLOC_CONF"].split(",") if option.strip()]


def _switch(is_on: bool) -> None:
    # PyTorch resets some options, such as max_split_size_mb, whenever they are left out.
    others = [option for option in _options() if _OPTION not in option]
    set_allocator_options(",".join([*others, f"{_OPTION}:{is_on}"]))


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
