"""Keys that are set, but that this run does not read."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from megaflow.config.keys import KEYS, SOURCES
from megaflow.config.schema import Config
from megaflow.config.schema.data import REST_SOLVED
from megaflow.config.schema.distillation import TOP_K
from megaflow.preflight.flow import BUILT_IN, Flow
from megaflow.roles.specs import RoleSpec

_PROMPTS = "data.max_prompt_length data.max_response_length data.gen_batch_size data.reward_ data.ground_truth_key"
_SAMPLING_AHEAD = "algorithm.one_step algorithm.max_staleness algorithm.slow_groups"
_EXAMPLES = "data.max_length data.messages_key data.response_key data.prompt_dict_keys data.response_dict_keys"
_POLICY_GRADIENT = (
    "actor.policy_loss actor.clip_ratio actor.tau_ actor.entropy_coeff actor.use_kl_loss actor.kl_loss_ "
    "algorithm.adv_estimator algorithm.norm_adv algorithm.gamma algorithm.lam algorithm.use_kl_in_reward "
    "algorithm.kl_ algorithm.rollout_correction algorithm.gdpo_"
)


def idle_keys(config: Config, flow: Flow, roles: Mapping[str, RoleSpec]) -> Iterator[str]:
    """Return notes that list the unused keys, one for each reason. A user's own flow may read any key."""
    rules = list(_rules(config, flow, roles)) if config.flow in BUILT_IN else []
    found = defaultdict(list)
    for key in (key for key in KEYS if _is_set(config, key)):
        reasons = (reason for is_idle, starts, reason in rules if is_idle and key.startswith(tuple(starts.split())))
        if reason := next(reasons, None):
            found[reason].append(key)
    return (f"not used, since {reason}: {', '.join(keys)}" for reason, keys in found.items())


def _rules(config: Config, flow: Flow, roles: Mapping[str, RoleSpec]) -> Iterator[tuple[Any, str, str]]:
    """Yield whether some keys are idle, how their names start, and why."""
    actor = config.actor
    algorithm = config.algorithm
    is_sampled = flow.data == "prompts"
    of_flow = f"flow={config.flow} does not read them"
    yield True, "data.path data.output_path", "they are for megaflow generate and eval"
    yield True, "custom", "only a flow of your own reads them"
    yield (
        not is_sampled,
        f"rollout. reward. algorithm.filter_groups {_SAMPLING_AHEAD} trainer.max_logprob {_PROMPTS}",
        of_flow,
    )
    yield not algorithm.max_staleness, "algorithm.slow_groups rollout.at_sync", "algorithm.max_staleness is 0"
    keys = config.rollout
    yield not keys.has_agents, "rollout.agent. rollout.multi_turn. rollout.max_model_len", "this run has no agents"
    of_tools = "rollout.multi_turn.max_parallel rollout.multi_turn.max_tool rollout.multi_turn.tool_"
    yield not keys.multi_turn.has_tools, of_tools, "this run has no tools"
    yield is_sampled and not flow.examples_key, _EXAMPLES, of_flow
    yield not flow.uses_policy_loss, _POLICY_GRADIENT, of_flow
    yield flow.data in ("pairs", "labelled"), "actor.loss_", of_flow
    yield "cost" not in flow.scores, "cost.", of_flow
    for name in BUILT_IN:
        yield config.flow != name, f"algorithm.{name}.", of_flow
    yield from _distillation_rules(config)
    yield not config.model.lora.is_on, "model.lora.", "model.lora.rank is 0"
    yield flow.uses_base_as_reference(config), "ref.", "the reference is the actor with its adapters off"
    yield "critic" not in roles, "critic.", "this run has no critic"
    yield "ref" not in roles, "ref.", "this run has no ref"
    yield "reward_model" not in roles, "reward.reward_model.", "this run has no reward_model"
    yield "cost_model" not in roles, "cost.reward_model.", "this run has no cost_model"
    yield not config.critic.model.lora.is_on, "critic.model.lora.", "critic.model.lora.rank is 0"
    yield "judge" not in roles, "judge.", "this run has no judge"
    yield not actor.use_kl_loss, "actor.kl_loss_", "actor.use_kl_loss is off"
    yield not algorithm.use_kl_in_reward, "algorithm.kl_", "algorithm.use_kl_in_reward is off"
    yield not algorithm.filter_groups.enable, "algorithm.filter_groups.", "algorithm.filter_groups.enable is off"
    yield config.data.curriculum != REST_SOLVED, "data.rest_turns", f"data.curriculum is not {REST_SOLVED}"
    yield not config.data.val_files, "rollout.val_kwargs. trainer.test_ data.val_max", "there are no data.val_files"
    if ":" not in algorithm.adv_estimator:
        unread = {"gae": "algorithm.norm_adv", "reinforce_plus_plus": "algorithm.norm_adv algorithm.lam"}
        others = "algorithm.gamma algorithm.lam"
        if not algorithm.adv_estimator.startswith(("grpo", "gdpo")):
            others += " algorithm.norm_adv"
        yield algorithm.adv_estimator != "gdpo", "algorithm.gdpo_", "only gdpo reads them"
        yield True, unread.get(algorithm.adv_estimator, others), f"{algorithm.adv_estimator} does not read them"
    if ":" not in (loss := actor.policy_loss.loss_mode):
        unread = {"vanilla": "actor.tau_", "sapo": "actor.clip_ratio", "gpg": "actor.tau_ actor.clip_ratio"}
        unread |= dict.fromkeys(("dppo_tv", "dppo_kl"), "actor.tau_")
        yield True, unread.get(loss, "actor.tau_ actor.clip_ratio_c"), f"the {loss} loss does not read them"


def _distillation_rules(config: Config) -> Iterator[tuple[Any, str, str]]:
    keys = config.distillation
    loss = keys.distillation_loss
    section = "distillation.distillation_loss"
    yield not keys.enabled, "distillation.", "distillation.enabled is off"
    yield len(keys.teacher_names) == 1, "distillation.teacher_key", "a single teacher gets every row"
    yield loss.loss_mode != TOP_K, f"{section}.topk {section}.log_prob_", f"{loss.loss_mode} does not read them"
    yield not loss.use_policy_gradient, f"{section}.policy_ {section}.clip_", "use_policy_gradient is off"
    of_task = f"{section}.distillation_loss_coef algorithm.adv_estimator algorithm.norm_adv"
    yield keys.replaces_task, of_task, "use_task_rewards is off"


def _is_set(config: Config, key: str) -> bool:
    value = operator.attrgetter(key)(config)
    return value != KEYS[key].default and not (key in SOURCES and value == operator.attrgetter(SOURCES[key])(config))
