"""Choose the keys that the user leaves open: recomputation, offloading, micro-batches and replicas on a GPU."""

import math
import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np

from megaflow.cluster.host_memory import host_memory
from megaflow.config.schema.megatron import DEFAULT_MAX_TOKENS
from megaflow.models.flops import Work
from megaflow.preflight.decisions import runs_on_gpus_here
from megaflow.preflight.memory import rates
from megaflow.preflight.memory.budget import GIB, Budget
from megaflow.preflight.memory.holdings import (
    cache_bytes_per_sequence,
    engine_weights,
    expert_parameters,
    item_size,
)
from megaflow.preflight.memory.host_needs import fullest_node
from megaflow.roles.specs import FrozenModel, TrainedModel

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

_MOST_REPLICAS = 4
# A further replica costs memory and time to start, so it has to save this much of a step's sampling.
_LEAST_SHARE_SAVED = 0.15
_LEAST_SECONDS_SAVED = 0.5
_CORES_A_REPLICA = 2  # one for its scheduler, and one for its worker and its detokenizer
_OTHER_CORES = 2  # for each GPU: the trainer's rank, the driver and the rewards
_CORES_A_GPU_ELSEWHERE = 8
_CONTEXT_SHARE = 0.4  # of the longest sequence, which a token attends to if responses average half of their limit
_PASSES_OVER_LOGITS = 2  # the head writes them, and the fused sampler reads them
_PASSES_UNDER_TOP_K_OR_P = 12  # SGLang's own sampler scales them, and makes probabilities and log-probs of them


def with_open_keys(budget: Budget, whole: int) -> Budget:
    """Note which keys are left to the plan. One micro-batch has to hold `whole` tokens, over all ranks of CP."""
    config = budget.config
    open_keys: Values = {}
    if config.rollout.log_prob_max_token_len_per_gpu is None:
        open_keys[_OLD_POLICY_KEY] = None
    for role in budget.models:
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
    return budget.with_values(budget.open_keys)


def fitted(budget: Budget) -> Budget:
    """Choose the open keys. First recompute as little as possible, then offload as little, and then fill the card.

    A card of unknown size is taken for a usual one, but gets only what makes the run need less memory.
    """
    card = budget.card
    budget = unfitted(budget)
    for role in budget.models:
        budget = _changed(budget, {role.budget_key: max(DEFAULT_MAX_TOKENS, _needed_tokens(budget, role))})
    has_valid_layouts = not any(budget.placement.layout_faults(budget.config, budget.roles, budget.specs))
    if budget.config.trainer.device == "cuda" and has_valid_layouts:
        budget = budget._replace(card=card or _USUAL_CARD)
        for role in budget.models:
            budget = _least_recomputed(budget, role, may_keep_logits=card is not None)
        if card is not None:
            budget = _least_offloaded(budget)
        for role in budget.models:
            budget = _largest_micro_batch(budget, role, _MOST_TOKENS if card else DEFAULT_MAX_TOKENS)
    actor = budget.roles.get("actor")
    if isinstance(actor, FrozenModel):
        budget = _changed(budget, {_OLD_POLICY_KEY: actor.max_tokens(budget.config)})
    return budget._replace(card=card)


def _least_recomputed(budget: Budget, role: FrozenModel, may_keep_logits: bool) -> Budget:
    """Return the first setting that fits, with the smallest micro-batch that keeps the GPU busy."""
    layout = budget.layout(role)
    spec = budget.specs[role.name]
    needed = _needed_tokens(budget, role)
    efficient = _rounded(max(_HOST_MARGIN * rates.least_tokens(spec, layout), _FEWEST_TOKENS))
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
    for role in budget.models:
        held = max(budget.holdings(role), key=sum)
        section = f"{role.key_prefix}.megatron"
        has_changing_weights = isinstance(role, TrainedModel) and not budget.specs[role.name].lora
        yield f"{section}.param_offload", held.parameters * (2 if has_changing_weights else 1)
        yield f"{section}.optimizer_offload", 2 * held.optimizer
        yield f"{section}.grad_offload", 0


def _largest_micro_batch(budget: Budget, role: FrozenModel, most: int) -> Budget:
    config = budget.config
    layout = budget.layout(role)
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
    return budget.with_values({key: value for key, value in values.items() if key in budget.open_keys})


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


