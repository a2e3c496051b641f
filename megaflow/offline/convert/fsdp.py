"""verl's FSDP shards: one `torch.save` of a state dict for each rank."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from megaflow.errors import UserError
from megaflow.models.files import Shape, Tiled, put
from megaflow.offline.convert.pickles import Archive, kind_of, parsing

_SHARD = re.compile(r"model_world_size_([1-9]\d*)_rank_\d+\.pt")


class _Part(NamedTuple):
    """One rank's part of a tensor. A plain tensor is whole on every rank, and has a mesh of no dimensions."""

    path: Path
    local: Tiled
    shape: Shape
    coordinate: Shape = ()
    axes: tuple[int | None, ...] = ()  # the axis that each dimension of the mesh divides


def world_sizes(folder: Path) -> set[int]:
    return {int(match[1]) for path in folder.iterdir() if (match := _SHARD.fullmatch(path.name))}


def read_fsdp(folder: Path) -> dict[str, Tiled]:
    world = _world_size(folder)
    parts: dict[str, list[_Part]] = defaultdict(list)
    paths = [folder / f"model_world_size_{world}_rank_{rank}.pt" for rank in range(world)]
    for path in paths:
        with parsing(path):
            archive = Archive(path)
            for name, record in archive.content.items():
                parts[str(name)].append(_part(path, archive, name, record))
    for name, found in parts.items():
        if len(found) < world:
            raise UserError(f"the tensor {name} is missing from {min(set(paths) - {part.path for part in found})}")
    return {name: _join(name, found) for name, found in parts.items()}


def _world_size(folder: Path) -> int:
    if (config := folder / "fsdp_config.json").exists():
        with parsing(config):
            return int(json.loads(config.read_bytes())["world_size"])
    if len(sizes := world_sizes(folder)) > 1:
        raise UserError(f"{folder} has shards of the world sizes {sorted(sizes)}, and no {config.name} to choose by")
    return sizes.pop()


def _part(path: Path, archive: Archive, name: str, record: Any) -> _Part:
    if kind_of(record) != "_rebuild_from_type_v2" or record.arguments[1].__name__ != "DTensor":
        local = archive.tensor(name, record)
        return _Part(path, local, local.shape)
    attributes = _attributes(record.arguments[3])
    spec = _attributes(attributes["_spec"].state)
    shape = tuple(spec["tensor_meta"].arguments[0])
    axes = []
    for placement in spec["placements"]:
        if kind_of(placement) not in ("Shard", "Replicate"):
            raise UserError(f"{name} in {path} is placed as {kind_of(placement)}; only Shard and Replicate are read")
        axes.append(_attributes(placement.state)["dim"] % len(shape) if kind_of(placement) == "Shard" else None)
    if any(list(entry.arguments[1]) != sorted(entry.arguments[1]) for entry in spec.get("shard_order") or ()):
        raise UserError(f"{name} in {path} is not sharded in the order of its mesh's dimensions")
    coordinate = tuple(spec["mesh"].state["_coordinate_on_dim"])
    return _Part(path, archive.tensor(name, attributes["_local_tensor"]), shape, coordinate, tuple(axes))


def _attributes(state: Any) -> dict[str, Any]:
    """Return a pickled object's attributes. One with slots is pickled as a pair of dicts."""
    return state if isinstance(state, dict) else (state[0] or {}) | state[1]


def _join(name: str, parts: list[_Part]) -> Tiled:
    first = parts[0]
    for part in parts:
        if (part.shape, part.axes, part.local.dtype) != (first.shape, first.axes, first.local.dtype):
            raise UserError(f"{part.path} and {first.path.name} differ in the shape, dtype or placement of {name}")
    # torch pickles a mesh differently from release to release, but a rank's coordinate always alike.
    mesh = [max(along) + 1 for along in zip(*(part.coordinate for part in parts), strict=True)]
    by_corner: dict[Shape, Tiled] = {}
    for part in parts:
        corner = (0,) * len(part.shape)
        shape = part.shape
        for axis, index, count in zip(part.axes, part.coordinate, mesh, strict=True):
            if axis is not None:  # as torch.chunk cuts: the last ranks get less, or nothing
                step = -(-shape[axis] // count)
                start = min(index * step, shape[axis])
                stop = min((index + 1) * step, shape[axis])
                corner = put(corner, axis, corner[axis] + start)
                shape = put(shape, axis, stop - start)
        if all(shape):
            if part.local.shape != shape:
                raise UserError(f"{name} in {part.path} has the shape {part.local.shape}, but its placement {shape}")
            by_corner.setdefault(corner, part.local)
    return Tiled.of(first.shape, by_corner.items()) if by_corner else first.local
