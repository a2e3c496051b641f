"""Routing replay in the trainer: record the experts that the routers choose, or give the routers those to use.

Each micro-batch has a `Chooser` of its own, which Megatron hands to the layers with the pack's layout and keeps for
recomputation. So neither a pipeline's order nor a second forward pass can mix up whose routes are whose.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megaflow.batch import ROUTES, Batch, Ragged, moved
from megaflow.engines.megatron.context import ContextGroup
from megaflow.engines.megatron.packing import Pack
from megaflow.packing.routes import RouteFormat

# From a layer's index in the model and its router's own choice, [this rank's tokens, experts a token], to those to use.
type Chooser = Callable[[int, Tensor], Tensor]


@dataclass
class RoutedPass(ABC):
    """One pass over some micro-batches, on one rank."""

    form: RouteFormat
    is_sequence_parallel: bool
    context: ContextGroup
    device: torch.device

    @abstractmethod
    def chooser(self, number: int, rows: Batch, pack: Pack) -> Chooser:
        """Return the chooser of the micro-batch with this number. Each virtual stage asks for it once."""

    def _own_tokens(self, pack: Pack) -> slice:
        """Return the part of a pack that this rank's routers see."""
        own = self.context.own(len(pack.tokens))
        if not self.is_sequence_parallel:
            return own
        length = (own.stop - own.start) // parallel_state.get_tensor_model_parallel_world_size()
        first = own.start + parallel_state.get_tensor_model_parallel_rank() * length
        return slice(first, first + length)


@dataclass
class Recording(RoutedPass):
    """A pass in which the routers choose, and their choices are kept."""

    def __post_init__(self) -> None:
        self._records: dict[int, tuple[Pack, dict[int, Tensor]]] = {}  # by micro-batch: its pack, and each layer's ids

    def chooser(self, number: int, rows: Batch, pack: Pack) -> Chooser:
        _, by_layer = self._records.setdefault(number, (pack, {}))

        def record(layer: int, own: Tensor) -> Tensor:
            chosen = own.sort().values  # as they will be replayed, so that their weights round alike
            by_layer[layer] = chosen.to(self.form.dtype)
            return chosen

        return record

    def gather(self, is_wanted: bool) -> Batch | None:
        """Gather the routes of the micro-batches' rows from all ranks of this replica. Each of those has to call it."""
        routes = []
        lengths = []
        for _, (pack, by_layer) in sorted(self._records.items()):
            whole = torch.zeros(len(pack.tokens), *self.form.entry_shape, dtype=self.form.dtype, device=self.device)
            for layer, chosen in by_layer.items():
                whole[self._own_tokens(pack), self.form.layers.index(layer)] = chosen
            # As bytes, since NCCL has no 16-bit integers. Other ranks have zeros in their place, or the same bytes.
            for group in filter(None, [parallel_state.get_model_parallel_group(), self.context.group]):
                dist.all_reduce(whole.view(torch.uint8), dist.ReduceOp.MAX, group)
            if is_wanted:
                routes.append(whole.cpu()[np.concatenate([np.arange(0), *pack.paths])])
                lengths += [len(path) for path in pack.paths]
        return Batch(**{ROUTES: Ragged(torch.cat(routes), lengths)}) if is_wanted else None


@dataclass
class Replay(RoutedPass):
    """A pass that uses its rows' routes. It counts a token once for each row, so that no layout changes the metrics."""

    def __post_init__(self) -> None:
        # For each layer: each expert's tokens, and last the tokens for which the router would have chosen otherwise.
        self._counts = torch.zeros(len(self.form.layers), self.form.experts + 1, dtype=torch.long, device=self.device)

    def chooser(self, number: int, rows: Batch, pack: Pack) -> Chooser:
        routes = torch.zeros(len(pack.tokens), *self.form.entry_shape, dtype=self.form.dtype)
        readers = torch.zeros(len(pack.tokens), dtype=torch.long)
        for path, of_row in zip(pack.paths, rows[ROUTES].rows(), strict=True):
            if len(of_row):
                routes[path] = of_row
                readers[path] += 1
        own = self._own_tokens(pack)
        return partial(self._replay, moved(routes[own], self.device), moved(readers[own], self.device), set())

    def _replay(self, routes: Tensor, readers: Tensor, counted: set[int], layer: int, own: Tensor) -> Tensor:
        """Use the routes. Tokens that no row with routes reads, such as the filler, keep the router's choice."""
        place = self.form.layers.index(layer)
        own = own.sort().values
        chosen = torch.where(readers[:, None] > 0, routes[:, place].to(own.dtype), own)
        if layer not in counted:  # as it is when the layer is recomputed
            counted.add(layer)
            counts = self._counts[place]
            counts.index_add_(0, chosen.flatten(), readers[:, None].expand_as(chosen).flatten())
            counts[-1:].add_((readers * (chosen != own).any(1)).sum())
        return chosen

    def metrics(self) -> dict[str, float]:
        """Return the metrics of all ranks' tokens. Each rank has to call it."""
        dist.all_reduce(self._counts)
        counts = self._counts.cpu().double()
        loads = counts[:, :-1]
        if not loads.any():
            return {}
        imbalance = loads.amax(1) / loads.mean(1)
        return {
            "routing/differing_share": float(counts[:, -1].sum() * self.form.per_token / loads.sum()),
            "routing/load_imbalance/mean": float(imbalance.mean()),
            "routing/load_imbalance/max": float(imbalance.max()),
            "routing/idle_expert_share": float((loads == 0).double().mean()),
        }
