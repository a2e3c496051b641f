"""Free the device memory under a set of tensors and bring it back, with every view of it intact."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Literal

import torch
from torch import Tensor, UntypedStorage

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


class Offload:
    """`contents` says what has to be copied.

    Gradients are `disposable`, since they are zeroed before their next use. A frozen model's weights are `constant`,
    and so are copied to the host only once.
    """

    def __init__(self, contents: Literal["changing", "constant", "disposable"] = "changing") -> None:
        self._contents = contents
        self._away: list[tuple[UntypedStorage, int]] = []
        self._copy: HostBlocks | None = None
        self._unsent: deque[tuple[Tensor, Tensor]] = deque()
        self._stream: torch.cuda.Stream | None = None

    def put_away(self, tensors: Iterable[Tensor], but_not: Iterable[Tensor] = ()) -> None:
        if self._away:
            return
        self.finish()
        spared = {tensor.untyped_storage().data_ptr() for tensor in but_not}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._away = [(storage, storage.nbytes()) for at, storage in storages.items() if at not in spared]
        if self._contents != "disposable" and self._copy is None:
            self._copy = HostBlocks(list(self._bytes()))
        for storage, _ in self._away:
            storage.resize_(0)

    def bring_back(self) -> None:
        """Later work on the device queues behind the copies, so nothing waits here."""
        self.allocate()
        self.finish()

    def allocate(self) -> None:
        """Take the memory back. It holds nothing of use until `finish`."""
        for storage, size in self._away:
            storage.resize_(size)
        if self._away and self._copy is not None:
            self._unsent.extend(self._copy.pairs(list(self._bytes())))
            device = self._away[0][0].device
            if device.type == "cuda":
                self._stream = self._stream or torch.cuda.Stream(device)
                self._stream.wait_stream(torch.cuda.current_stream())  # whose work may still use that memory
        self._away = []
        if self._contents != "constant":
            self._copy = None

    def send(self, share: float) -> None:
        """Start to copy a share of what is still on the host, beside the device's other work.

        All copies to a device take turns, so sending everything at once would hold up the inputs of that work.
        """
        if not self._unsent:
            return
        due = share * sum(len(on_host) for _, on_host in self._unsent)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            while due > 0:
                on_device, on_host = self._unsent.popleft()
                on_device.copy_(on_host, non_blocking=True)
                due -= len(on_host)

    def finish(self) -> None:
        """Send the rest, and have the device's later work wait for it."""
        self.send(1)
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _bytes(self) -> Iterator[Tensor]:
        for storage, _ in self._away:
            yield torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
