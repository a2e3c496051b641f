"""Megatron's `torch_dist` format: chunks written by `torch.save`, end to end, and a pickled index of them."""

import json
import pickle
import re
from collections.abc import Callable, Iterable
from functools import reduce
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from megaflow.errors import UserError
from megaflow.models.files import Shape, Tiled
from megaflow.offline.convert.pickles import Archive, kind_of, parsing, unpickle

_INDEX = ".metadata"
_BACKEND = "metadata.json"
_DATA = "__0_0.distcp"
_COMMON_STATE = "common_state/shard_0_1"
_NOT_WEIGHTS = re.compile(r"^(chained_\d+\.)*optimizer\.|^rng_state|^rerun_state_machine|\._extra_state")


class Chunk(NamedTuple):
    """`data`, which is from the tensor `name`, belongs at `corner` of the stored tensor `key`."""

    key: str
    shape: Shape
    corner: Shape
    name: str
    data: Tiled
    dtype: torch.dtype  # in which to write it


def is_torch_dist(folder: Path) -> bool:
    return (folder / _INDEX).exists() or any(folder.glob("*.distcp"))


def read_torch_dist(folder: Path) -> dict[str, Tiled]:
    """Return the model's tensors, by Megatron's keys."""
    if (folder / _BACKEND).exists():
        with parsing(folder / _BACKEND):
            if (backend := json.loads((folder / _BACKEND).read_bytes())["sharded_backend"]) != "torch_dist":
                raise UserError(f"{folder} is in Megatron's format {backend}; only torch_dist is read")
    with parsing(folder / _INDEX), (folder / _INDEX).open("rb") as file:
        index = unpickle(file).state
        places = {
            (chunk.state["fqn"], chunk.state.get("offset")): place.state
            for chunk, place in index["storage_data"].items()
        }
        _check_sizes(folder, places.values())
        tensors = {}
        for key, entry in index["state_dict_metadata"].items():
            if kind_of(entry) == "TensorStorageMetadata" and not _NOT_WEIGHTS.search(key):
                boxes = {chunk.state["offsets"]: chunk.state["sizes"] for chunk in entry.state["chunks"]}
                parts = [(at, _chunk(folder, key, shape, places[key, at])) for at, shape in boxes.items()]
                tensors[key] = Tiled.of(entry.state["size"], parts)
    return tensors


def write_torch_dist(folder: Path, chunks: list[Chunk], read: Callable[[str, Tiled, torch.dtype], Tensor]) -> None:
    """Write the chunks one by one, because torch's own writer wants the whole state dict in memory."""
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

    by_key: dict[str, list[Chunk]] = {}
    for chunk in chunks:
        by_key.setdefault(chunk.key, []).append(chunk)
    folder.mkdir()
    with (folder / _DATA).open("wb") as file:
        entries: dict[str, Any] = {_COMMON_STATE: metadata.BytesStorageMetadata()}
        places = {metadata.MetadataIndex(_COMMON_STATE): _StorageInfo(_DATA, *_append(file, [{}]))}
        for key, own in by_key.items():
            common = reduce(torch.promote_types, (chunk.dtype for chunk in own))
            boxes = []
            for number, (_, shape, corner, name, data, _) in enumerate(own):
                size = (1,) * (len(shape) - len(data.shape)) + data.shape
                boxes.append(metadata.ChunkStorageMetadata(torch.Size(corner), torch.Size(size)))
                place = _append(file, read(name, data, common).view(size))
                places[metadata.MetadataIndex(key, corner, number)] = _StorageInfo(_DATA, *place)
            entries[key] = metadata.TensorStorageMetadata(metadata.TensorProperties(common), torch.Size(shape), boxes)
    index = metadata.Metadata(entries, storage_data=places, version=CURRENT_DCP_VERSION)
    (folder / _INDEX).write_bytes(pickle.dumps(index))
    (folder / _BACKEND).write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))


def _check_sizes(folder: Path, places: Iterable[dict[str, Any]]) -> None:
    ends: dict[Path, int] = {}
    for place in places:
        path = folder / place["relative_path"]
        ends[path] = max(ends.get(path, 0), place["offset"] + place["length"])
    for path, end in ends.items():
        with parsing(path):
            if (size := path.stat().st_size) < end:
                raise UserError(f"{path} is cut off: it has {size} bytes, not {end}")


def _chunk(folder: Path, key: str, shape: Shape, place: dict[str, Any]) -> Tiled:
    with parsing(path := folder / place["relative_path"]):
        archive = Archive(path, place["offset"], place["length"])
        if (tensor := archive.tensor(key, archive.content)).shape != shape:
            raise ValueError(f"a chunk of {key} has the shape {tensor.shape}, not {shape}")
        return tensor


def _append(file: IO[bytes], value: Any) -> tuple[int, int]:
    start = file.tell()
    try:
        torch.save(value, file)
    except RuntimeError as error:  # closing the archive fails too, and hides a full disk or an interrupt
        raise (error.__context__ or error) from None
    return start, file.tell() - start
