"""Free the device memory under a set of tensors and bring it back, with every view of it intact."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

# PyTorch rounds each pinned block up to a power of two, so one large copy could take twice its size.
_BLOCK_BYTES = 256 << 20


class Offload:
    """With `keep` off, the contents are dropped: gradients are zeroed before their next use anyway."""

    def __init__(self, keep: bool = True) -> None:
        self._keep = keep
        self._away: list[tuple[UntypedStorage, int, list[Tensor]]] = []

    def put_away(self, tensors: Iterable[Tensor], but_not: Iterable[Tensor] = ()) -> None:
        spared = {tensor.untyped_storage().data_ptr() for tensor in but_not}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        for address, storage in storages.items():
            if storage.nbytes() and address not in spared:
                blocks = _blocks(storage) if self._keep else ()
                copies = [torch.empty(len(b), dtype=b.dtype, pin_memory=b.is_cuda).copy_(b) for b in blocks]
                self._away.append((storage, storage.nbytes(), copies))
                storage.resize_(0)

    def bring_back(self) -> None:
        while self._away:
            storage, size, copies = self._away.pop()
            for block, copy in zip(_blocks(storage.resize_(size)), copies, strict=self._keep):
                block.copy_(copy)


def _blocks(storage: UntypedStorage) -> tuple[Tensor, ...]:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(_BLOCK_BYTES)
