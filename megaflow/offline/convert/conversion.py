"""One conversion, from the checks to the finished folder."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from rich import progress
from rich.console import Console
from torch import Tensor

from megaflow.checkpoint.manifest import COMPANIONS, TENSORS, publish
from megaflow.errors import UserError
from megaflow.models.hub import find_folder
from megaflow.offline.convert.architecture import HEAD_BIAS
from megaflow.offline.convert.megatron_keys import to_megatron
from megaflow.offline.convert.sources import SourceModel, open_source
from megaflow.offline.convert.tiles import Tiled
from megaflow.offline.convert.torch_dist import write_torch_dist
from megaflow.weights.export import staged, stream_weights, write_companions


def convert(
    source: str,
    target: Path,
    to: Literal["hf", "megatron"] = "hf",
    dtype: torch.dtype | None = None,
    overwrite: bool = False,
    hf_config: Path | None = None,
) -> None:
    """Convert a model or a checkpoint. Without `dtype`, every tensor keeps its own."""
    try:
        target = target.expanduser().resolve()
        folder = find_folder(source, "SOURCE").resolve()
        _check_target(target, folder, overwrite)
        opened = open_source(folder, hf_config and hf_config.expanduser(), print)
        files = {tile.path for tensor in opened.tensors.values() for tile in tensor.tiles}
        for path in opened.model.folder, *files:  # either may lie outside SOURCE, or be linked to from there
            if path.resolve().is_relative_to(target):
                raise UserError(f"replacing {target} would destroy {path}, which the conversion reads")
        if to == "megatron" and HEAD_BIAS in opened.tensors:
            raise UserError(f"the tensor {HEAD_BIAS} has no place in megaflow's value head; only --to hf keeps it")
        print(f"Reading {opened.description}", flush=True)
        with staged(target, replace=overwrite) as partial:
            (_write_hf if to == "hf" else _write_megatron)(partial, opened, dtype)
    except OSError as error:
        raise UserError(f"could not convert {source} to {target}: {error}") from None
    spec = opened.model.spec
    size = sum(tensor.size for tensor in opened.tensors.values())
    print(f"Wrote {target}: {spec.family} with a {spec.head} head, {size:,} parameters")


def _check_target(target: Path, source: Path, overwrite: bool) -> None:
    if source.is_relative_to(target):
        raise UserError(f"TARGET {target} is or contains SOURCE; name another folder")
    if not target.exists():
        return
    if not overwrite:
        raise UserError(f"{target} exists; name another folder, or pass --overwrite to replace it")
    is_earlier_result = target.name not in (COMPANIONS, "final") and (target / "config.json").exists()
    if target.is_relative_to(source) and not is_earlier_result:
        raise UserError(f"TARGET {target} is a part of SOURCE, which is never overwritten")
    if Path.cwd().is_relative_to(target):
        raise UserError(f"TARGET {target} is or contains the current folder, which is never overwritten")


def _write_hf(folder: Path, source: SourceModel, dtype: torch.dtype | None) -> None:
    tensors = source.tensors
    write_companions(folder, source.model, dtype or _main_dtype(source), head_bias=HEAD_BIAS in tensors)
    outline = {name: torch.empty(t.shape, dtype=dtype or t.dtype, device="meta") for name, t in tensors.items()}
    with _reader(list(tensors.values()), dtype) as read:
        stream_weights(folder, outline, lambda name: read(name, tensors[name]))


def _write_megatron(folder: Path, source: SourceModel, dtype: torch.dtype | None) -> None:
    spec = source.model.spec
    main = dtype or _main_dtype(source)
    write_companions(folder / COMPANIONS, source.model, main)
    chunks = list(to_megatron(source.tensors, spec))
    with _reader([chunk.data for chunk in chunks], dtype) as read:
        write_torch_dist(folder / TENSORS, chunks, dtype, read)
    publish(folder, {"head": spec.head, "dtype": str(main).removeprefix("torch."), "optimizer_updates": None})


def _main_dtype(source: SourceModel) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in source.tensors.values():
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]


@contextmanager
def _reader(tensors: list[Tiled], dtype: torch.dtype | None) -> Iterator[Callable[[str, Tiled], Tensor]]:
    """Reads and casts one of `tensors` at a time, under a progress bar."""
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(*columns, progress.TimeRemainingColumn(), console=Console(file=sys.stderr)) as bar:
        task = bar.add_task("", total=sum(tensor.size * tensor.dtype.itemsize for tensor in tensors))

        def read(name: str, tiled: Tiled) -> Tensor:
            stored = tiled.read()
            cast = stored.to(dtype or stored.dtype)
            if cast is not stored and _has_infinity(cast) and not _has_infinity(stored):
                raise UserError(f"the tensor {name} has values too large for {str(dtype).removeprefix('torch.')}")
            bar.advance(task, stored.nbytes)
            return cast

        yield read


def _has_infinity(tensor: Tensor) -> bool:
    return any(extreme.isinf() for extreme in tensor.aminmax())
