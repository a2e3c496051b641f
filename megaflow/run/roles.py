"""Start a run's roles, and what scores its responses."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from megaflow.checkpoint.store import Checkpoint
from megaflow.experience.agents import Agents
from megaflow.experience.episode_rewards import EpisodeReward
from megaflow.experience.ranked_reward import RankedReward
from megaflow.experience.saved import NoSampler
from megaflow.preflight.decisions import max_logprob_gap
from megaflow.preflight.judge import judge_settings
from megaflow.preflight.setup import Setup
from megaflow.roles.actor_critic import Actor, Critic
from megaflow.roles.base_model import BaseOfActor
from megaflow.roles.custom import CustomRole
from megaflow.roles.judge import Judge, JudgedReward
from megaflow.roles.megatron import MegatronRole, TrainedRole
from megaflow.roles.mixed_rewards import ModelReward
from megaflow.roles.reward import Reward
from megaflow.roles.role import Deployment, Role, results
from megaflow.roles.rollout import Rollout
from megaflow.roles.scoring_model import Classifier
from megaflow.roles.specs import (
    JUDGE,
    Engines,
    FrozenModel,
    JudgeEngines,
    RoleSpec,
    ScoringModel,
    TrainedModel,
    Workers,
)
from megaflow.roles.teachers import Teachers

AGENTS = "rollout.agent"


def start_roles(setup: Setup, deployment: Deployment, resumed: Checkpoint | None, closing: ExitStack) -> dict[str, Any]:
    """Start the roles and scorers, and return them by their names and their sections'. All are ready by then."""
    # SGLang takes its memory last, so that it sizes its cache by what the others leave free.
    first = {name: spec for name, spec in setup.roles.items() if not isinstance(spec, Engines | JudgeEngines)}
    by_name: dict[str, Any] = {name: _start(spec, setup, deployment, resumed) for name, spec in first.items()}
    optimizers = [role.resume_optimizer() for role in by_name.values() if resumed and isinstance(role, TrainedRole)]
    if JUDGE in setup.roles.values():
        tokenizer = setup.tokenizers[JUDGE.name]
        settings = judge_settings(setup.config, setup.models[JUDGE.name], tokenizer)
        by_name[JUDGE.name] = Judge(deployment, settings, tokenizer, max_logprob_gap(setup.config, settings.dtype))
        closing.callback(by_name[JUDGE.name].close)
    if "rollout" in setup.roles:
        by_name["rollout"] = Rollout(deployment, replace(setup.engine, first_step=resumed.step if resumed else 0))
    started = [role.started for role in by_name.values()]
    if setup.flow.uses_base_as_reference(setup.config):
        by_name["ref"] = BaseOfActor(by_name["actor"])
    by_name["actor"].reference = by_name.get("ref")
    if teachers := [by_name[name] for name in setup.config.distillation.teacher_names]:
        by_name["actor"].teachers = Teachers(teachers, by_name["actor"], setup.teacher_ends)
    if setup.agents:
        by_name[AGENTS] = Agents(setup.agents, by_name["rollout"])
        closing.callback(by_name[AGENTS].close)
    for section in setup.flow.scores:
        rule = _start_rule(section, setup, deployment, by_name, closing) if section in setup.rules else None
        model = by_name.get(f"{section}_model")
        by_name[section] = ModelReward(model, rule, getattr(setup.config, section)) if model else rule
        if setup.config.rollout.has_agents:
            keys = getattr(setup.config, section)
            by_name[section] = EpisodeReward(section, keys, by_name[section], setup.rules.get(section))
        by_name[section] = RankedReward(section, getattr(setup.config, section), by_name[section])
    results(started + optimizers)
    if setup.agents:
        by_name[AGENTS].wait_until_up()
    if "rollout" in by_name:
        _fill_and_check(by_name["rollout"], by_name["actor"])
    if setup.config.trainer.rollouts_from:
        by_name["rollout"] = NoSampler()
    return by_name


def _fill_and_check(rollout: Rollout, actor: Actor) -> None:
    """Give the replicas their first weights, and see that they sample from them as the actor would."""
    rollout.load_weights(actor).result()
    if rollout.settings.config.enable_rollout_routing_replay:
        rollout.check_routes().result()
    if limit := actor.config.trainer.max_logprob_gap:
        rollout.check_paths(limit, actor)


def _start_rule(
    section: str, setup: Setup, deployment: Deployment, by_name: dict[str, Any], closing: ExitStack
) -> Reward | JudgedReward:
    function = setup.rules[section]
    judge = by_name[JUDGE.name] if function.calls_judge else None
    rule = Reward(
        function.with_judge(judge.address, judge.tokenizer) if judge else function, setup.tokenizer, deployment
    )
    closing.callback(rule.close)
    return JudgedReward(rule, judge) if judge else rule


def _start(spec: RoleSpec, setup: Setup, deployment: Deployment, resumed: Checkpoint | None) -> Role:
    if isinstance(spec, Workers):
        return CustomRole(spec, deployment)
    assert isinstance(spec, FrozenModel)
    model = setup.models[spec.name]
    if isinstance(spec, ScoringModel):
        return Classifier(spec, deployment, setup.config, model, setup.tokenizers)
    if not isinstance(spec, TrainedModel):  # also after a resume, a reference is the model that the run began with
        return MegatronRole(spec, deployment, setup.config, model)
    model = model.resumed_from(resumed.folder / spec.name) if resumed else model
    if spec.section != "actor":
        return Critic(spec, deployment, setup.config, model)
    distillation = setup.config.distillation
    needs_their_heads = spec.name == "actor" and distillation.distillation_loss.is_exact
    teachers = [setup.models[name] for name in distillation.teacher_names] if needs_their_heads else []
    return Actor(spec, deployment, setup.config, model, teachers)
