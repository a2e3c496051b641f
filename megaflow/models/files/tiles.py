"""Tensors that are still on disk, in parts. They can be cut up and renamed without reading a byte."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.errors import UserError

type Shape = tuple[int, ...]
type Rows = Callable[[int, int], Tensor]  # from the first index and a count, along the first axis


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
    """Tiles do not overlap, and none is empty."""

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
        """Along the first axis, in one pass: stacked experts can have tens of thousands of tiles."""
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
