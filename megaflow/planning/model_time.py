"""Estimate how long a Megatron role works in a step, on H100s."""

import math
from typing import NamedTuple

from megaflow.models.flops import training_passes
from megaflow.models.spec import ModelSpec
from megaflow.planning.lengths import Lengths
from megaflow.preflight.memory import rates
from megaflow.preflight.memory.budget import Budget
from megaflow.preflight.memory.holdings import trained_parameters
from megaflow.preflight.memory.rates import BF16_BYTES, LOGIT_BYTES, PassSize, host_seconds, layers_s
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.weights.layout import TrainLayout

_SYNCED_BYTES = 6  # of a parameter in each update: its gradient in fp32, and its new value


def _adapters_bytes(spec: ModelSpec) -> int:
    """Return what adapters move for a token in one pass. Their products are too narrow to be bound by arithmetic."""
    elements = 0
    for target in spec.lora.targets if spec.lora else ():
        inputs = spec.shape(target.kinds[0])[1]
        outputs = sum(spec.shape(kind)[0] for kind in target.kinds)
        copies = spec.experts_per_token if target.is_of_experts else 1
        elements += copies * (inputs + 4 * outputs)  # an update is written, read beside the output, and added
    return elements * BF16_BYTES


class Setting(NamedTuple):
    """All that a suggestion may change of a Megatron role."""

    layout: TrainLayout
    max_tokens: int
    recomputed: float  # the share of the layers
    share_on_host: float  # of the optimizer
    recomputes_logits: bool = True

    @classmethod
    def of(cls, budget: Budget, role: FrozenModel) -> "Setting":
        config = budget.config
        megatron = role.megatron(config)
        layout = TrainLayout.of(megatron, budget.placement.size(role.name))
        if not isinstance(role, TrainedModel):
            return cls(layout, role.max_tokens(config), 0, 0, recomputes_logits=False)
        layers = max(layout.stage_layers(budget.specs[role.name].layers) or [1])
        recomputed = megatron.override_transformer_config.recomputed_layers(layers, layout.vpp) / layers
        on_host = role.keys(config).optim.override_optimizer_config.share_on_host
        return cls(layout, role.max_tokens(config), recomputed, on_host, not role.keys(config).megatron.keeps_logits)


class Workload(NamedTuple):
    """A role's passes over a step's rows, whatever its layout."""

    spec: ModelSpec
    is_trained: bool
    passes: int  # over mini-batches, or one for a frozen role
    size: PassSize  # of one of them
    adapters_bytes: int
    dense_parameters: float
    expert_parameters: float
    node_size: int

    @classmethod
    def of(cls, budget: Budget, role: FrozenModel, lengths: Lengths, forward_only: bool = False) -> "Workload":
        """Return a trained role's update, or else a forward pass over all rows."""
        config = budget.config
        spec = budget.specs[role.name]
        prompts = config.data.train_batch_size
        updates = epochs = 1
        is_trained = isinstance(role, TrainedModel) and not forward_only
        if is_trained:
            keys = role.keys(config)
            updates = math.ceil(prompts / (keys.ppo_mini_batch_size or prompts))
            epochs = keys.ppo_epochs
        dense, experts = trained_parameters(spec)
        return cls(
            spec,
            is_trained,
            passes=updates * epochs,
            size=PassSize.of(spec, lengths.work(prompts / updates, config.model.share_prompts)),
            adapters_bytes=_adapters_bytes(spec),
            dense_parameters=dense,
            expert_parameters=experts,
            node_size=max(budget.placement.pools[budget.placement.pool_of_role[role.name]]),
        )

    def seconds(self, setting: Setting) -> float:
        layout = setting.layout
        micro_batches = math.ceil(self.size.tokens / layout.copies / setting.max_tokens)  # of one TP group
        micro_batch = PassSize(*(part / layout.copies / micro_batches for part in self.size))
        bubble = (layout.pp - 1) / layout.vpp
        longest_stage = max(layout.stage_layers(self.spec.layers) or ()) / self.spec.layers
        one_pass = (micro_batches + bubble) * self._micro_batch_s(setting, micro_batch)
        return self.passes * longest_stage * (one_pass + self._optimizer_s(setting))

    def _micro_batch_s(self, setting: Setting, size: PassSize) -> float:
        """Return the time of all layers and the head: that of the GPU or that of the host, whichever is longer."""
        spec = self.spec
        layout = setting.layout
        forward_passes = 1 + self.is_trained * setting.recomputed
        forward_s, backward_s = layers_s(spec, layout, size)
        head_s = self._head_s(size.head, setting.recomputes_logits) / layout.tp
        gpu_s = forward_passes * forward_s + self.is_trained * backward_s + head_s
        adapters_s = self.adapters_bytes / (layout.tp * rates.MEMORY_BYTES_A_SECOND)
        gpu_s += (forward_passes + self.is_trained) * size.tokens * (adapters_s + self._exchanges_s(layout))
        host_s = host_seconds(spec) * (forward_passes + 2 * self.is_trained) / 3
        return max(gpu_s, host_s)

    def _head_s(self, flops: float, recomputes_logits: bool) -> float:
        products = 1
        traffic = LOGIT_BYTES
        if self.is_trained:  # the backward pass reads the logits again, and writes their gradient
            products = training_passes(self.spec) + recomputes_logits
            traffic = 2 * LOGIT_BYTES + BF16_BYTES
        logits = flops / (2 * self.spec.hidden)
        return products * flops / rates.PRODUCT_FLOPS + traffic * logits / rates.MEMORY_BYTES_A_SECOND

    def _exchanges_s(self, layout: TrainLayout) -> float:
        """Return what one token's exchanges take in all layers, in one direction. None overlaps a product."""
        spec = self.spec
        heads = 2 * spec.query_size + 2 * max(spec.key_value_size, spec.head_size * layout.tp * layout.cp)
        of_tp = self._sending_s(4 * spec.hidden, layout.tp, span=layout.tp)
        of_cp = self._sending_s(heads / layout.tp, layout.cp, span=layout.tp * layout.cp)
        of_ep = self._sending_s(2 * spec.experts_per_token * spec.hidden / layout.tp, layout.ep, span=layout.ep)
        return spec.layers * BF16_BYTES * (of_tp + of_cp + of_ep)

    def _optimizer_s(self, setting: Setting) -> float:
        if not self.is_trained:
            return 0
        layout = setting.layout
        dense = self._sending_s(self.dense_parameters / layout.tp, layout.copies, span=layout.stage_size)
        experts = self._sending_s(
            self.expert_parameters / layout.ep, layout.stage_size // layout.ep, span=layout.stage_size
        )
        own = (self.dense_parameters + self.expert_parameters) / layout.stage_size
        on_host = setting.share_on_host * own
        updating_s = on_host / rates.HOST_UPDATES_A_SECOND + (own - on_host) / rates.OPTIMIZER_PARAMETERS_A_SECOND
        return _SYNCED_BYTES * (dense + experts) + updating_s

    def _sending_s(self, size: float, ranks: int, span: int) -> float:
        return rates.sending_s(size, ranks, span, self.node_size)
