"""Estimate how long SGLang samples a step's responses on H100s."""

import math
from typing import NamedTuple

import numpy as np

from megaflow.models.flops import Work
from megaflow.planning.lengths import Lengths
from megaflow.preflight import rates
from megaflow.preflight.holdings import cache_bytes_per_sequence, engine_weights, expert_parameters
from megaflow.preflight.layer_time import BF16_BYTES, LOGIT_BYTES, PassSize, layers_s
from megaflow.preflight.memory import Budget
from megaflow.weights.layout import TrainLayout

_PASSES_OVER_LOGITS = 6  # the temperature, the softmax and the log-probs each read and write them


class SamplingTime(NamedTuple):
    seconds: float
    scheduler_bound_s: float  # the part of them in which the GPU waits for SGLang's scheduler


def sampling_time(budget: Budget, lengths: Lengths) -> SamplingTime:
    """Follow one scheduler through its even share of the step: the prompts, and then one pass for each position."""
    config = budget.config
    rollout = config.rollout
    schedulers = budget.placement.size("rollout") // rollout.tensor_model_parallel_size
    requests = math.ceil(config.data.train_batch_size * lengths.responses_a_prompt / schedulers)
    cached = budget.cache() / cache_bytes_per_sequence(config, budget.specs["rollout"], lengths.context + 1)
    at_once = max(min(requests, rollout.max_num_seqs / rollout.data_parallel_size, cached), 1)

    # While requests wait, each that ends is replaced, and the batch stays full. Then it dwindles.
    full_passes = (requests - at_once) * lengths.response / at_once
    running = at_once * lengths.still_running
    repeats = np.r_[full_passes, lengths.spacing * np.minimum(running, 1)]  # the last may be reached by no response
    batches = np.r_[at_once, np.maximum(running, 1)]
    contexts = np.r_[lengths.context, lengths.prompt + lengths.positions]

    gpu_s = _decoding_s(budget, batches, contexts)
    scheduler_s = batches * rates.SCHEDULER_S_A_TOKEN  # it prepares one pass while the GPU runs another
    prompts = requests / lengths.responses_a_prompt
    prefill = Work(prompts * lengths.prompt, prompts * lengths.prompt**2 / 2)
    seconds = _computing_s(budget, prefill) + repeats @ np.maximum(gpu_s, scheduler_s)
    return SamplingTime(float(seconds), float(repeats @ np.where(scheduler_s > gpu_s, scheduler_s, 0)))


def _decoding_s(budget: Budget, batches: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Return the GPU's time for each pass, given its number of requests and the tokens that each has in the cache."""
    config = budget.config
    rollout = config.rollout
    spec = budget.specs["rollout"]
    weights = np.full(len(batches), float(engine_weights(config, spec)))
    if not spec.tied:  # the embedding is only looked up
        weights -= spec.vocab * spec.hidden * BF16_BYTES / rollout.tensor_model_parallel_size
    if spec.experts:
        unchosen = (1 - spec.experts_per_token / spec.experts) ** (batches * rollout.data_parallel_size)
        weights -= unchosen * expert_parameters(spec) * BF16_BYTES / rollout.replica_size
    of_states = cache_bytes_per_sequence(config, spec, 0)
    cache = batches * (of_states + contexts * (cache_bytes_per_sequence(config, spec, 1) - of_states))
    logits = batches * spec.vocab * LOGIT_BYTES * _PASSES_OVER_LOGITS
    computing = batches * _computing_s(budget, Work(tokens=1, trained=1))
    return (weights + cache + logits) / rates.MEMORY_BYTES_A_SECOND + computing


def _computing_s(budget: Budget, work: Work) -> float:
    """Return the time of a forward pass's arithmetic and exchanges, on one rank."""
    rollout = budget.config.rollout
    spec = budget.specs["rollout"]
    tp = rollout.tensor_model_parallel_size
    node_size = max(budget.placement.pools[budget.placement.pool_of_role["rollout"]])
    size = PassSize.of(spec, work)
    forward_s, _ = layers_s(spec, TrainLayout(tp, tp=tp), size)
    head_s = size.head / (tp * rates.PRODUCT_FLOPS)
    exchanged = 4 * spec.hidden * BF16_BYTES * spec.layers * work.tokens * rollout.data_parallel_size
    exchanges_s = rates.sending_s(exchanged, rollout.replica_size, rollout.replica_size, node_size)
    return forward_s + head_s + exchanges_s
