"""All the private names of PyTorch that megaflow calls."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def allocator_settings() -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot()["allocator_settings"])


def set_allocator_options(options: str) -> None:
    torch._C._accelerator_setAllocatorSettings(options)


def record_memory_history(most_entries: int) -> None:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=most_entries, clear_history=True)


def dump_memory_snapshot(path: Path) -> None:
    """Write what has been recorded, and record no more."""
    torch.cuda.memory._dump_snapshot(str(path))
    torch.cuda.memory._record_memory_history(enabled=None)


def assert_without_waiting(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def scale_all(tensors: list[Tensor], factor: Any) -> None:
    """Multiply the tensors in place, with few kernels."""
    torch._foreach_mul_(tensors, factor)


def zeros_without_memory(like: Tensor) -> Tensor:
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def disable_compiler() -> None:
    torch._dynamo.config.disable = True


def world_backend(device: torch.device) -> Any:
    """Return the gloo or NCCL backend behind the default process group."""
    assert dist.group.WORLD is not None
    return dist.group.WORLD._get_backend(device)


def start_nccl_group(backend: Any) -> None:
    backend._start_coalescing()


def end_nccl_group(backend: Any) -> Any:
    """Return one work for all the operations since `start_nccl_group`."""
    return backend._end_coalescing()
