"""Add LoRA's updates to slices of the base as they are read, so that no merged copy of the model ever exists."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.models.spec import Weight
from megaflow.weights.slices import Box, Slices

_ELEMENTS_AT_ONCE = 1 << 24
# Steps through 16 bits by irrational shares, so that any patch of a matrix gets thresholds from the whole range.
_ROW_STEP = 49471
_COLUMN_STEP = 37345
_LOW_BITS = 0xFFFF


class LowRank(NamedTuple):
    """The update of one weight, which is `scale * up[rows] @ down`."""

    down: Tensor
    up: Tensor
    rows: Tensor
    scale: float

    def add_to(self, part: Tensor, first_row: int, first_column: int) -> None:
        """Merge the update into a rectangle of the weight, in place."""
        down = self.down[:, first_column : first_column + part.shape[1]].float()
        for block in part.split(max(_ELEMENTS_AT_ONCE // part.shape[1], 1)):
            up = self.up[self.rows[first_row : first_row + len(block)]].float()
            merged = block.float().addmm_(up, down, alpha=self.scale)
            block.copy_(_dithered(merged, first_row, first_column) if part.dtype == torch.bfloat16 else merged)
            first_row += len(block)


def _dithered(merged: Tensor, first_row: int, first_column: int) -> Tensor:
    """Round to bf16's values in place, by a threshold that depends on the element's position alone.

    The base lies on those values, so rounding to the nearest would undo every update under half a step.
    This way such an update moves a matching share of the elements, and is kept on average.
    """
    rows = torch.arange(first_row, first_row + merged.shape[0], device=merged.device) * _ROW_STEP
    columns = torch.arange(first_column, first_column + merged.shape[1], device=merged.device) * _COLUMN_STEP
    thresholds = ((rows & _LOW_BITS).int()[:, None] + (columns & _LOW_BITS).int()).bitwise_and_(_LOW_BITS)
    merged.view(torch.int32).add_(thresholds).bitwise_and_(~_LOW_BITS)
    return merged


class MergedSlices(Slices):
    """A base's slices, which are read with their updates added."""

    def __init__(self, base: Slices, update_of: Callable[[Weight], LowRank | None]) -> None:
        vars(self).update(vars(base))
        self._update_of = update_of

    def read(self, boxes: Iterable[Box], flat: Tensor) -> None:
        boxes = list(boxes)
        super().read(boxes, flat)
        position = 0
        for box in boxes:
            if update := self._update_of(box.weight):
                corner = (box.low, box.start) if box.weight.kind.axis else (box.start, box.low)
                update.add_to(flat[position : position + box.size].view(box.shape), *corner)
            position += box.size
