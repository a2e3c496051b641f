"""Choose each token's experts, and weigh them."""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megaflow.engines.megatron.kernels.products import product_in_fp32
from megaflow.engines.megatron.replay import Chooser
from megaflow.models.parts import Routing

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
