"""What routing replay cannot go with."""

from collections.abc import Iterator, Mapping
from typing import Any

from megaflow.config.schema import Config
from megaflow.config.schema.roles import NO_REPLAY, REPLAY_OLD_POLICY, REPLAY_SAMPLER
from megaflow.models.spec import ModelSpec
from megaflow.preflight.flow import Flow
from megaflow.roles.specs import RoleSpec
from megaflow.sampling.settings import extra_arguments

_MODE = "actor.router_replay.mode"
# Words in the names of SGLang's arguments, and why its routes would then not be those of the tokens.
_WRONG_ROUTES = {
    ("hierarchical_cache",): "SGLang keeps no routes with a cache that leaves the device",
    ("eplb", "ep_num_redundant", "init_expert_location"): "it gives the experts other numbers than the trainer's",
    ("two_batch_overlap",): "each half of a batch would overwrite the other's routes",
    ("return_routed_experts",): "megaflow sets it",
}


def replay_faults(config: Config, flow: Flow, roles: Mapping[str, RoleSpec]) -> Iterator[str]:
    mode = config.actor.router_replay.mode
    returns_routes = config.rollout.enable_rollout_routing_replay
    if returns_routes is not None and returns_routes != (mode == REPLAY_SAMPLER):
        yield (
            f"rollout.enable_rollout_routing_replay={str(returns_routes).lower()} does not go with {_MODE}={mode}: "
            "the sampler's experts are needed under R3, and only then"
        )
    for name, keys in config.roles.items():
        if isinstance(keys, dict) and "router_replay" in keys:
            yield f"roles.{name}.router_replay cannot be set: only the actor replays routes"
    if mode == NO_REPLAY:
        return
    if config.actor.megatron.transformer_kwargs.get("mlp_chunks_for_training", 1) != 1:
        yield f"{_MODE}={mode} cannot go with mlp_chunks_for_training, under which a router sees only part of a pack"
    if mode == REPLAY_OLD_POLICY:
        yield from _old_policy_faults(config, flow)
    elif "rollout" in roles:
        yield from _engine_faults(config)
    elif not config.trainer.rollouts_from:
        yield f"{_MODE}=R3 trains on the sampler's experts, and flow={config.flow} samples nothing"


def _old_policy_faults(config: Config, flow: Flow) -> Iterator[str]:
    algorithm = config.algorithm
    correction = algorithm.rollout_correction
    takes = f"{_MODE}=R2 takes its experts from the pass for old log-probs"
    if not flow.uses_policy_loss:
        yield f"{takes}, which flow={config.flow} does not have"
    elif correction.bypass_mode or (algorithm.allowed_staleness and not correction.is_on):
        yield (
            f"{takes}, but here the sampler is the old policy, under algorithm.rollout_correction.bypass_mode or by "
            "sampling ahead. Use R3, or algorithm.rollout_correction.rollout_is without bypass_mode"
        )


def _engine_faults(config: Config) -> Iterator[str]:
    for name, value in extra_arguments(config.rollout).items():
        reasons = [reason for words, reason in _WRONG_ROUTES.items() if any(word in name for word in words)]
        if name == "chunked_prefill_size" and isinstance(value, int) and value <= 0:
            reasons.append("SGLang sizes its buffer of routes by it")
        if reasons and (value or name == "chunked_prefill_size"):
            yield f"rollout.engine_kwargs.sglang.{name}={value} cannot go with {_MODE}=R3: {reasons[0]}"
        if config.rollout.data_parallel_size > 1 and _asks_for_prefill_graphs(name, value):
            yield (
                f"rollout.engine_kwargs.sglang.{name}={value} cannot go with {_MODE}=R3 and DP attention: after a "
                "graph for prefill, SGLang gives a DP group another group's routes"
            )


def _asks_for_prefill_graphs(name: str, value: Any) -> bool:
    if name == "disable_prefill_cuda_graph":
        return not value
    if name == "cuda_graph_backend_prefill":
        return value not in (None, "disabled")
    if name == "cuda_graph_config" and isinstance(value, dict) and isinstance(value.get("prefill"), dict):
        return value["prefill"].get("backend", "disabled") != "disabled"
    return False


def replay_model_faults(config: Config, actor: ModelSpec) -> Iterator[str]:
    mode = config.actor.router_replay.mode
    if mode != NO_REPLAY and not actor.experts:
        yield f"{_MODE}={mode} replays the choice of experts, and model.path is a dense model, which has none"


def replay_notices(config: Config, flow: Flow) -> Iterator[str]:
    actor = config.actor
    batch_size = config.data.train_batch_size
    is_one_update = actor.ppo_epochs == 1 and (actor.ppo_mini_batch_size or batch_size) >= batch_size
    if actor.router_replay.mode == REPLAY_OLD_POLICY and flow.uses_policy_loss and is_one_update:
        yield f"with one update a step, {_MODE}=R2 changes nothing: the update has the weights of the old policy"
