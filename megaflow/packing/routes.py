"""The column of routing replay: the experts that each token went to.

A row has an entry for each token that a model reads, which is its prompt and all but the last of its response. An entry
is [layers that have experts, experts a token], in rising order. A row with no entries leaves the choice to the router.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from megaflow.batch import ROUTES, Batch, Ragged
from megaflow.models.spec import ModelSpec


class RouteFormat(NamedTuple):
    """The shape and the type of one model's routes."""

    layers: tuple[int, ...]  # those that have experts
    experts: int
    per_token: int

    @classmethod
    def of(cls, spec: ModelSpec) -> "RouteFormat":
        layers = tuple(index for index, layer in enumerate(spec.layer_specs) if layer.has_experts)
        return cls(layers, spec.experts, spec.experts_per_token)

    @property
    def entry_shape(self) -> tuple[int, int]:
        return len(self.layers), self.per_token

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.experts <= 256 else torch.int16


def routes_fault(batch: Batch, form: RouteFormat) -> str | None:
    """Say why a batch's routes cannot be those of its rows, if so. Every row has to have them."""
    routes = batch[ROUTES]
    if not isinstance(routes, Ragged) or (routes.values.shape[1:], routes.values.dtype) != (
        form.entry_shape,
        form.dtype,
    ):
        return f"it should be a Ragged of {form.dtype}, with {list(form.entry_shape)} for each token"
    lengths = zip(batch["prompts"].lengths, batch["responses"].lengths, routes.lengths, strict=True)
    for row, (prompt, response, entries) in enumerate(lengths):
        read = prompt + max(response - 1, 0)
        if entries != read:
            return f"row {row} has routes for {entries} tokens, where {read} are read. Were its tokens changed?"
    return None


def routes_column(rows: Sequence[np.ndarray | None]) -> Batch | None:
    """Return a batch that has these rows' routes as its one column, or None if they were sampled without."""
    present = [row for row in rows if row is not None]
    if not present:
        return None
    return Batch(**{ROUTES: Ragged(torch.from_numpy(np.concatenate(present)), [len(row) for row in present])})
