"""Estimate a step's time on H100s. Rewards, judges, tools, validation and saving are left out."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from megaflow.models.flops import Work
from megaflow.planning.lengths import Lengths
from megaflow.planning.model_time import Setting, Workload
from megaflow.preflight.memory import rates
from megaflow.preflight.memory.budget import Budget
from megaflow.preflight.memory.holdings import cache_bytes_per_sequence, engine_weights, holdings
from megaflow.preflight.memory.rates import BF16_BYTES, PassSize, layers_s
from megaflow.preflight.memory.replicas import decode_traffic_s
from megaflow.roles.actor_critic import old_pass_share
from megaflow.roles.specs import FrozenModel, TrainedModel
from megaflow.weights.layout import TrainLayout


class SamplingTime(NamedTuple):
    seconds: float
    scheduler_bound_s: float  # the part of them in which the GPU waits for SGLang's scheduler


def sampling_time(budget: Budget, lengths: Lengths) -> SamplingTime:
    """Follow one scheduler through its even share of the step: the prompts, and then one pass for each position."""
    config = budget.config
    rollout = config.rollout
    schedulers = rollout.replicas_on(budget.placement.size("rollout")) * rollout.data_parallel_size
    requests = math.ceil(config.data.train_batch_size * lengths.responses_a_prompt / schedulers)
    cached = budget.cache() / cache_bytes_per_sequence(config, budget.specs["rollout"], lengths.context + 1)
    at_once = max(min(requests, rollout.max_num_seqs / rollout.data_parallel_size, cached), 1)

    # While requests wait, each that ends is replaced, and the batch stays full. Then it dwindles.
    full_passes = (requests - at_once) * lengths.response / at_once
    running = at_once * lengths.still_running
    repeats = np.r_[full_passes, lengths.spacing * np.minimum(running, 1)]  # the last may be reached by no response
    batches = np.r_[at_once, np.maximum(running, 1)]
    contexts = np.r_[lengths.context, lengths.prompt + lengths.positions]

    turns = rollout.replicas_per_device  # the GPU runs a pass of each of its replicas, one after another
    computing_s = batches * _computing_s(budget, Work(tokens=1, trained=1))
    gpu_s = turns * (decode_traffic_s(budget, batches, contexts) + computing_s)
    scheduler_s = batches * rates.SCHEDULER_S_A_TOKEN  # it prepares one pass while the GPU runs another
    prompts = requests / lengths.responses_a_prompt
    prefill = Work(prompts * lengths.prompt, prompts * lengths.prompt**2 / 2)
    seconds = turns * _computing_s(budget, prefill) + repeats @ np.maximum(gpu_s, scheduler_s)
    return SamplingTime(float(seconds), float(repeats @ np.where(scheduler_s > gpu_s, scheduler_s, 0)))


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


class TimedPhase(NamedTuple):
    role: str
    phase: str
    seconds: float


class StepTime(NamedTuple):
    seconds: float
    phases: list[TimedPhase]
    scheduler_bound_s: float  # of the sampling


def step_time(budget: Budget, lengths: Lengths, uses_base_as_reference: bool) -> StepTime:
    """Sampling, forward passes and updates follow one another. Within each, roles on different pools work at once."""
    config = budget.config
    models = [role for role in budget.roles.values() if isinstance(role, FrozenModel)]
    trained = [role for role in models if isinstance(role, TrainedModel)]

    def timed(role: FrozenModel, phase: str, max_tokens: int | None = None) -> TimedPhase:
        setting = Setting.of(budget, role)
        setting = setting._replace(max_tokens=max_tokens or setting.max_tokens)
        workload = Workload.of(budget, role, lengths, forward_only=phase != "update")
        return TimedPhase(role.name, phase, workload.seconds(setting))

    forwards = []
    old_share = old_pass_share(config, config.actor, config.actor.router_replay.mode, budget.placement.pool_of_role)
    for role in models:
        if role.name == "actor" and _has_responses(budget) and old_share:
            whole = timed(role, "old log-probs", config.old_policy_max_tokens)
            forwards.append(whole._replace(seconds=old_share * whole.seconds))
        if role.name == "actor" and uses_base_as_reference:
            forwards.append(timed(role, "reference"))
        if role not in trained or role.section == "critic":
            forwards.append(timed(role, "forward"))
    updates = [timed(role, "update") for role in trained]
    moves = [TimedPhase(role.name, "offloading", _offloading_s(budget, role)) for role in models]
    moves = [move for move in moves if move.seconds]
    training_s = sum(_of_busiest_pool(budget, stage) for stage in (forwards, updates, moves))
    if "rollout" not in budget.roles:
        return StepTime(training_s, [*forwards, *updates, *moves], 0)

    sampling = sampling_time(budget, lengths)
    sync = TimedPhase("rollout", "weight sync", _sync_s(budget))
    seconds = sampling.seconds + training_s
    if config.algorithm.allowed_staleness and not budget.placement.is_shared("rollout"):
        seconds = max(sampling.seconds, training_s)
    phases = [TimedPhase("rollout", "sampling", sampling.seconds), *forwards, *updates, sync, *moves]
    return StepTime(seconds + sync.seconds, phases, sampling.scheduler_bound_s)


def _has_responses(budget: Budget) -> bool:
    return "rollout" in budget.roles or bool(budget.config.trainer.rollouts_from)


def _of_busiest_pool(budget: Budget, phases: list[TimedPhase]) -> float:
    by_pool: dict[str, float] = defaultdict(float)
    for phase in phases:
        by_pool[budget.placement.pool_of_role[phase.role]] += phase.seconds
    return max(by_pool.values(), default=0)


def _offloading_s(budget: Budget, role: FrozenModel) -> float:
    """Trained weights go both ways, and frozen ones only come back. Adam's state returns beside the update."""
    if not budget.placement.is_shared(role.name):
        return 0
    spec = budget.specs[role.name]
    keys = vars(role.megatron(budget.config))
    weights_trips = 2 if isinstance(role, TrainedModel) and not spec.lora else 1
    moved = [
        weights_trips * held.parameters * keys["param_offload"] + held.optimizer * keys.get("optimizer_offload", 0)
        for held in holdings(budget.config, role, spec, budget.placement.size(role.name))
    ]
    return max(moved) / rates.PINNED_BYTES_A_SECOND


def _sync_s(budget: Budget) -> float:
    """All of SGLang's ranks take in their weights at once, no faster than from a trainer on their own card."""
    replicas = budget.config.rollout.replicas_per_device
    return replicas * engine_weights(budget.config, budget.specs["rollout"]) / rates.SYNC_BYTES_A_SECOND
