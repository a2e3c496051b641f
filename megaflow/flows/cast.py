"""Start a run's roles, and what scores its responses."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from megaflow.checkpoint.store import Checkpoint
from megaflow.flows.setup import Setup
from megaflow.roles.actor_critic import Actor, Critic
from megaflow.roles.custom import CustomRole
from megaflow.roles.megatron import MegatronRole, TrainedRole
from megaflow.roles.mixed_rewards import ModelReward
from megaflow.roles.reward import Reward
from megaflow.roles.role import Role, Stage, results
from megaflow.roles.rollout import Rollout
from megaflow.roles.scoring_model import Classifier
from megaflow.roles.specs import FrozenModel, RoleSpec, ScoringModel, TrainedModel, Workers


def start_cast(setup: Setup, stage: Stage, resumed: Checkpoint | None, closing: ExitStack) -> dict[str, Any]:
    """Roles by their names, and scorers by their sections'. All are ready when this returns."""
    # SGLang is the last, so that it sizes its cache by what the others leave free.
    cast: dict[str, Any] = {n: _start(spec, setup, stage, resumed) for n, spec in setup.roles.items() if n != "rollout"}
    optimizers = [role.resume_optimizer() for role in cast.values() if resumed and isinstance(role, TrainedRole)]
    if "rollout" in setup.roles:
        cast["rollout"] = Rollout(stage, replace(setup.engine, first_step=resumed.step if resumed else 0))
    started = [role.started for role in cast.values()]
    for section in setup.flow.scores:
        rule = Reward(setup.rules[section], setup.tokenizer, stage) if section in setup.rules else None
        if rule:
            closing.callback(rule.close)
        model = cast.get(f"{section}_model")
        cast[section] = ModelReward(model, rule, getattr(setup.config, section)) if model else rule
    results(started + optimizers)
    if "rollout" in cast:
        cast["rollout"].load_weights(cast["actor"]).result()
    return cast


def _start(spec: RoleSpec, setup: Setup, stage: Stage, resumed: Checkpoint | None) -> Role:
    if isinstance(spec, Workers):
        return CustomRole(spec, stage)
    assert isinstance(spec, FrozenModel)
    model = setup.models[spec.name]
    if isinstance(spec, ScoringModel):
        return Classifier(spec, stage, setup.config, model, setup.tokenizers)
    if not isinstance(spec, TrainedModel):  # also after a resume, a reference is the model that the run began with
        return MegatronRole(spec, stage, setup.config, model)
    model = replace(model, checkpoint=resumed.folder / spec.name) if resumed else model
    return (Actor if spec.section == "actor" else Critic)(spec, stage, setup.config, model)
