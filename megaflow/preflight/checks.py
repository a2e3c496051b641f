"""Check keys against one another. A fault stops the run, and a note is only printed."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from megaflow.agents.loops import agent_faults
from megaflow.algorithms.advantages import COMPARE_WITHIN_GROUPS
from megaflow.algorithms.correction import correction_faults
from megaflow.config.keys import role_keys
from megaflow.config.schema import SCORE_SECTIONS, Config
from megaflow.config.schema.algorithm import REINFORCE, AlgorithmConfig
from megaflow.config.schema.distillation import TOP_K
from megaflow.config.schema.roles import NO_REPLAY, REPLAY_OLD_POLICY, REPLAY_SAMPLER
from megaflow.data.order import curriculum_of, source_weights
from megaflow.errors import UserError
from megaflow.models.spec import ModelSpec
from megaflow.preflight.flow import BUILT_IN, Flow
from megaflow.preflight.models import lora_notes
from megaflow.preflight.sglang_arguments import engine_faults
from megaflow.roles.specs import FrozenModel, RoleSpec, TrainedModel
from megaflow.sampling.settings import extra_arguments

_CORRECTION = "algorithm.rollout_correction"
NO_TRAINING_DATA = "data.train_files is not set: give a Parquet, JSONL or JSON file"
_MOST_RESPONSES = 1 << 22

_REPLAY = "actor.router_replay.mode"
# Words in the names of SGLang's arguments, and why its routes would then not be those of the tokens.
_WRONG_ROUTES = {
    ("hierarchical_cache",): "SGLang keeps no routes with a cache that leaves the device",
    ("eplb", "ep_num_redundant", "init_expert_location"): "it gives the experts other numbers than the trainer's",
    ("two_batch_overlap",): "each half of a batch would overwrite the other's routes",
    ("return_routed_experts",): "megaflow sets it",
}


def order_faults(config: Config, flow: Flow) -> Iterator[str]:
    for read in source_weights, curriculum_of:
        try:
            read(config.data)
        except UserError as error:
            yield str(error)
    if config.data.curriculum and flow.data != "prompts":
        yield f"data.curriculum goes by the scores of responses, and flow={config.flow} samples none"


def policy_loss_faults(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    correction = algorithm.rollout_correction
    loss_mode = config.actor.policy_loss.loss_mode
    yield from correction_faults(correction)
    if algorithm.adv_estimator == "gdpo":
        yield from _gdpo_faults(algorithm)
    if correction.loss_type == REINFORCE and loss_mode not in ("vanilla", "gpg"):
        yield f"{_CORRECTION}.loss_type={REINFORCE} and actor.policy_loss.loss_mode={loss_mode} are two losses"
    distillation = config.distillation.distillation_loss
    distils_by_policy_loss = config.distillation.enabled and distillation.use_policy_gradient
    is_weighted = correction.rollout_is and not correction.bypass_mode
    is_stale_and_unweighted = algorithm.allowed_staleness and not is_weighted
    if distils_by_policy_loss and distillation.policy_loss_mode == "gpg" and is_stale_and_unweighted:
        yield f"distilling by gpg while sampling ahead needs {_CORRECTION}.rollout_is, without bypass_mode"
    if not _has_no_ratio(config):
        return
    if algorithm.allowed_staleness and not correction.rollout_is:
        yield f"the REINFORCE loss has no ratio to the sampler, so sampling ahead needs {_CORRECTION}.rollout_is"
    if distils_by_policy_loss and correction.bypass_mode and correction.rollout_is:
        yield f"in bypass mode, {_CORRECTION}.rollout_is would weigh distillation's policy gradient twice"


def policy_loss_notes(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    correction = algorithm.rollout_correction
    if correction.bypass_mode and correction.rollout_is and not _has_no_ratio(config):
        yield f"in bypass mode the loss has its own ratio to the sampler, so {_CORRECTION}.rollout_is is only measured"
    reward = config.reward
    changes_score = reward.truncated_score is not None or reward.reward_kwargs or reward.reward_model.enable
    changes_score = changes_score or config.rollout.has_agents
    if algorithm.adv_estimator == "gdpo" and changes_score and "score" not in (algorithm.gdpo_reward_keys or ()):
        yield "gdpo_reward_keys lacks `score`, so any penalty, reward model or reward for a turn has no effect on gdpo"


def _has_no_ratio(config: Config) -> bool:
    return config.actor.policy_loss.loss_mode == "gpg" or config.algorithm.rollout_correction.loss_type == REINFORCE


def _gdpo_faults(algorithm: AlgorithmConfig) -> Iterator[str]:
    names = algorithm.gdpo_reward_keys
    if not names:
        yield "algorithm.adv_estimator=gdpo needs algorithm.gdpo_reward_keys, the names of the reward's parts"
    elif algorithm.gdpo_reward_weights and len(algorithm.gdpo_reward_weights) != len(names):
        yield f"algorithm.gdpo_reward_weights should have one weight for each of {', '.join(names)}"
    if algorithm.use_kl_in_reward:
        yield "gdpo reads the reward's parts, which algorithm.use_kl_in_reward leaves alone; use actor.use_kl_loss"


def config_faults(config: Config, flow: Flow, roles: Mapping[str, RoleSpec]) -> Iterator[str]:
    """Yield the faults that any flow would have. A flow's own are in its file."""
    yield from model_faults(config, roles)
    yield from replay_faults(config, flow, roles)
    if not config.data.train_files:
        yield NO_TRAINING_DATA
    if config.trainer.critic_warmup > 1 and "critic" not in roles:
        yield f"trainer.critic_warmup={config.trainer.critic_warmup} needs a critic, which only adv_estimator=gae has"
    if config.trainer.resume_mode == "resume_path" and not config.trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path and trainer.resume_from_path go together"
    if config.trainer.val_only and not config.data.val_files:
        yield "trainer.val_only needs data.val_files"
    yield from variable_faults(config.trainer.env_vars)
    yield from order_faults(config, flow)
    if config.trainer.best_metric and not config.data.val_files:
        yield "trainer.best_metric is a validation metric, so it needs data.val_files"
    if config.trainer.best_metric and not config.trainer.saves:
        yield "trainer.best_metric chooses among checkpoints: set trainer.save_freq"
    for section in SCORE_SECTIONS:
        keys = getattr(config, section)
        if f"{section}_model" in roles and keys.reward_kwargs and not keys.rule_weight:
            yield f"{section}.reward_kwargs belongs to a rule, and with {section}.reward_model alone there is none"
    if "rollout" in roles:
        yield from _sampling_faults(config)
        if config.algorithm.max_staleness and "reward" not in flow.scores:
            yield f"algorithm.max_staleness scores ahead, so flow={config.flow} needs 'reward' among its scores"
    if flow.uses_policy_loss:
        yield from policy_loss_faults(config)


