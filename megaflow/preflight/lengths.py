"""Whether the longest sequence fits each model's context and each micro-batch."""

from collections.abc import Iterator, Mapping

from megaflow.config.schema import Config
from megaflow.config.schema.megatron import DEFAULT_MAX_TOKENS
from megaflow.data.examples import Examples
from megaflow.models.spec import ModelSpec
from megaflow.preflight.flow import BUILT_IN
from megaflow.preflight.inputs import Inputs
from megaflow.roles.specs import ACTOR, FrozenModel, RoleSpec, ScoringModel


def tokens_held_whole(config: Config, inputs: Inputs | None, longest: int) -> int:
    """Return the most tokens that cannot be dealt to different micro-batches."""
    if inputs and isinstance(inputs.train, Examples):
        sets = [rows for rows in (inputs.train, inputs.validation) if isinstance(rows, Examples)]
        longest = max(longest, *(rows.largest_unit(config.model.share_prompts) for rows in sets))
    if config.flow not in BUILT_IN:  # it may make longer rows than its data has
        return max(longest, DEFAULT_MAX_TOKENS)
    return longest


def length_faults(
    config: Config, roles: Mapping[str, RoleSpec], specs: Mapping[str, ModelSpec], inputs: Inputs
) -> Iterator[str]:
    length = inputs.longest(config)
    sampled = config.data.max_response_length
    sequence = f"the longest example has {length} tokens"
    if inputs.prompts and not (inputs.supervised and inputs.supervised.longest == length):
        prompt = length - sampled
        sequence = f"the longest prompt ({prompt} tokens) and data.max_response_length={sampled} make {length} tokens"
        if config.rollout.has_agents and config.rollout.max_model_len == length:
            sequence = f"an agent's context (rollout.max_model_len, or the prompt and the response) has {length} tokens"
    yield from sequence_faults(config, roles, specs, length, sequence)

    actor = config.actor
    if isinstance(inputs.train, Examples) and inputs.train.rows[0].is_pair:
        cp = actor.megatron.context_parallel_size
        pair = inputs.train.largest_unit(config.model.share_prompts)
        if length <= ACTOR.longest_sequence(config) < pair:
            budget = _budget_words(ACTOR.budget_key, ACTOR.max_tokens(config), cp)
            yield f"the largest pair has {pair} tokens, over {budget}; a micro-batch must hold a whole pair"
        if actor.ppo_micro_batch_size_per_gpu == 1:
            yield "actor.ppo_micro_batch_size_per_gpu counts responses, so for pairs it should be at least 2"


def sequence_faults(
    config: Config, roles: Mapping[str, RoleSpec], specs: Mapping[str, ModelSpec], length: int, sequence: str
) -> Iterator[str]:
    """`sequence` says in words where the length comes from. A scoring model cuts what it reads to fit."""
    actor_cp = config.actor.megatron.context_parallel_size
    budgets = {}
    if "rollout" in roles or config.trainer.rollouts_from:
        budgets["rollout.log_prob_max_token_len_per_gpu"] = config.old_policy_max_tokens, actor_cp
    for name, role in roles.items():
        if isinstance(role, FrozenModel) and not isinstance(role, ScoringModel):
            spec = specs[name]
            budgets[role.budget_key] = role.max_tokens(config), role.megatron(config).context_parallel_size
            if length > spec.max_length:
                yield f"{sequence}, over the model's context of {spec.max_length}"
    for key, (budget, cp) in budgets.items():
        is_like_the_actors = budget == ACTOR.max_tokens(config) and cp == actor_cp
        is_inherited = is_like_the_actors and not key.startswith("actor.")
        if length > budget * cp and not is_inherited:
            limit = _budget_words(key, budget, cp)
            yield f"{sequence}, over {limit}; a micro-batch must hold at least one whole sequence"


def _budget_words(key: str, budget: int, cp: int) -> str:
    return f"{key}={budget}" if cp == 1 else f"{key}={budget} x CP {cp}"
