"""The expandable segments of PyTorch's CUDA allocator."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megaflow.internals.pytorch import allocator_settings, set_allocator_options

_OPTION = "expandable_segments"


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