def with_replicas_per_gpu(budget: Budget) -> Budget:
    """Return the budget with `rollout.replicas_per_gpu` decided, unless it is set. Its layouts have to be valid.

    A replica's scheduler is one Python thread, which a small model's GPU has to wait for. Further replicas bring
    further schedulers. But they take turns on the GPU, and each reads its own copy of the weights in every pass.

    The trainers are fitted anew to the memory that further replicas leave them. Where schedulers are the limit, the
    update is a small part of a step, so a few more recomputed layers cost less than the sampling gains.
    """
    rollout = budget.config.rollout
    if "rollout" not in budget.roles or rollout.replicas_per_gpu is not None:
        return budget
    chosen = budget.with_values({"rollout.replicas_per_gpu": 1})
    if budget.card is None or rollout.replica_size > 1:
        return chosen
    for replicas in range(2, min(_MOST_REPLICAS, _replicas_for_cores(budget)) + 1):
        more = budget.with_values({"rollout.replicas_per_gpu": replicas})
        seconds = _sampling_s(chosen)
        saved = seconds - _sampling_s(more)
        if saved < max(_LEAST_SHARE_SAVED * seconds, _LEAST_SECONDS_SAVED):
            break
        more = fitted(more)
        if not _has_room(more, chosen):
            break
        chosen = more
    return chosen


def decode_traffic_s(budget: Budget, batches: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Return a GPU's time for the reads and writes of each pass, given its requests and the tokens that each has."""
    config = budget.config
    rollout = config.rollout
    spec = budget.specs["rollout"]
    weights = np.full(len(batches), float(engine_weights(config, spec)))
    if not spec.tied:  # the embedding is only looked up
        weights -= spec.vocab * spec.hidden * item_size(config) / rollout.tensor_model_parallel_size
    if spec.experts:
        unchosen = (1 - spec.experts_per_token / spec.experts) ** (batches * rollout.data_parallel_size)
        weights -= unchosen * expert_parameters(spec) * item_size(config) / rollout.replica_size
    of_states = cache_bytes_per_sequence(config, spec, 0)
    cache = batches * (of_states + contexts * (cache_bytes_per_sequence(config, spec, 1) - of_states))
    is_cut = rollout.top_p < 1 or rollout.top_k > 0
    logits = batches * spec.vocab * rates.LOGIT_BYTES * (_PASSES_UNDER_TOP_K_OR_P if is_cut else _PASSES_OVER_LOGITS)
    layers_s = np.maximum(weights / rates.MEMORY_BYTES_A_SECOND, spec.layers * rates.DECODE_LAYER_S)
    return layers_s + (cache + logits) / rates.MEMORY_BYTES_A_SECOND


def _sampling_s(budget: Budget) -> float:
    """Estimate a step's decoding from a typical pass, which has half of the requests that a replica begins with."""
    config = budget.config
    rollout = config.rollout
    spec = budget.specs["rollout"]
    requests = budget.rows(config.data.train_batch_size) / rollout.replicas_on(budget.placement.size("rollout"))
    context = _CONTEXT_SHARE * budget.longest
    cached = budget.cache() / cache_bytes_per_sequence(config, spec, context)
    batch = max(min(requests / 2, rollout.max_num_seqs, cached), 1)
    passes = requests * min(config.data.max_response_length, budget.longest) / 2 / batch
    products_s = Work(tokens=batch, trained=batch).flops(spec) / rates.PRODUCT_FLOPS
    gpu_s = float(decode_traffic_s(budget, np.array([batch]), np.array([context]))[0]) + products_s
    return passes * max(rollout.replicas_per_device * gpu_s, batch * rates.SCHEDULER_S_A_TOKEN)


def _replicas_for_cores(budget: Budget) -> int:
    cores = _CORES_A_GPU_ELSEWHERE
    if runs_on_gpus_here(budget.config):
        cores = len(os.sched_getaffinity(0)) // sum(map(sum, budget.placement.pools.values()))
    return (cores - _OTHER_CORES) // _CORES_A_REPLICA


def _has_room(more: Budget, fewer: Budget) -> bool:
    """Say whether the cards and the host hold the further replica. A trainer that is too large anyway has no say."""
    for name in more.roles:
        has_room = more.has_room(name) and all(map(more.fits, more.phases(name)))
        if not has_room and (name == "rollout" or fewer.has_room(name)):
            return False
    if more.has_small_cache() or (fewer.has_room() and not more.has_room()):  # the latter has the sync too
        return False
    return not runs_on_gpus_here(more.config) or fullest_node(more).total <= host_memory()