def model_faults(config: Config, roles: Mapping[str, RoleSpec]) -> Iterator[str]:
    """Yield the faults in the keys of the Megatron roles."""
    yield from _role_key_faults(config, roles)
    for spec in roles.values():
        if isinstance(spec, FrozenModel) and spec.section != "critic" and not spec.path(config):
            yield f"{spec.own_path_key} is not set: give a Hugging Face name or folder"
        if isinstance(spec, TrainedModel):
            yield from _trained_faults(config, spec)
            yield from _moment_faults(config, spec)


def variable_faults(variables: Mapping[str, object]) -> Iterator[str]:
    for name, value in variables.items():
        if not name.isidentifier() or not isinstance(value, str | int | float | None) or "\0" in str(value):
            yield f"trainer.env_vars.{name} should be a variable's name, with text or a number as its value"
        elif name.endswith("VISIBLE_DEVICES"):
            yield f"trainer.env_vars.{name} cannot be set, since each worker gets its own devices"
        elif name.startswith(("LD_", "PYTHON")) and name != "PYTHONUNBUFFERED":
            yield f"trainer.env_vars.{name} would come after a worker's start; export it before the command or Ray"


def _moment_faults(config: Config, spec: TrainedModel) -> Iterator[str]:
    options = spec.keys(config).optim.override_optimizer_config
    if set(options.moment_types) == {"fp32"}:
        return
    setting = f"{spec.key_prefix}.optim.override_optimizer_config has moments in {' and '.join(options.moment_types)}"
    if options.share_on_host:
        yield f"{setting}, but with optimizer_cpu_offload they are always fp32"
    elif config.trainer.device == "cpu" or find_spec("transformer_engine") is None:
        yield f"{setting}, which needs GPUs and Transformer Engine"


