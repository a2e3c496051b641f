"""Bring each token to its experts, and their results back. The host waits once a layer under EP, and else never."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from megaflow.engines.megatron.kernels.copies import Copies
from megaflow.internals.pytorch import assert_without_waiting


class Exchange(NamedTuple):
    """The rows that leave and arrive: on the device by [rank, its expert], and on the host by rank."""

    leaving: Tensor
    arriving: Tensor
    sent: list[int]
    received: list[int]


class Dispatcher(MoETokenDispatcher):
    """Megatron's layer calls these six methods in this order, with the experts' work between the third and fourth."""

    exchanges: dict["Dispatcher", Exchange]  # of the current micro-batch, so that recomputing it needs no second wait

    def dispatch_preprocess(self, hidden: Tensor, is_chosen: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Copy each token once for each of its experts, in the order of the experts."""
        tokens = len(is_chosen)
        self._shape = hidden.shape
        self._counts = is_chosen.sum(0)
        # The number of choices is known, so finding them needs no wait.
        choices = is_chosen.T.flatten().nonzero_static(size=tokens * self.config.moe_router_topk)[:, 0]
        self._by_expert = Copies.of(choices % tokens, tokens)
        return self._by_expert.spread(hidden.flatten(0, 1)), probabilities.T.flatten().gather(0, choices)

    def token_dispatch(self, rows: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Send the copies to the ranks that hold their experts."""
        if self.ep_size == 1:
            return rows, probabilities
        leaving = self._counts.view(self.ep_size, -1)
        if self in self.exchanges:
            is_same = (leaving == self.exchanges[self].leaving).all()
            assert_without_waiting(is_same, "a recomputed layer chose other experts than its first pass did")
        else:
            arriving = torch.empty_like(leaving)
            dist.all_to_all_single(arriving, leaving, group=self.ep_group)
            self.exchanges[self] = Exchange(leaving, arriving, *torch.stack([leaving, arriving]).sum(2).tolist())
        _, self._counts, self._sent, self._received = self.exchanges[self]
        return (
            all_to_all(self.ep_group, rows, self._received, self._sent),
            all_to_all(self.ep_group, probabilities, self._received, self._sent),
        )

    def dispatch_postprocess(self, rows: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows arrive grouped by their sender. Group them by expert, and say how many each expert has."""
        if self.ep_size == 1:
            return rows, self._counts, probabilities
        ends = self._counts.flatten().cumsum(0)
        run_of_row = torch.searchsorted(ends, torch.arange(len(rows), device=rows.device), right=True)
        expert_of_row = run_of_row % self._counts.shape[1]
        self._arrivals = Copies.of(expert_of_row.argsort(stable=True), len(rows))
        return self._arrivals.spread(rows), self._counts.sum(0), probabilities.gather(0, self._arrivals.sources)

    def combine_preprocess(self, results: Tensor) -> Tensor:
        return results if self.ep_size == 1 else self._arrivals.add_up(results)

    def token_combine(self, results: Tensor) -> Tensor:
        return results if self.ep_size == 1 else all_to_all(self.ep_group, results, self._sent, self._received)

    def combine_postprocess(self, results: Tensor) -> Tensor:
        return self._by_expert.add_up(results).view(self._shape)
