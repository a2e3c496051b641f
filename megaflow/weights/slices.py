"""A rank's parameters, addressed as boxes of Hugging Face tensors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.models.architecture import Kind
from megaflow.models.blocks import VALUE_HEAD
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec, Weight
from megaflow.weights.shards import Piece


class Box(NamedTuple):
    """A rectangle of one tensor: `start:stop` along the axis that ranks divide, `low:high` along the other."""

    weight: Weight
    start: int
    stop: int
    low: int
    high: int

    @property
    def size(self) -> int:
        return (self.stop - self.start) * (self.high - self.low)

    @property
    def shape(self) -> tuple[int, int]:
        along = self.stop - self.start
        across = self.high - self.low
        return (across, along) if self.weight.kind.axis else (along, across)


def sent_width(spec: ModelSpec, kind: Kind) -> int:
    """Return a tensor's width in a transfer. A buffer goes as its four bytes, whose values bf16 holds exactly."""
    return torch.float32.itemsize if kind.is_buffer else spec.width(kind)


def held_dtype(kind: Kind, model_dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if kind.is_buffer else model_dtype


class Slices:
    def __init__(self) -> None:
        self._views: dict[Weight, list[tuple[int, Tensor]]] = {}

    def add(self, weight: Weight, parameter: Tensor, pieces: Iterable[Piece]) -> None:
        matrix = parameter.detach().view(len(parameter), -1) if parameter.ndim != 2 else parameter.detach()
        views = [(p.start, matrix.narrow(weight.kind.axis, p.offset, p.stop - p.start)) for p in pieces]
        self._views.setdefault(weight, []).extend(views)

    def __iter__(self) -> Iterator[tuple[Box, Tensor]]:
        """Everything held, as views into the parameters. A vector appears as one column."""
        for weight, views in self._views.items():
            axis = weight.kind.axis
            for start, view in views:
                yield Box(weight, start, start + view.shape[axis], 0, view.shape[1 - axis]), view

    def load(self, model: Model) -> None:
        """Read just these slices from a model's files. A value head that the files lack starts at zero."""
        stored = model.stored_weights()
        for box, view in self:
            if box.weight in stored:
                part = stored[box.weight].narrow(box.weight.kind.axis, box.start, box.stop - box.start)
                view.copy_(part.read().view(view.shape))
            else:
                assert box.weight.kind == VALUE_HEAD
                view.zero_()

    def read(self, boxes: Iterable[Box], flat: Tensor) -> None:
        """Pack the boxes into `flat`, end to end."""
        for own, packed in self._pairs(boxes, flat):
            packed.copy_(own)

    def write(self, boxes: Iterable[Box], flat: Tensor) -> None:
        for own, packed in self._pairs(boxes, flat):
            own.copy_(packed)

    def _pairs(self, boxes: Iterable[Box], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        position = 0
        for box in boxes:
            axis = box.weight.kind.axis
            covered = 0
            packed = flat[position : position + box.size].view(box.shape)
            position += box.size
            for start, view in self._views[box.weight]:
                first = max(start, box.start)
                last = min(start + view.shape[axis], box.stop)
                if first < last:
                    if box.weight.kind.is_buffer:
                        assert view.dtype == torch.float32, f"{box.weight.name} should be kept in fp32"
                        view = view.view(torch.uint8)
                    own = view.narrow(axis, first - start, last - first).narrow(1 - axis, box.low, box.high - box.low)
                    yield own, packed.narrow(axis, first - box.start, last - first)
                    covered += last - first
            if covered != box.stop - box.start:
                raise LookupError(f"this rank does not hold {box.start}:{box.stop} of {box.weight.name}")
