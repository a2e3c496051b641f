"""Start a run's roles, and what scores its responses."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from megaflow.checkpoint.store import Checkpoint
from megaflow.experience.agents import Agents
from megaflow.experience.episode_rewards import EpisodeReward
from megaflow.preflight.setup import Setup
from megaflow.roles.actor_critic import Actor, Critic
from megaflow.roles.custom import CustomRole
from megaflow.roles.megatron import MegatronRole, TrainedRole
from megaflow.roles.mixed_rewards import ModelReward
from megaflow.roles.reward import Reward
from megaflow.roles.role import Deployment, Role, results
from megaflow.roles.rollout import Rollout
from megaflow.roles.scoring_model import Classifier
from megaflow.roles.specs import FrozenModel, RoleSpec, ScoringModel, TrainedModel, Workers

AGENTS = "rollout.agent"


def start_roles(setup: Setup, deployment: Deployment, resumed: Checkpoint | None, closing: ExitStack) -> dict[str, Any]:
    """Start the roles and scorers, and return them by their names and their sections'. All are ready by then."""
    # SGLang is the last, so that it sizes its cache by what the others leave free.
    by_name: dict[str, Any] = {
        n: _start(spec, setup, deployment, resumed) for n, spec in setup.roles.items() if n != "rollout"
    }
    optimizers = [role.resume_optimizer() for role in by_name.values() if resumed and isinstance(role, TrainedRole)]
    if "rollout" in setup.roles:
        by_name["rollout"] = Rollout(deployment, replace(setup.engine, first_step=resumed.step if resumed else 0))
    by_name["actor"].reference = by_name.get("ref")
    started = [role.started for role in by_name.values()]
    if setup.agents:
        by_name[AGENTS] = Agents(setup.agents, by_name["rollout"])
        closing.callback(by_name[AGENTS].close)
    for section in setup.flow.scores:
        rule = Reward(setup.rules[section], setup.tokenizer, deployment) if section in setup.rules else None
        if rule:
            closing.callback(rule.close)
        model = by_name.get(f"{section}_model")
        by_name[section] = ModelReward(model, rule, getattr(setup.config, section)) if model else rule
        if setup.agents:
            keys = getattr(setup.config, section)
            by_name[section] = EpisodeReward(section, keys, by_name[section], setup.rules.get(section))
    results(started + optimizers)
    if setup.agents:
        by_name[AGENTS].wait_until_up()
    if "rollout" in by_name:
        by_name["rollout"].load_weights(by_name["actor"]).result()
    return by_name


def _start(spec: RoleSpec, setup: Setup, deployment: Deployment, resumed: Checkpoint | None) -> Role:
    if isinstance(spec, Workers):
        return CustomRole(spec, deployment)
    assert isinstance(spec, FrozenModel)
    model = setup.models[spec.name]
    if isinstance(spec, ScoringModel):
        return Classifier(spec, deployment, setup.config, model, setup.tokenizers)
    if not isinstance(spec, TrainedModel):  # also after a resume, a reference is the model that the run began with
        return MegatronRole(spec, deployment, setup.config, model)
    model = replace(model, checkpoint=resumed.folder / spec.name) if resumed else model
    return (Actor if spec.section == "actor" else Critic)(spec, deployment, setup.config, model)
