"""Estimate how long a Megatron role works in a step, on H100s. It serves to rank layouts; no GPU has checked it."""

import math
from typing import NamedTuple

from megaflow.models.flops import Work, training_passes
from megaflow.models.spec import ModelSpec
from megaflow.preflight.holdings import trained_parameters
from megaflow.preflight.memory import Budget
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.weights.layout import TrainLayout

GPU_FLOPS = 600e12  # what large products reach
# The host's time for a layer's forward and backward pass, whatever the number of tokens.
_DENSE_LAYER_S = 0.003
_EXPERTS_LAYER_S = 0.007
# Bytes a second for each rank.
_WITHIN_A_NODE = 300e9
_BETWEEN_NODES = 40e9
_HOST_UPDATES_A_SECOND = 0.5e9  # parameters for each rank, with their copies there and back
_ACTIVATION_BYTES = 2
_SYNCED_BYTES = 6  # of a parameter in each update: its gradient in fp32, and its new value


def host_seconds(spec: ModelSpec) -> float:
    """Return the time that launching all layers' kernels takes, for one micro-batch, forward and backward."""
    return spec.layers * (_EXPERTS_LAYER_S if spec.experts else _DENSE_LAYER_S)


class Setting(NamedTuple):
    """All that a suggestion may change of a Megatron role."""

    layout: TrainLayout
    max_tokens: int
    recomputes: bool
    share_on_host: float  # of the optimizer

    @classmethod
    def of(cls, budget: Budget, role: FrozenModel) -> "Setting":
        config = budget.config
        megatron = role.megatron(config)
        layout = TrainLayout.of(megatron, budget.placement.size(role.name))
        if not isinstance(role, TrainedModel):
            return cls(layout, role.max_tokens(config), False, 0)
        recomputes = megatron.override_transformer_config.recompute_granularity == "full"
        on_host = role.keys(config).optim.override_optimizer_config.share_on_host
        return cls(layout, role.max_tokens(config), recomputes, on_host)


class Workload(NamedTuple):
    """A role's step, whatever its layout. Sequences count as half as long as the longest."""

    spec: ModelSpec
    is_trained: bool
    passes: int  # over mini-batches, or one for a frozen role
    tokens_a_pass: float
    flops_a_token: float
    dense_parameters: float
    expert_parameters: float
    node_size: int

    @classmethod
    def of(cls, budget: Budget, role: FrozenModel) -> "Workload":
        spec = budget.specs[role.name]
        prompts = budget.config.data.train_batch_size
        passes = 1
        if isinstance(role, TrainedModel):
            keys = role.keys(budget.config)
            mini_batch = keys.ppo_mini_batch_size or prompts
            passes = math.ceil(prompts / mini_batch) * keys.ppo_epochs
            prompts = mini_batch
        length = budget.longest / 2
        dense, experts = trained_parameters(spec)
        return cls(
            spec,
            is_trained=isinstance(role, TrainedModel),
            passes=passes,
            tokens_a_pass=budget.rows(prompts) * length,
            flops_a_token=Work(tokens=1, attended=length / 2, trained=1).flops(spec),
            dense_parameters=dense,
            expert_parameters=experts,
            node_size=max(budget.placement.pools[budget.placement.pool_of_role[role.name]]),
        )

    def seconds(self, setting: Setting) -> float:
        layout = setting.layout
        tokens = self.tokens_a_pass / layout.copies  # that pass through one TP group
        micro_batches = math.ceil(tokens / setting.max_tokens)
        bubble = (layout.pp - 1) / layout.vpp
        longest_stage = max(layout.stage_layers(self.spec.layers) or ()) / self.spec.layers
        one_pass = (micro_batches + bubble) * self._micro_batch_s(setting, tokens / micro_batches)
        return self.passes * longest_stage * (one_pass + self._optimizer_s(setting))

    def _micro_batch_s(self, setting: Setting, tokens: float) -> float:
        """Return the time of all layers: that of the GPU or that of the host, whichever is longer."""
        forward_passes = 1 + setting.recomputes
        backward_passes = training_passes(self.spec) - 1 if self.is_trained else 0
        products = (forward_passes + backward_passes) * self.flops_a_token / (setting.layout.tp * GPU_FLOPS)
        exchanges = (forward_passes + self.is_trained) * self.spec.layers * self._exchanges_s(setting.layout)
        host = host_seconds(self.spec) * (forward_passes + 2 * self.is_trained) / 3
        return max(tokens * (products + exchanges), host)

    def _exchanges_s(self, layout: TrainLayout) -> float:
        """Return what one token's exchanges take in one layer and one direction. None overlaps a product."""
        spec = self.spec
        heads = 2 * spec.query_size + 2 * max(spec.key_value_size, spec.head_size * layout.tp * layout.cp)
        of_tp = self._sending_s(4 * spec.hidden, layout.tp, span=layout.tp)
        of_cp = self._sending_s(heads / layout.tp, layout.cp, span=layout.tp * layout.cp)
        of_ep = self._sending_s(2 * spec.experts_per_token * spec.hidden / layout.tp, layout.ep, span=layout.ep)
        return _ACTIVATION_BYTES * (of_tp + of_cp + of_ep)

    def _optimizer_s(self, setting: Setting) -> float:
        layout = setting.layout
        dense = self._sending_s(self.dense_parameters / layout.tp, layout.copies, span=layout.stage_size)
        experts = self._sending_s(
            self.expert_parameters / layout.ep, layout.stage_size // layout.ep, span=layout.stage_size
        )
        on_host = setting.share_on_host * (self.dense_parameters + self.expert_parameters) / layout.stage_size
        return _SYNCED_BYTES * (dense + experts) + on_host / _HOST_UPDATES_A_SECOND if self.is_trained else 0

    def _sending_s(self, size: float, ranks: int, span: int) -> float:
        """Return the time to exchange so many bytes among some ranks, which lie within `span` neighbours."""
        return size * (ranks - 1) / ranks / (_WITHIN_A_NODE if span <= self.node_size else _BETWEEN_NODES)
