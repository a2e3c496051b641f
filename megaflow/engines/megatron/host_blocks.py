"""A copy of many device buffers in a few blocks of pinned host memory, made with one wait."""

from collections.abc import Iterator

import torch
from torch import Tensor

# PyTorch rounds each pinned allocation up to a power of two, so a copy of its own for each buffer could take double.
_BLOCK_BYTES = 256 << 20


class HostBlocks:
    """The buffers are flat tensors of bytes on one device. They lie end to end in the blocks."""

    def __init__(self, buffers: list[Tensor]) -> None:
        on_gpu = any(buffer.is_cuda for buffer in buffers)
        total = sum(map(len, buffers))
        sizes = [min(total - start, _BLOCK_BYTES) for start in range(0, total, _BLOCK_BYTES)]
        self._blocks = [torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu) for size in sizes]
        for on_device, on_host in self.pairs(buffers):
            on_host.copy_(on_device, non_blocking=True)
        if on_gpu:
            torch.cuda.current_stream().synchronize()

    def pairs(self, buffers: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each stretch of some buffers of the same sizes, with its copy on the host."""
        position = 0
        for rest in buffers:
            while len(rest):
                block, start = divmod(position, _BLOCK_BYTES)
                on_host = self._blocks[block][start : start + len(rest)]
                yield rest[: len(on_host)], on_host
                rest = rest[len(on_host) :]
                position += len(on_host)
