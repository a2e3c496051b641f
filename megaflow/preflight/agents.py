"""A run's agents, as part of its review: how long their context is, and whether they load."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megaflow.agents.files import AgentFiles
from megaflow.agents.loops import AgentFindings, AgentSetup, check_agents
from megaflow.config.schema import Config
from megaflow.data.prompts import Prompts
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec
from megaflow.models.tokenizer import stop_tokens
from megaflow.roles.specs import FrozenModel, RoleSpec, ScoringModel


def training_limits(config: Config, roles: Mapping[str, RoleSpec], specs: Mapping[str, ModelSpec]) -> list[int]:
    """Return the lengths that no row of a run may pass: each model's context, and each micro-batch's budget."""
    limits = [config.old_policy_max_tokens * config.actor.megatron.context_parallel_size]
    for name, role in roles.items():
        if isinstance(role, FrozenModel) and not isinstance(role, ScoringModel):
            spec = specs[name]
            limits += [role.longest_sequence(config), spec.max_length]
    return limits


def context_of(config: Config, longest_prompt: int, limits: Iterable[int]) -> int:
    """Return the context of an agent's calls. Unless it is set, it has room for the prompt and the episode's budget."""
    data = config.data
    roomy = min(data.max_prompt_length + data.max_response_length, *limits)
    return config.rollout.max_model_len or max(roomy, longest_prompt + data.max_response_length)


def load_agents(
    config: Config, model: Model, tokenizer: Any, context: int, data: Sequence[Prompts]
) -> tuple[AgentSetup, AgentFindings]:
    setup = AgentSetup(config, tokenizer, stop_tokens(model, tokenizer), model.spec.vocab, context, AgentFiles())
    found = check_agents(setup, data)
    setup.files = found.files
    return setup, found
