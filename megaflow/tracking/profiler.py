"""Record one step of one process with torch's profiler, as a trace or as a snapshot of the GPU's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from megaflow.config.schema.trainer import SNAPSHOT
from megaflow.internals.pytorch import dump_memory_snapshot, record_memory_history


class ProfileOrder(NamedTuple):
    """What a role's ranks are to record in a step."""

    tool: str
    role: str
    ranks: tuple[int, ...] | None  # None is all
    contents: tuple[str, ...]
    most_allocations: int
    folder: Path


class Profiler:
    """A trace has the work of the thread that began it, so all calls have to come from the one that computes."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._trace: profile | None = None

    def begin(self, order: ProfileOrder, rank: int, device: torch.device) -> None:
        if order.ranks is not None and rank not in order.ranks:
            return
        order.folder.mkdir(parents=True, exist_ok=True)
        name = f"{order.role}_rank{rank}"
        is_on_gpu = device.type == "cuda"
        if order.tool == SNAPSHOT and is_on_gpu:
            record_memory_history(order.most_allocations)
            self._path = order.folder / f"{name}.pickle"
            return
        self._trace = profile(
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if is_on_gpu else [])],
            profile_memory="memory" in order.contents or order.tool == SNAPSHOT,
            record_shapes="shapes" in order.contents,
            with_stack="stack" in order.contents,
        )
        self._trace.start()
        self._path = order.folder / f"{name}.json.gz"

    def end(self) -> None:
        """Write the file, if anything is being recorded."""
        path = self._path
        trace = self._trace
        self._path = self._trace = None
        if trace:
            trace.stop()
            trace.export_chrome_trace(str(path))
        elif path:
            dump_memory_snapshot(path)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Name a stretch of the trace. If it fails, as for want of memory, the file is written at once."""
        try:
            with record_function(name):
                yield
        except Exception:
            self.end()
            raise
