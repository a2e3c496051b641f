"""Put the estimates of a step's phases together. Rewards, judges, tools, validation and saving are left out."""

from collections import defaultdict
from typing import NamedTuple

from megaflow.planning.lengths import Lengths
from megaflow.planning.model_time import Setting, Workload
from megaflow.planning.sampling_time import sampling_time
from megaflow.preflight import rates
from megaflow.preflight.holdings import engine_weights, holdings
from megaflow.preflight.memory import Budget
from megaflow.roles.actor_critic import old_pass_share
from megaflow.roles.specs import FrozenModel, TrainedModel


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
    return engine_weights(budget.config, budget.specs["rollout"]) / rates.SYNC_BYTES_A_SECOND
