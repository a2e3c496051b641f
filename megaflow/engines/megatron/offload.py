"""Free the device memory under a set of tensors and bring it back, with every view of it intact."""

from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor, UntypedStorage

from megaflow.engines.megatron.host_blocks import HostBlocks


class Offload:
    """`contents` says what has to be copied.

    Gradients are `disposable`, since they are zeroed before their next use. A frozen model's weights are `constant`,
    and so are copied to the host only once.
    """

    def __init__(self, contents: Literal["changing", "constant", "disposable"] = "changing") -> None:
        self._contents = contents
        self._away: list[tuple[UntypedStorage, int]] = []
        self._copy: HostBlocks | None = None

    def put_away(self, tensors: Iterable[Tensor], but_not: Iterable[Tensor] = ()) -> None:
        if self._away:
            return
        spared = {tensor.untyped_storage().data_ptr() for tensor in but_not}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._away = [(storage, storage.nbytes()) for at, storage in storages.items() if at not in spared]
        if self._contents != "disposable" and self._copy is None:
            self._copy = HostBlocks(list(self._bytes()))
        for storage, _ in self._away:
            storage.resize_(0)

    def bring_back(self) -> None:
        for storage, size in self._away:
            storage.resize_(size)
        if self._away and self._copy is not None:
            self._copy.restore(list(self._bytes()))
        self._away = []
        if self._contents != "constant":
            self._copy = None

    def _bytes(self) -> Iterator[Tensor]:
        for storage, _ in self._away:
            yield torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
