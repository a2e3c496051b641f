"""Add to a cluster's models all else that a flow calls: its reference and teachers, agents and scorers."""

from contextlib import ExitStack, closing
from typing import Any

from megaflow.experience.agents import Agents
from megaflow.experience.saved import NoSampler
from megaflow.preflight.setup import Setup
from megaflow.roles.megatron import BaseOfActor
from megaflow.roles.specs import JUDGE
from megaflow.roles.teachers import Teachers
from megaflow.run.cluster import Cluster
from megaflow.scoring.rule import Rule
from megaflow.scoring.scorer import Scorer

AGENTS = "rollout.agent"


def start_roles(setup: Setup, cluster: Cluster, stack: ExitStack) -> dict[str, Any]:
    """Return the roles by their names and the scorers by their sections', once all are ready."""
    by_name = dict(cluster.roles)
    actor = by_name["actor"]
    if setup.flow.uses_base_as_reference(setup.config):
        by_name["ref"] = BaseOfActor(actor)
    actor.reference = by_name.get("ref")
    if teachers := [by_name[name] for name in setup.config.distillation.teacher_names]:
        actor.teachers = Teachers(teachers, actor, setup.teacher_ends)
    if setup.agents:
        by_name[AGENTS] = stack.enter_context(closing(Agents(setup.agents, by_name["rollout"])))
    for section in setup.flow.scores:
        by_name[section] = _start_scorer(section, setup, cluster, stack)
    cluster.wait_until_up()
    if setup.agents:
        by_name[AGENTS].pool.wait_until_up()
    if setup.config.trainer.rollouts_from:
        by_name["rollout"] = NoSampler()
    return by_name


def _start_scorer(section: str, setup: Setup, cluster: Cluster, stack: ExitStack) -> Scorer:
    keys = getattr(setup.config, section)
    function = setup.rules.get(section)
    judge = None
    rule = None
    if function and function.calls_judge:
        judge = cluster.roles[JUDGE.name]
        function = function.with_judge(judge.address, judge.tokenizer)
    if function:
        rule = stack.enter_context(closing(Rule(function, setup.tokenizer, cluster.deployment)))
    return Scorer(section, keys, setup.tokenizer, rule, judge, cluster.roles.get(f"{section}_model"))
