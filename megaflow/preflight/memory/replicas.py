"""Choose how many SGLang replicas each device has.

A replica's scheduler is one Python thread, which a small model's GPU has to wait for. Further replicas bring further
schedulers. But they take turns on the GPU, and each reads its own copy of the weights in every pass.
"""

import os

import numpy as np

from megaflow.cluster.host_memory import host_memory
from megaflow.config.keys import with_values
from megaflow.models.flops import Work
from megaflow.preflight.device import runs_on_gpus_here
from megaflow.preflight.memory import rates
from megaflow.preflight.memory.budget import Budget
from megaflow.preflight.memory.fitting import fitted
from megaflow.preflight.memory.holdings import cache_bytes_per_sequence, engine_weights, expert_parameters, item_size
from megaflow.preflight.memory.host_needs import fullest_node
from megaflow.preflight.memory.rates import LOGIT_BYTES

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


def with_replicas_per_gpu(budget: Budget) -> Budget:
    """Return the budget with `rollout.replicas_per_gpu` decided, unless it is set. Its layouts have to be valid.

    The trainers are fitted anew to the memory that further replicas leave them. Where schedulers are the limit, the
    update is a small part of a step, so a few more recomputed layers cost less than the sampling gains.
    """
    rollout = budget.config.rollout
    if "rollout" not in budget.roles or rollout.replicas_per_gpu is not None:
        return budget
    chosen = _with_replicas(budget, 1)
    if budget.card is None or rollout.replica_size > 1:
        return chosen
    for replicas in range(2, min(_MOST_REPLICAS, _replicas_for_cores(budget)) + 1):
        more = _with_replicas(budget, replicas)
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
    logits = batches * spec.vocab * LOGIT_BYTES * (_PASSES_UNDER_TOP_K_OR_P if is_cut else _PASSES_OVER_LOGITS)
    layers_s = np.maximum(weights / rates.MEMORY_BYTES_A_SECOND, spec.layers * rates.DECODE_LAYER_S)
    return layers_s + (cache + logits) / rates.MEMORY_BYTES_A_SECOND


def _with_replicas(budget: Budget, replicas: int) -> Budget:
    return budget._replace(config=with_values(budget.config, {"rollout.replicas_per_gpu": replicas}))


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
