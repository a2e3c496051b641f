"""The tensors in a Hugging Face folder, and how they hold a model's weights.

A `Tiled` tensor is still on disk, so it can be cut up and renamed without reading a byte. Tensors in block FP8 or MXFP4
are listed as plain ones, and dequantised as they are read. A `Storage` says under which names and in which sections the
files hold the weights, and whether experts are single or stacked.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megaflow.errors import UserError
from megaflow.models.blocks import EMBEDDING, LM_HEAD
from megaflow.models.spec import ModelSpec, Weight

type Shape = tuple[int, ...]
type Rows = Callable[[int, int], Tensor]  # from the first index and a count, along the first axis

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}
_FP8_SCALES = "_scale_inv"
_MX_VALUES = "_blocks"
_MX_SCALES = "_scales"
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a value's low three bits; the fourth is its sign
_MX_EXPONENT_BIAS = 127

# How the names begin in a plain model, and in the two spellings of one with a vision tower.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")


class Tile(NamedTuple):
    """Strided elements from byte `position` of a file, which belong at `corner` of a tensor.

    With `decode`, the position is within a computed tensor, whose elements it returns given the first and a count.
    """

    path: Path
    position: int
    shape: Shape
    strides: Shape
    corner: Shape
    decode: Callable[[int, int], Tensor] | None = None

    @property
    def span(self) -> int:
        """Return how many elements lie between the first and the last, both included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


class Tiled(NamedTuple):
    """A tensor on disk, made of tiles. They do not overlap, and none is empty."""

    shape: Shape
    dtype: torch.dtype
    tiles: tuple[Tile, ...]

    @classmethod
    def at(cls, path: Path, position: int, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> "Tiled":
        strides = strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, dtype, (Tile(path, position, shape, strides, (0,) * len(shape)),) if all(shape) else ())

    @classmethod
    def of(cls, shape: Shape, parts: Iterable[tuple[Shape, "Tiled"]]) -> "Tiled":
        """Put a tensor together from parts, each with its corner. There is at least one."""
        placed = list(parts)
        dtypes = {part.dtype for _, part in placed}
        if len(dtypes) != 1:
            raise ValueError("the parts of one tensor differ in dtype")
        tiles = (
            tile._replace(corner=tuple(map(sum, zip(corner, tile.corner, strict=True))))
            for corner, part in placed
            for tile in part.tiles
        )
        return cls(shape, dtypes.pop(), tuple(tiles))

    @classmethod
    def computed(cls, source: "Tiled", shape: Shape, rows: Rows, dtype: torch.dtype) -> "Tiled":
        """Return a tensor whose rows are computed from `source` as they are read."""
        row_size = math.prod(shape[1:])

        def decode(first: int, count: int) -> Tensor:
            first_row, skipped = divmod(first, row_size)
            return rows(first_row, math.ceil((skipped + count) / row_size)).flatten()[skipped : skipped + count]

        plain = cls.at(source.tiles[0].path, 0, shape, dtype)
        return plain._replace(tiles=(plain.tiles[0]._replace(decode=decode),))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        return sum(math.prod(tile.shape) for tile in self.tiles) == self.size

    def narrow(self, axis: int, start: int, length: int) -> "Tiled":
        tiles = []
        for tile in self.tiles:
            first = tile.corner[axis]
            low = max(start, first)
            high = min(start + length, first + tile.shape[axis])
            if low < high:
                position = tile.position + (low - first) * tile.strides[axis] * self.dtype.itemsize
                shape = put(tile.shape, axis, high - low)
                corner = put(tile.corner, axis, low - start)
                tiles.append(tile._replace(position=position, shape=shape, corner=corner))
        return Tiled(put(self.shape, axis, length), self.dtype, tuple(tiles))

    def unbind(self) -> list["Tiled"]:
        """Split along the first axis, in one pass: stacked experts can have tens of thousands of tiles."""
        rows: list[list[Tile]] = [[] for _ in range(self.shape[0])]
        for path, position, shape, strides, corner, decode in self.tiles:
            for row in range(shape[0]):
                start = position + row * strides[0] * self.dtype.itemsize
                rows[corner[0] + row].append(Tile(path, start, shape[1:], strides[1:], corner[1:], decode))
        return [Tiled(self.shape[1:], self.dtype, tuple(tiles)) for tiles in rows]

    def with_axes(self, *axes: int) -> "Tiled":
        """Return the tensor with these axes in this order. Any that is left out has the size 1."""

        def picked(values: Shape) -> Shape:
            return tuple(values[axis] for axis in axes)

        tiles = (
            tile._replace(shape=picked(tile.shape), strides=picked(tile.strides), corner=picked(tile.corner))
            for tile in self.tiles
        )
        return Tiled(picked(self.shape), self.dtype, tuple(tiles))

    def read(self) -> Tensor:
        """Read the tensor.

        What no tile covers is zero. Files are read, not mapped, so their pages never count as ours.
        """
        tensor = (torch.empty if self.is_whole else torch.zeros)(self.shape, dtype=self.dtype)
        for tile in self.tiles:
            place = tensor[tuple(slice(at, at + size) for at, size in zip(tile.corner, tile.shape, strict=True))]
            if place.is_contiguous() and place.stride() == tile.strides:
                _fill(place.view(-1), tile)
            else:
                place.copy_(_fill(torch.empty(tile.span, dtype=self.dtype), tile).as_strided(tile.shape, tile.strides))
        return tensor


