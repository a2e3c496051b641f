"""A rank's parameters, addressed as boxes of Hugging Face tensors."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor

from megaflow.models.blocks import VALUE_HEAD
from megaflow.models.hub import Model
from megaflow.models.spec import Weight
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


class Slices:
    def __init__(self) -> None:
        self._views: dict[Weight, list[tuple[int, Tensor]]] = {}

    def add(self, weight: Weight, parameter: Tensor, pieces: Iterable[Piece]) -> None:
        matrix = parameter.detach() if parameter.ndim == 2 else parameter.detach()[:, None]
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
        with ExitStack() as files:
            stored = model.open_tensors(files)
            for box, view in self:
                if box.weight.name not in stored:
                    assert box.weight.kind == VALUE_HEAD
                    view.zero_()
                else:
                    index = (slice(None),) * box.weight.kind.axis + (slice(box.start, box.stop),)
                    view.copy_(stored[box.weight.name][index].reshape(view.shape))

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
                    own = view.narrow(axis, first - start, last - first).narrow(1 - axis, box.low, box.high - box.low)
                    yield own, packed.narrow(axis, first - box.start, last - first)
                    covered += last - first
            if covered != box.stop - box.start:
                raise LookupError(f"this rank does not hold {box.start}:{box.stop} of {box.weight.name}")
