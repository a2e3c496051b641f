"""Fit the Megatron roles to the card: choose recomputation, micro-batches and offloading, where no key does."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from megaflow.config.keys import with_values
from megaflow.config.schema.megatron import DEFAULT_MAX_TOKENS
from megaflow.preflight.memory.budget import GIB, Budget
from megaflow.preflight.memory.holdings import holdings
from megaflow.preflight.memory.rates import least_tokens
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.weights.layout import TrainLayout

TOKEN_MULTIPLE = 256
_OLD_POLICY_KEY = "rollout.log_prob_max_token_len_per_gpu"
_USUAL_CARD = 80 * GIB
# Each micro-batch reads all weights and adds to all gradients. Under this size, that costs more than recomputing does.
_FEWEST_TOKENS = 4096
_MOST_TOKENS = 65536  # more would gain nothing
_HOST_MARGIN = 1.5  # micro-batches are not quite full, and the host's pace is a guess
# A pipeline needs many micro-batches for each stage. This counts rows at their longest, so it gives about half as many.
_MICRO_BATCHES_A_STAGE = 16
_OWN_WAY_TO_SAVE = re.compile("recompute|offload|cuda_graph|overlap_moe")  # Megatron's options that bear on recomputing

type Values = dict[str, Any]


def with_open_keys(budget: Budget, whole: int) -> Budget:
    """Note which keys are left to the plan. One micro-batch has to hold `whole` tokens, over all ranks of CP."""
    config = budget.config
    open_keys: Values = {}
    if config.rollout.log_prob_max_token_len_per_gpu is None:
        open_keys[_OLD_POLICY_KEY] = None
    for role in _models(budget):
        megatron = role.megatron(config)
        if role.given_max_tokens(config) is None:
            open_keys[role.budget_key] = None
        for name, value in vars(megatron).items():
            if value is None and name.endswith("_offload"):
                shares_a_gpu = config.trainer.device == "cuda" and budget.placement.is_shared(role.name)
                open_keys[f"{role.key_prefix}.megatron.{name}"] = shares_a_gpu
        if not isinstance(role, TrainedModel):
            continue
        if role.keys(config).megatron.recompute_logits is None:
            open_keys[_logits_key(role)] = True
        is_given = any(map(_OWN_WAY_TO_SAVE.search, megatron.transformer_kwargs))
        if not is_given and not megatron.override_transformer_config.has_recompute_keys:
            open_keys |= _recomputing(role, 0)
    return unfitted(budget._replace(open_keys=open_keys, whole=whole))


def unfitted(budget: Budget) -> Budget:
    """Give the open keys their plain values: no layer is recomputed, and a shared GPU is left empty."""
    return _changed(budget, dict(budget.open_keys))


def fitted(budget: Budget) -> Budget:
    """Choose the open keys. First recompute as little as possible, then offload as little, and then fill the card.

    A card of unknown size is taken for a usual one, but gets only what makes the run need less memory.
    """
    card = budget.card
    budget = unfitted(budget)
    for role in _models(budget):
        budget = _changed(budget, {role.budget_key: max(DEFAULT_MAX_TOKENS, _needed_tokens(budget, role))})
    has_valid_layouts = not any(budget.placement.layout_faults(budget.config, budget.roles, budget.specs))
    if budget.config.trainer.device == "cuda" and has_valid_layouts:
        budget = budget._replace(card=card or _USUAL_CARD)
        for role in _models(budget):
            budget = _least_recomputed(budget, role, may_keep_logits=card is not None)
        if card is not None:
            budget = _least_offloaded(budget)
        for role in _models(budget):
            budget = _largest_micro_batch(budget, role, _MOST_TOKENS if card else DEFAULT_MAX_TOKENS)
    if "actor" in budget.roles:
        actor = budget.roles["actor"]
        assert isinstance(actor, FrozenModel)
        budget = _changed(budget, {_OLD_POLICY_KEY: actor.max_tokens(budget.config)})
    return budget._replace(card=card)


def _least_recomputed(budget: Budget, role: FrozenModel, may_keep_logits: bool) -> Budget:
    """Return the first setting that fits, with the smallest micro-batch that keeps the GPU busy."""
    layout = _layout(budget, role)
    spec = budget.specs[role.name]
    needed = _needed_tokens(budget, role)
    efficient = _rounded(max(_HOST_MARGIN * least_tokens(spec, layout), _FEWEST_TOKENS))
    budget = _changed(budget, {role.budget_key: max(efficient, needed)})
    settings: list[Values] = [{}]
    if isinstance(role, TrainedModel):
        if may_keep_logits:  # for each byte that it frees, the head is cheaper to compute again than a layer
            settings.insert(0, {_logits_key(role): False})
        layers = math.ceil(max(layout.stage_layers(spec.layers) or ()) / layout.vpp)
        settings += [_recomputing(role, count) for count in range(1, layers + 1)]
    settings.append(settings[-1] | {role.budget_key: needed})
    first = bisect_left(settings, True, key=lambda values: _changed(budget, values).has_room(role.name))
    return _changed(budget, settings[min(first, len(settings) - 1)])


def _least_offloaded(budget: Budget) -> Budget:
    """Leave on the card whatever every phase has room for."""
    for key, _ in sorted(_copied_bytes(budget), key=lambda entry: entry[1], reverse=True):
        staying = _changed(budget, {key: False})
        if budget.open_keys.get(key) and staying.has_room():
            budget = staying
    return budget


def _copied_bytes(budget: Budget) -> Iterator[tuple[str, float]]:
    """Yield each key for offloading, with the bytes that it copies in a step."""
    for role in _models(budget):
        spec = budget.specs[role.name]
        held = max(holdings(budget.config, role, spec, budget.placement.size(role.name)), key=sum)
        section = f"{role.key_prefix}.megatron"
        has_changing_weights = isinstance(role, TrainedModel) and not spec.lora
        yield f"{section}.param_offload", held.parameters * (2 if has_changing_weights else 1)
        yield f"{section}.optimizer_offload", 2 * held.optimizer
        yield f"{section}.grad_offload", 0


def _largest_micro_batch(budget: Budget, role: FrozenModel, most: int) -> Budget:
    config = budget.config
    layout = _layout(budget, role)
    prompts = getattr(role.keys(config), "ppo_mini_batch_size", None) or config.data.train_batch_size
    micro_batches = _MICRO_BATCHES_A_STAGE * layout.pp if layout.pp > 1 else 1
    most = min(most, _rounded(budget.tokens_of_a_rank(prompts, layout) / micro_batches))
    sizes = range(role.max_tokens(config) + TOKEN_MULTIPLE, most + 1, TOKEN_MULTIPLE)

    def is_too_large(size: int) -> bool:
        return not _changed(budget, {role.budget_key: size}).has_room(role.name)

    fitting = bisect_left(sizes, True, key=is_too_large)
    return _changed(budget, {role.budget_key: sizes[fitting - 1]}) if fitting else budget


def _changed(budget: Budget, values: Values) -> Budget:
    """Set those of the keys that are open."""
    values = {key: value for key, value in values.items() if key in budget.open_keys}
    return budget._replace(config=with_values(budget.config, values))


def _recomputing(role: FrozenModel, layers: int) -> Values:
    """Return the keys that recompute so many layers of each stage, or of each virtual one."""
    section = f"{role.key_prefix}.megatron.override_transformer_config"
    values = {"granularity": "full", "method": "block", "num_layers": layers}
    return {f"{section}.recompute_{name}": value if layers else None for name, value in values.items()}


def _logits_key(role: FrozenModel) -> str:
    return f"{role.key_prefix}.megatron.recompute_logits"


def _needed_tokens(budget: Budget, role: FrozenModel) -> int:
    return _rounded(budget.whole / role.megatron(budget.config).context_parallel_size)


def _rounded(tokens: float) -> int:
    return math.ceil(tokens / TOKEN_MULTIPLE) * TOKEN_MULTIPLE


def _layout(budget: Budget, role: FrozenModel) -> TrainLayout:
    return TrainLayout.of(role.megatron(budget.config), budget.placement.size(role.name))


def _models(budget: Budget) -> list[FrozenModel]:
    return [role for role in budget.roles.values() if isinstance(role, FrozenModel)]
