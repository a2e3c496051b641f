"""Read and write Megatron's `torch_dist` format, and translate its keys to and from Hugging Face's by the weight map.

Its files are chunks written by `torch.save`, end to end, and a pickled index of them. They hold each parameter as one
rank would with no parallelism, stacked over layers if these are alike, and then over experts.
"""

import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from megaflow.errors import UserError
from megaflow.models.architecture import Kind
from megaflow.models.blocks import LM_HEAD
from megaflow.models.files import Shape, Tiled, put
from megaflow.models.spec import ModelSpec, Weight
from megaflow.offline.convert.pickles import Archive, kind_of, parsing, unpickle
from megaflow.weights.shards import megatron_pieces, megatron_vocab
from megaflow.weights.transformer_engine_names import plain_name, with_fused_norms

_INDEX = ".metadata"
_BACKEND = "metadata.json"
_DATA = "__0_0.distcp"
_COMMON_STATE = "common_state/shard_0_1"
_NOT_WEIGHTS = re.compile(r"^(chained_\d+\.)*optimizer\.|^rng_state|^rerun_state_machine|\._extra_state")

_STACKS = {r"^decoder\.layers\.(?!\d)": "decoder.layers.{}.", r"experts\.experts\.(?!\d)": "experts.local_experts.{}."}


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


def from_megatron(stored: dict[str, Tiled], spec: ModelSpec) -> dict[str, Tiled]:
    """Rename and split Megatron's tensors. What the map does not know keeps its name, for the check to report."""
    parameters = dict(item for key, tensor in stored.items() for item in _unstack(key, tensor))
    pieces = {kind: megatron_pieces(spec, kind, 1, 0) for kind in spec.kinds}
    tensors = {}
    unknown = dict(parameters)
    for weight in spec.weights():
        kind = weight.kind
        name = weight.kind.megatron.format(layer=weight.layer, expert=weight.expert)
        if (parameter := parameters.get(name)) is None:
            continue
        unknown.pop(name, None)
        if kind.split == "vocab" and parameter.shape > spec.shape(kind):  # padded to suit the writer's layout
            parameter = parameter.narrow(0, 0, spec.vocab)
        if parameter.shape != (expected := _fused_shape(spec, kind)):
            raise UserError(f"the tensor {name} has the shape {parameter.shape}, but config.json implies {expected}")
        origin = (0,) * len(expected)
        tensors[weight.name] = Tiled.of(
            spec.shape(kind),
            [(put(origin, kind.axis, a), parameter.narrow(kind.axis, at, b - a)) for a, b, at in pieces[kind]],
        )
    if spec.tied and LM_HEAD.megatron in unknown:  # for the check that the two really are one
        tensors[LM_HEAD.name] = unknown.pop(LM_HEAD.megatron).narrow(0, 0, spec.vocab)
    return tensors | unknown


def to_megatron(weights: dict[Weight, Tiled], spec: ModelSpec, dtype: torch.dtype | None) -> Iterator[Chunk]:
    """Yield a Megatron checkpoint's chunks.

    Each piece is a chunk of its own, so that nothing has to be fused in memory.
    """
    stacks_layers = spec.has_like_layers
    for weight, tensor in weights.items():
        kind = weight.kind
        stacks = [(weight.layer if stacks_layers else None, spec.layers), (weight.expert, spec.experts)]
        index = tuple(number for number, _ in stacks if number is not None)
        stack = tuple(count for number, count in stacks if number is not None)
        key = _stored_key(kind, "" if stacks_layers else f"{weight.layer}.")
        own_dtype = tensor.dtype if dtype is None or kind.is_buffer else dtype
        shape = _fused_shape(spec, kind)
        parts = [(at, tensor.narrow(kind.axis, a, b - a)) for a, b, at in megatron_pieces(spec, kind, 1, 0)]
        if kind.split == "vocab":
            shape = put(shape, 0, megatron_vocab(spec, 1))
            parts = [(0, tensor._replace(shape=shape))]
        for at, part in parts:
            yield Chunk(key, stack + shape, index + put((0,) * len(shape), kind.axis, at), weight.name, part, own_dtype)


def _fused_shape(spec: ModelSpec, kind: Kind) -> Shape:
    length = sum(spec.length(other) for other in spec.kinds if other.megatron == kind.megatron)
    return put(spec.shape(kind), kind.axis, length)


def _stored_key(kind: Kind, layer: str) -> str:
    return with_fused_norms(kind.megatron.replace("{layer}.", layer).replace("local_experts.{expert}", "experts"))


def _unstack(key: str, tensor: Tiled) -> Iterator[tuple[str, Tiled]]:
    for pattern, numbered in _STACKS.items():
        if re.search(pattern, key) and tensor.shape:
            for number, row in enumerate(tensor.unbind()):
                yield from _unstack(re.sub(pattern, numbered.format(number), key), row)
            return
    yield plain_name(key), tensor
