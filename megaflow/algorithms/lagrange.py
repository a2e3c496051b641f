"""Safe RLHF's trade between reward and cost (Dai et al. 2023, appendix B.3)."""

import math
from statistics import fmean
from typing import Any

from megaflow.algorithms.advantages import lambda_returns, whitened
from megaflow.algorithms.kl import token_scores
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig, SafeRLHFConfig


class Multiplier:
    """Rises while the mean cost is over its limit, and falls while it is under. It lives in `state`."""

    def __init__(self, config: SafeRLHFConfig, state: dict[str, Any]) -> None:
        self._config, self._state = config, state

    @property
    def value(self) -> float:
        return self._state.get("lambda", self._config.lambda_init)

    def update(self, mean_cost: float) -> float:
        """One step of gradient ascent on the multiplier's logarithm."""
        config = self._config
        recent = self._state["recent_costs"] = [*self._state.get("recent_costs", []), mean_cost][-config.cost_window :]
        logarithm = math.log(self.value) + config.lambda_lr * self.value * (fmean(recent) - config.cost_limit)
        self._state["lambda"] = math.exp(min(max(logarithm, -20), math.log(config.lambda_max)))  # 0 would be for ever
        return self.value


def constrained_advantages(
    batch: Batch, costs: Batch, multiplier: float, config: AlgorithmConfig
) -> tuple[Batch, Batch]:
    """The batch with its advantages and returns, and the same rows with the cost critic's values and returns.

    `costs` has the cost's `score` and `values`.
    """
    mask: Ragged = batch["response_mask"]
    # The cost bears the KL penalty too, so that its weight in the mixture is the same for any multiplier.
    penalty = token_scores(batch) - batch["rewards"].values
    cost_per_token = mask.like(token_scores(costs.join(response_mask=mask)) + penalty)
    returns = lambda_returns(batch["rewards"], batch["values"], mask, config.gamma, config.lam)
    cost_returns = lambda_returns(cost_per_token, costs["values"], mask, config.gamma, config.lam)
    mixed = (returns - batch["values"].values - multiplier * (cost_returns - costs["values"].values)) / (1 + multiplier)
    return (
        batch.join(advantages=whitened(mixed, mask), returns=mask.like(returns.float())),
        batch.join(values=costs["values"], returns=mask.like(cost_returns.float())),
    )
