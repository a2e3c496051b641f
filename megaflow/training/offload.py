"""Free the device memory under a set of tensors and bring it back, with every view of it intact."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """With `keep` off, the contents are dropped: gradients are zeroed before their next use anyway."""

    def __init__(self, keep: bool = True) -> None:
        self._keep = keep
        self._away: list[tuple[UntypedStorage, int, Tensor | None]] = []

    def put_away(self, tensors: Iterable[Tensor], but_not: Iterable[Tensor] = ()) -> None:
        spared = {tensor.untyped_storage().data_ptr() for tensor in but_not}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        for address, storage in storages.items():
            if storage.nbytes() and address not in spared:
                copy = None
                if self._keep:
                    copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
                    copy.untyped_storage().copy_(storage)
                self._away.append((storage, storage.nbytes(), copy))
                storage.resize_(0)

    def bring_back(self) -> None:
        while self._away:
            storage, size, copy = self._away.pop()
            storage.resize_(size)
            if copy is not None:
                storage.copy_(copy.untyped_storage())
