"""Whether a trained role's micro-batches keep its GPUs busy, or leave them waiting for the host to launch kernels."""

import math
from typing import NamedTuple

from megaflow.models.flops import forward_flops
from megaflow.preflight.memory import Budget
from megaflow.roles.specs import TrainedModel
from megaflow.weights.layout import TrainLayout

_GPU_FLOPS = 600e12  # what an H100's large products reach
# The host's time for a layer's forward and backward pass, whatever the number of tokens.
_DENSE_LAYER_S = 0.003
_EXPERTS_LAYER_S = 0.007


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
    tokens = min(role.max_tokens(config), rows * budget.longest)
    # As sequences of one token: attention and the head only add to the GPU's time, and by an unknown amount.
    flops = 3 * tokens * forward_flops(spec, 1, [], 0)
    host_s = spec.layers * (_EXPERTS_LAYER_S if spec.experts else _DENSE_LAYER_S)
    return Pace(tokens, host_s / layout.pp, flops / (layout.tp * layout.pp * _GPU_FLOPS))