def notices(config: Config, flow: Flow) -> Iterator[str]:
    """Yield notes on keys that are allowed together, but that may not do what the user expects."""
    actor = config.actor
    batch_size = config.data.train_batch_size
    is_one_update = actor.ppo_epochs == 1 and (actor.ppo_mini_batch_size or batch_size) >= batch_size
    if actor.router_replay.mode == REPLAY_OLD_POLICY and flow.uses_policy_loss and is_one_update:
        yield f"with one update a step, {_REPLAY}=R2 changes nothing: the update has the weights of the old policy"
    yield from lora_notes(config, flow.uses_base_as_reference(config))
    trainer = config.trainer
    is_path_used = trainer.resume_mode == "resume_path" or (trainer.val_only and trainer.resume_mode == "auto")
    if trainer.resume_from_path and not is_path_used:
        yield "trainer.resume_from_path is not used, since trainer.resume_mode is not resume_path"
    if trainer.max_actor_ckpt_to_keep and not trainer.saves:
        yield "trainer.max_actor_ckpt_to_keep is set, but no checkpoint is due: set trainer.save_freq to have some"
    if flow.uses_policy_loss:
        yield from policy_loss_notes(config)
    if config.algorithm.use_kl_in_reward and config.actor.use_kl_loss:
        yield "algorithm.use_kl_in_reward and actor.use_kl_loss are both on, so the KL penalty applies twice"
    estimator = config.algorithm.adv_estimator
    may_use_estimator = flow.uses_policy_loss and config.flow not in BUILT_IN  # a built-in flow refuses this
    if may_use_estimator and estimator in COMPARE_WITHIN_GROUPS and config.rollout.n < 2:
        yield f"with rollout.n=1, algorithm.adv_estimator={estimator} gives every response an advantage of 0"


def _role_key_faults(config: Config, roles: Mapping[str, RoleSpec]) -> Iterator[str]:
    by_key_name = {spec.key_name: spec for spec in roles.values()}
    for name in config.roles:
        spec = by_key_name.get(name)
        if spec is None:
            yield f"roles.{name} is not a role of this run, which has {', '.join(roles)}"
        elif not isinstance(spec, FrozenModel):
            yield f"roles.{name} takes no keys, since it is not a Megatron role"
        elif spec.owns_section:
            yield f"roles.{name} takes no keys: those of the {name} are under {spec.section}"
        else:
            yield from role_keys(config, name, spec.section).faults


def _trained_faults(config: Config, spec: TrainedModel) -> Iterator[str]:
    own = spec.keys(config)
    section = spec.key_prefix
    batch_size = config.data.train_batch_size
    is_inherited = section != "actor" and own.ppo_mini_batch_size == config.actor.ppo_mini_batch_size
    if own.ppo_mini_batch_size and batch_size % own.ppo_mini_batch_size and not is_inherited:
        sizes = [size for size in range(1, min(batch_size, 1 << 16) + 1) if batch_size % size == 0]
        yield (
            f"{section}.ppo_mini_batch_size={own.ppo_mini_batch_size} should divide "
            f"data.train_batch_size={batch_size} (both count prompts); it can be {', '.join(map(str, sizes))}"
        )
    if len(own.optim.betas) != 2:
        yield f"{section}.optim.betas={list(own.optim.betas)} should be two numbers"


