"""Choose each token's experts, bring it to them, and their results back. The host waits once a layer under EP."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from megaflow.engines.megatron.kernels.copies import Copies
from megaflow.engines.megatron.kernels.products import product_in_fp32
from megaflow.engines.megatron.replay import Chooser
from megaflow.internals.pytorch import assert_without_waiting
from megaflow.models.architecture import Routing

_BEST_OF_A_GROUP = 2  # a group's score is the sum of so many of its experts'
_TINY = 1e-20


class Router(TopKRouter):
    expert_bias: Tensor | None
    chooser: Chooser | None = None  # of the current micro-batch, under routing replay

    def __init__(self, rule: Routing, **megatron_arguments: Any) -> None:
        super().__init__(**megatron_arguments)
        self._rule = rule
        if rule.is_sigmoid:  # Megatron's own option for this bias would also move it in each step
            del self.expert_bias
            self.register_buffer("expert_bias", torch.zeros(self.num_experts))

    def gating(self, hidden: Tensor) -> Tensor:
        """Give the same fp32 logits as Megatron, which first copies its inputs to fp32 and so forgoes tensor cores."""
        if self.config.moe_router_dtype != "fp32":
            return super().gating(hidden)
        logits = _LinearInFp32.apply(hidden.flatten(0, 1), self.weight).unflatten(0, hidden.shape[:2])
        return logits if self.bias is None else logits + self.bias

    def routing(self, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """Return each token's weight for every expert, and whether it goes to that expert."""
        logits = logits.flatten(0, 1)
        chosen = self._choose(logits.detach())
        if self.chooser:
            chosen = self.chooser(self.layer_number - 1, chosen)
        weights = torch.zeros_like(logits).scatter(1, chosen, self._weigh(logits.gather(1, chosen)))
        return weights, torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)

    def _choose(self, logits: Tensor) -> Tensor:
        rule = self._rule
        scores = logits if self.expert_bias is None else logits.sigmoid() + self.expert_bias
        if rule.kept_groups < rule.groups:
            by_group = scores.unflatten(1, (rule.groups, -1))
            group_scores = by_group.topk(_BEST_OF_A_GROUP).values.sum(-1)
            kept = group_scores.topk(rule.kept_groups).indices
            is_left_out = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, kept, False)
            scores = by_group.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
        return scores.topk(self.config.moe_router_topk).indices

    def _weigh(self, chosen_logits: Tensor) -> Tensor:
        if not self._rule.is_sigmoid:
            return chosen_logits.softmax(-1)
        scores = chosen_logits.sigmoid()
        return scores / (scores.sum(-1, keepdim=True) + _TINY) * self._rule.scale


class _LinearInFp32(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product_in_fp32(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ inputs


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
