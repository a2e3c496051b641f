"""Whether a trained role's micro-batches keep its GPUs busy, or leave them waiting for the host to launch kernels."""

import math
from typing import NamedTuple

from megaflow.preflight.layer_time import host_seconds, token_s
from megaflow.preflight.memory import Budget
from megaflow.roles.specs import TrainedModel
from megaflow.weights.layout import TrainLayout


class Pace(NamedTuple):
    """Estimates for one full micro-batch on one rank."""

    tokens: int  # of the micro-batch, which the rank shares with its TP group
    host_s: float
    gpu_s: float

    @property
    def slowdown(self) -> float:
        """Return the factor by which the host stretches the GPU's time."""
        return max(self.host_s / self.gpu_s, 1)


def pace_of(budget: Budget, role: TrainedModel) -> Pace:
    config = budget.config
    spec = budget.specs[role.name]
    keys = role.keys(config)
    layout = TrainLayout.of(role.megatron(config), budget.placement.size(role.name))
    rows = math.ceil(budget.rows(keys.ppo_mini_batch_size) / layout.dp)
    rows = min(rows, keys.ppo_micro_batch_size_per_gpu or rows)
    tokens = min(role.max_tokens(config), math.ceil(rows * budget.longest / layout.cp))
    return Pace(tokens, host_seconds(spec) / layout.pp, tokens * token_s(spec, layout) / layout.pp)
