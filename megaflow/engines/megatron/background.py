"""Write a distributed checkpoint from copies on the host, in a thread, while the training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as strategies
from torch.distributed import checkpoint

from megaflow.checkpoint.manifest import checksum
from megaflow.internals.megatron import entries_to_write
from megaflow.weights.rendezvous import peer_timeout

type WhenWritten = Callable[[dict[Path, str]], None]  # it gets the checksums of the ranks' files


class BackgroundWriter:
    """All ranks make the same calls. At most one checkpoint is being written at a time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._group: Any = None
        self._writing: Future[None] | None = None

    def begin(self, entries: dict[str, Any], folder: Path, when_written: WhenWritten) -> None:
        """Return once the entries' tensors may change. The first rank calls `when_written` when all have written."""
        self.finish()
        if self._group is None:  # the thread's collectives must not mix with those of the training
            self._group = dist.new_group(backend="gloo", timeout=peer_timeout())
        folder.mkdir(parents=True, exist_ok=True)
        copier = _HostCopier()
        dist_checkpointing.save(entries, str(folder), copier)
        self._writing = self._thread.submit(self._write, copier.copies, folder, when_written)

    def check(self) -> None:
        """Raise the failure of the write, if it has failed by now."""
        if self._writing is not None and self._writing.done():
            self.finish()

    def finish(self) -> None:
        """Wait for the write. One that has failed raises at every call, so that it never passes for whole."""
        if self._writing is not None:
            self._writing.result()

    def _write(self, copies: dict[str, Any], folder: Path, when_written: WhenWritten) -> None:
        # Copying ahead would open a CUDA context from this thread, on the node's first GPU.
        writer = checkpoint.FileSystemWriter(folder, per_thread_copy_ahead=0)
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            checkpoint.save(copies, storage_writer=writer, planner=planner, process_group=self._group)
        except checkpoint.CheckpointException as failure:  # it is no Exception, so nothing above would report it
            rank, (cause, _) = min(failure.failures.items())
            raise OSError(f"rank {rank} could not write to {folder}: {cause}") from cause
        finally:
            copies.clear()
        # Each rank reads back its own files, which are still in its node's cache.
        own = {path: checksum(path) for path in folder.glob(f"__{self._group.rank()}_*.distcp")}
        by_rank: list[Any] = [None] * self._group.size()
        dist.all_gather_object(by_rank, own, self._group)
        if self._group.rank() == 0:
            when_written({path: digest for files in by_rank for path, digest in files.items()})


class _HostCopier(strategies.TorchDistSaveShardedStrategy):
    """Where Megatron's strategy writes what this rank is to write, this one copies it.

    Megatron's own way to save in the background needs a further package and a process for each rank.
    """

    def save(self, entries: dict[str, Any], checkpoint_dir: Path) -> None:
        own = entries_to_write(entries)
        for pieces in own.values():
            for piece in pieces:
                if isinstance(piece, ShardedTensor):
                    piece.data = _copy_to_host(piece.data.detach())
        self.copies = strategies.mcore_to_pyt_state_dict(own)


def _copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy asks for huge pages, which PyTorch does not. Faults on small pages would lengthen the stall."""
    memory = torch.from_numpy(np.empty(tensor.numel(), f"i{tensor.element_size()}"))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
