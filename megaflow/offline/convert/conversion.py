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
from megaflow.models.files import ADAPTER_CONFIG, Tiled
from megaflow.models.hub import find_folder
from megaflow.models.spec import Weight
from megaflow.offline.convert.sources import HEAD_BIAS, SavedAdapters, SourceModel, find_role, open_merged, open_source
from megaflow.offline.convert.torch_dist import to_megatron, write_torch_dist
from megaflow.weights.adapter_export import write_adapter
from megaflow.weights.export import staged, write_checkpoint_companions, write_companions, write_weights


def convert(
    source: str,
    target: Path,
    to: Literal["hf", "megatron", "adapter"] = "hf",
    dtype: torch.dtype | None = None,
    overwrite: bool = False,
    hf_config: Path | None = None,
    base: str | None = None,
) -> None:
    """Convert a model or a checkpoint. Without `dtype`, every tensor keeps its own, and quantised ones get bf16.

    `base` names the model that a LoRA checkpoint was trained on, if it is no longer where it was.
    """
    try:
        target = target.expanduser().resolve()
        folder = find_folder(source, "SOURCE").resolve()
        _check_target(target, folder, overwrite)
        role = find_role(folder, print)
        adapters = SavedAdapters.of(role)
        if to == "adapter":
            _write_adapter(target, role, adapters, dtype, overwrite)
            return
        if adapters:
            opened = open_merged(adapters, base)
        else:
            opened = open_source(role, hf_config and hf_config.expanduser(), dtype or torch.bfloat16)
        files = {tile.path for tensor in (*opened.weights.values(), *opened.others.values()) for tile in tensor.tiles}
        for path in opened.model.folder, *files:  # either may lie outside SOURCE, or be linked to from there
            if path.resolve().is_relative_to(target):
                raise UserError(f"replacing {target} would destroy {path}, which the conversion reads")
        if to == "megatron" and HEAD_BIAS in opened.others:
            raise UserError(f"the tensor {HEAD_BIAS} has no place in megaflow's value head; only --to hf keeps it")
        print(f"Reading {opened.description}", flush=True)
        with staged(target, replace=overwrite) as partial:
            (_write_hf if to == "hf" else _write_megatron)(partial, opened, dtype)
    except OSError as error:
        raise UserError(f"could not convert {source} to {target}: {error}") from None
    spec = opened.model.spec
    size = sum(tensor.size for tensor in (*opened.weights.values(), *opened.others.values()))
    print(f"Wrote {target}: {spec.family} with a {spec.head} head, {size:,} parameters")


def _check_target(target: Path, source: Path, overwrite: bool) -> None:
    if source.is_relative_to(target):
        raise UserError(f"TARGET {target} is or contains SOURCE; name another folder")
    if not target.exists():
        return
    if not overwrite:
        raise UserError(f"{target} exists; name another folder, or pass --overwrite to replace it")
    has_config = (target / "config.json").exists() or (target / ADAPTER_CONFIG).exists()
    is_earlier_result = target.name not in (COMPANIONS, "final", "adapter") and has_config
    if target.is_relative_to(source) and not is_earlier_result:
        raise UserError(f"TARGET {target} is a part of SOURCE, which is never overwritten")
    if Path.cwd().is_relative_to(target):
        raise UserError(f"TARGET {target} is or contains the current folder, which is never overwritten")


def _write_adapter(
    target: Path, role: Path, adapters: SavedAdapters | None, dtype: torch.dtype | None, overwrite: bool
) -> None:
    if adapters is None:
        finished = role.with_name("adapter")
        hint = f"; this run's last adapter is in {finished}" if role.name == "final" and finished.is_dir() else ""
        raise UserError(f"--to adapter needs a checkpoint of a LoRA run, and {role} is none{hint}")
    with staged(target, replace=overwrite) as partial:
        tensors = ((name, tensor.read()) for name, tensor in adapters.tensors.items())
        write_adapter(partial, adapters.model, dtype or adapters.dtype, tensors)
    print(f"Wrote {target}: an adapter of {sum(tensor.size for tensor in adapters.tensors.values()):,} parameters")


def _write_hf(folder: Path, source: SourceModel, dtype: torch.dtype | None) -> None:
    weights = source.weights
    write_companions(folder, source.model, dtype or _main_dtype(source), head_bias=HEAD_BIAS in source.others)

    def dtype_of(weight: Weight) -> torch.dtype:
        return weights[weight].dtype if dtype is None or weight.kind.is_buffer else dtype

    with _reader(list(weights.values())) as read:
        tensors = ((weight, read(weight.name, tiled, dtype_of(weight))) for weight, tiled in weights.items())
        write_weights(folder, source.model, tensors, dtype_of, source.others)


def _write_megatron(folder: Path, source: SourceModel, dtype: torch.dtype | None) -> None:
    spec = source.model.spec
    main = dtype or _main_dtype(source)
    write_checkpoint_companions(folder / COMPANIONS, source.model, main, source.others)
    chunks = list(to_megatron(source.weights, spec, dtype))
    with _reader([chunk.data for chunk in chunks]) as read:
        write_torch_dist(folder / TENSORS, chunks, read)
    publish(folder, {"head": spec.head, "dtype": str(main).removeprefix("torch."), "optimizer_updates": None})


def _main_dtype(source: SourceModel) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in source.weights.values():
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]


@contextmanager
def _reader(tensors: list[Tiled]) -> Iterator[Callable[[str, Tiled, torch.dtype], Tensor]]:
    """Yield a function that reads and casts one of `tensors` at a time, under a progress bar."""
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(*columns, progress.TimeRemainingColumn(), console=Console(file=sys.stderr)) as bar:
        task = bar.add_task("", total=sum(tensor.size * tensor.dtype.itemsize for tensor in tensors))

        def read(name: str, tiled: Tiled, dtype: torch.dtype) -> Tensor:
            stored = tiled.read()
            cast = stored.to(dtype)
            if cast is not stored and _has_infinity(cast) and not _has_infinity(stored):
                raise UserError(f"the tensor {name} has values too large for {str(dtype).removeprefix('torch.')}")
            bar.advance(task, stored.nbytes)
            return cast

        yield read


def _has_infinity(tensor: Tensor) -> bool:
    return any(extreme.isinf() for extreme in tensor.aminmax())