def _sampling_faults(config: Config) -> Iterator[str]:
    data = config.data
    filters = config.algorithm.filter_groups.enable
    responses = config.prompts_in_flight * config.rollout.n
    if responses > _MOST_RESPONSES:
        yield f"the batches x rollout.n make {responses} responses at once, over the limit of {_MOST_RESPONSES}"
    if config.rollout.top_k == 1:
        yield "rollout.top_k=1 is greedy decoding, which leaves nothing to learn from"
    if filters and config.rollout.n < 2:
        yield "algorithm.filter_groups.enable compares a prompt's responses, so rollout.n should be at least 2"
    if data.gen_batch_size and data.gen_batch_size % data.train_batch_size:
        yield f"data.gen_batch_size={data.gen_batch_size} should be a multiple of the batch of {data.train_batch_size}"
    elif data.gen_batch_size not in (None, data.train_batch_size) and not filters:
        yield "data.gen_batch_size is for dynamic sampling: set algorithm.filter_groups.enable=true"
    if config.algorithm.max_staleness and config.algorithm.one_step_off_policy:
        yield "algorithm.max_staleness and algorithm.one_step_off_policy both sample ahead: set only one"
    yield from engine_faults(config.rollout)
    yield from agent_faults(config)


def replay_faults(config: Config, flow: Flow, roles: Mapping[str, RoleSpec]) -> Iterator[str]:
    mode = config.actor.router_replay.mode
    returns_routes = config.rollout.enable_rollout_routing_replay
    if returns_routes is not None and returns_routes != (mode == REPLAY_SAMPLER):
        yield (
            f"rollout.enable_rollout_routing_replay={str(returns_routes).lower()} does not go with {_REPLAY}={mode}: "
            "the sampler's experts are needed under R3, and only then"
        )
    for name, keys in config.roles.items():
        if isinstance(keys, dict) and "router_replay" in keys:
            yield f"roles.{name}.router_replay cannot be set: only the actor replays routes"
    if mode == NO_REPLAY:
        return
    if config.actor.megatron.transformer_kwargs.get("mlp_chunks_for_training", 1) != 1:
        yield f"{_REPLAY}={mode} cannot go with mlp_chunks_for_training, under which a router sees only part of a pack"
    if mode == REPLAY_OLD_POLICY:
        yield from _old_policy_faults(config, flow)
    elif "rollout" in roles:
        yield from _sampled_route_faults(config)
    elif not config.trainer.rollouts_from:
        yield f"{_REPLAY}=R3 trains on the sampler's experts, and flow={config.flow} samples nothing"


def _old_policy_faults(config: Config, flow: Flow) -> Iterator[str]:
    algorithm = config.algorithm
    correction = algorithm.rollout_correction
    takes = f"{_REPLAY}=R2 takes its experts from the pass for old log-probs"
    if not flow.uses_policy_loss:
        yield f"{takes}, which flow={config.flow} does not have"
    elif correction.bypass_mode or (algorithm.allowed_staleness and not correction.is_on):
        yield (
            f"{takes}, but here the sampler is the old policy, under algorithm.rollout_correction.bypass_mode or by "
            "sampling ahead. Use R3, or algorithm.rollout_correction.rollout_is without bypass_mode"
        )


def _sampled_route_faults(config: Config) -> Iterator[str]:
    for name, value in extra_arguments(config.rollout).items():
        reasons = [reason for words, reason in _WRONG_ROUTES.items() if any(word in name for word in words)]
        if name == "chunked_prefill_size" and isinstance(value, int) and value <= 0:
            reasons.append("SGLang sizes its buffer of routes by it")
        if reasons and (value or name == "chunked_prefill_size"):
            yield f"rollout.engine_kwargs.sglang.{name}={value} cannot go with {_REPLAY}=R3: {reasons[0]}"
        if config.rollout.data_parallel_size > 1 and _asks_for_prefill_graphs(name, value):
            yield (
                f"rollout.engine_kwargs.sglang.{name}={value} cannot go with {_REPLAY}=R3 and DP attention: after a "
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


def actor_faults(config: Config, actor: ModelSpec) -> Iterator[str]:
    """Yield the keys that ask for something which the actor's model does not have."""
    mode = config.actor.router_replay.mode
    if mode != NO_REPLAY and not actor.experts:
        yield f"{_REPLAY}={mode} replays the choice of experts, and model.path is a dense model, which has none"
    loss = config.distillation.distillation_loss
    if config.distillation.enabled and actor.head != "language":
        yield "distillation needs an actor with a language head"
    if config.distillation.enabled and loss.loss_mode == TOP_K and (loss.topk or 0) > actor.vocab:
        yield f"distillation.distillation_loss.topk={loss.topk} is over the model's vocabulary of {actor.vocab}"