def put(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _fill(flat: Tensor, tile: Tile) -> Tensor:
    if tile.decode:
        return flat.copy_(tile.decode(tile.position // flat.itemsize, len(flat)))
    with tile.path.open("rb") as file:
        file.seek(tile.position)
        if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
            raise UserError(f"{tile.path} is cut off")
    return flat


def list_tensors(paths: Iterable[Path]) -> dict[str, Tiled]:
    tensors: dict[str, Tiled] = {}
    for path in paths:
        try:
            # The library checks the file, but would map it, and keep every page that was read.
            with safe_open(path, "pt"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path.name} is missing, cut off or damaged ({error})") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise UserError(f"{name} in {path} is not a tensor of 16-, 32- or 64-bit floats")
            position = start + entry["data_offsets"][0]
            tensors[name] = Tiled.at(path, position, tuple(entry["shape"]), DTYPES[entry["dtype"]])
    return tensors


def weight_files(folder: Path) -> list[Path]:
    """Return the files of a model's weights, unless transformers and SGLang would read different ones."""
    single = folder / SINGLE_FILE
    index = folder / INDEX_FILE
    if index.exists():
        try:
            files = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{index} is damaged") from None
        rival = index if single.exists() and files != [single] else None
    elif single.exists():
        files = [single]
        rival = min(folder.glob("model-*-of-*.safetensors"), default=None)
    else:
        raise UserError(f"{folder} has no {SINGLE_FILE}; saving the model with transformers writes one")
    if rival:
        raise UserError(
            f"{folder} has two sets of weights, {SINGLE_FILE} and the shards of {rival.name}. transformers would read "
            "the first and SGLang the second; move the older set away, with its index if it has one"
        )
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{folder} has an adapter ({ADAPTER_CONFIG}), which would not be applied; "
            "merge it with PEFT's merge_and_unload, or move it away"
        )
    return files


def dequantized(stored: dict[str, Tiled], quantization: dict[str, Any] | None, dtype: torch.dtype) -> dict[str, Tiled]:
    """Return the tensors, with each quantised one and its scales replaced by one tensor of `dtype`."""
    quantization = quantization or {}
    method = quantization.get("quant_method")
    tensors = dict(stored)
    for name, tensor in stored.items():
        if method == "fp8" and tensor.dtype == torch.float8_e4m3fn:
            block = quantization["weight_block_size"]
            blocks = tuple(math.ceil(size / side) for size, side in zip(tensor.shape[-2:], block, strict=False))
            scales = _take_scales(tensors, name + _FP8_SCALES, tensor.shape[:-2] + blocks)
            tensors[name] = Tiled.computed(tensor, tensor.shape, partial(_fp8_rows, tensor, scales, block), dtype)
        elif method == "mxfp4" and name.endswith(_MX_VALUES):
            plain_name = name.removesuffix(_MX_VALUES)
            scales = _take_scales(tensors, plain_name + _MX_SCALES, tensor.shape[:-1])
            experts, outputs, blocks_a_row, pairs = tensors.pop(name).shape
            shape = experts, outputs, blocks_a_row * pairs * 2
            plain = Tiled.computed(tensor, shape, partial(_mx_rows, tensor, scales), dtype)
            # Unquantised, these experts are stored with their inputs first.
            tensors[plain_name] = plain.with_axes(0, 2, 1)
    for name, tensor in tensors.items():
        if tensor.dtype.itemsize == 1:
            raise UserError(
                f"{name} is not a tensor of 16-, 32- or 64-bit floats, and config.json has no quantization_config "
                "that says how to read it"
            )
    return tensors


def _take_scales(tensors: dict[str, Tiled], name: str, shape: Shape) -> Tiled:
    if name not in tensors:
        raise UserError(f"the tensor {name} is missing, without which its weight cannot be dequantised")
    if tensors[name].shape != shape:
        raise UserError(f"the tensor {name} has the shape {tensors[name].shape}, but config.json implies {shape}")
    return tensors.pop(name)


def _fp8_rows(values: Tiled, scales: Tiled, block: list[int], first: int, count: int) -> Tensor:
    """Dequantise rows of a tensor in block FP8. The last block along each axis may be incomplete."""
    weights = values.narrow(0, first, count).read().float()
    if weights.ndim == 2:
        rows = torch.arange(first, first + count)
        factors = scales.read()
    else:  # a stack of experts
        rows = torch.arange(weights.shape[-2])
        factors = scales.narrow(0, first, count).read()
    columns = torch.arange(weights.shape[-1])
    return weights * factors.float().index_select(-2, rows // block[0]).index_select(-1, columns // block[1])


def _mx_rows(values: Tiled, scales: Tiled, first: int, count: int) -> Tensor:
    """Dequantise rows in MXFP4. A byte holds two values, the earlier in its low half. A block shares one exponent."""
    pairs = values.narrow(0, first, count).read()
    exponents = scales.narrow(0, first, count).read().int() - _MX_EXPONENT_BIAS
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()
    return torch.ldexp(torch.cat([magnitudes, -magnitudes])[codes], exponents[..., None])


class Slab(NamedTuple):
    """The weights that make up a stored tensor, or one expert's part of a stacked one."""

    name: str
    expert: int | None  # if the tensor is a stack
    weights: list[Weight]

    def shape(self, spec: ModelSpec) -> Shape:
        kind = self.weights[0].kind
        shape = put(spec.shape(kind), 0, sum(spec.shape(weight.kind)[0] for weight in self.weights))
        if kind.stored_as == "convolution":
            return shape[0], 1, shape[1]
        return shape[::-1] if kind.stored_as == "transposed" else shape

    def cut(self, spec: ModelSpec, stored: Tiled) -> Iterator[tuple[Weight, Tiled]]:
        """Yield each weight as a part of the stored slab."""
        kind = self.weights[0].kind
        if kind.stored_as != "plain":
            stored = stored.with_axes(0, 2) if kind.stored_as == "convolution" else stored.with_axes(1, 0)
        if len(self.weights) == 1:
            yield self.weights[0], stored
            return
        groups = self._groups(spec)
        period = stored.shape[0] // groups
        start = 0
        for weight in self.weights:
            shape = spec.shape(weight.kind)
            run = shape[0] // groups
            origin = (0,) * len(shape)
            runs = [(put(origin, 0, n * run), stored.narrow(0, n * period + start, run)) for n in range(groups)]
            yield weight, Tiled.of(shape, runs)
            start += run

    def join(self, spec: ModelSpec, tensors: list[Tensor]) -> Tensor:
        """Return the slab as it is stored, from its weights in their order."""
        joined = tensors[0]
        if len(tensors) > 1:
            joined = torch.cat([tensor.unflatten(0, (self._groups(spec), -1)) for tensor in tensors], 1).flatten(0, 1)
        return joined.T if self.weights[0].kind.stored_as == "transposed" else joined.view(self.shape(spec))

    def _groups(self, spec: ModelSpec) -> int:
        size = self.weights[0].kind.groups
        return spec.size(size) if size else 1


@dataclass(frozen=True)
class Storage:
    """What differs between the files of models that have the same config."""

    prefix: str = _PREFIXES[0]
    stacks_experts: bool = False

    @classmethod
    def of(cls, names: Collection[str], spec: ModelSpec) -> "Storage":
        """Work out the storage from the names of the stored tensors."""
        prefix = next((each for each in _PREFIXES if cls(each).rename(EMBEDDING.name) in names), _PREFIXES[0])
        stacks = (
            cls(prefix).rename(kind.stack.format(layer=number))
            for number, layer in enumerate(spec.layer_specs)
            for kind in layer.kinds
            if kind.stack
        )
        return cls(prefix, any(name in names for name in stacks))

    def as_published(self, spec: ModelSpec) -> "Storage":
        """Return the nearest form that the family's files may have. In memory, transformers stacks all experts."""
        rule = spec.architecture.stacks_experts
        return Storage(self.prefix, self.stacks_experts if rule == "maybe" else rule == "always")

    def rename(self, name: str) -> str:
        """Return the stored name of what the weight map calls `name`."""
        if name == LM_HEAD.name:
            return f"language_model.{name}" if self.prefix.startswith("language_model.") else name
        return self.prefix + name.removeprefix("model.") if name.startswith("model.") else name

    def slabs(self, spec: ModelSpec) -> list[Slab]:
        slabs: dict[tuple[str, int | None], list[Weight]] = {}
        for weight in spec.weights():
            stack = weight.kind.stack if self.stacks_experts else None
            name = (stack or weight.kind.tensor).format(layer=weight.layer, expert=weight.expert)
            slabs.setdefault((self.rename(name), weight.expert if stack else None), []).append(weight)
        return [Slab(name, expert, weights) for (name, expert), weights in slabs.items()]

    def shapes(self, spec: ModelSpec) -> dict[str, Shape]:
        """Return the shape of each stored tensor that is trained."""
        return {
            slab.name: slab.shape(spec) if slab.expert is None else (spec.experts, *slab.shape(spec))
            for slab in self.slabs(spec)
            if not slab.expert
        }

    def weights_in(self, stored: dict[str, Tiled], spec: ModelSpec) -> dict[Weight, Tiled]:
        """Return the weights that are in these stored tensors, whose shapes are known to be right."""
        weights: dict[Weight, Tiled] = {}
        stacks: dict[str, list[Tiled]] = {}
        for slab in self.slabs(spec):
            if slab.name not in stored:
                continue
            if slab.expert == 0:
                stacks[slab.name] = stored[slab.name].unbind()
            weights.update(slab.cut(spec, stored[slab.name] if slab.expert is None else stacks[slab.name][slab.expert]))
        return weights


def untrained_among(stored: dict[str, Tiled], spec: ModelSpec) -> dict[str, Tiled]:
    """Return the stored tensors that are carried along unchanged, such as a vision tower's."""
    beginnings = tuple(beginning.format(layers=spec.layers) for beginning in spec.architecture.untrained)
    return {name: tensor for name, tensor in stored.items() if name.startswith(beginnings)}


def tensor_faults(expected: dict[str, Shape], stored: dict[str, Tiled], family: str) -> Iterator[str]:
    """Yield how the stored tensors differ from the architecture's own list."""
    for name, shape in expected.items():
        if name not in stored:
            yield f"the tensor {name} is missing"
        elif stored[name].shape != shape:
            yield f"the tensor {name} has the shape {stored[name].shape}, but config.json implies {shape}"
    for name in stored:
        if name not in expected and not name.endswith("rotary_emb.inv_freq"):
            yield f"the tensor {name} is unknown in a {family} model"
