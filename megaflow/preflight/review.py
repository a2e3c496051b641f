"""Read and check all that can be known before Ray starts, and go on past a fault to find the others."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import torch

from megaflow.agents.loops import AgentFindings, AgentSetup
from megaflow.batch import Batch
from megaflow.cluster.host_memory import host_memory
from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.data.files import read_rows
from megaflow.errors import UserError
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec
from megaflow.models.tokenizer import for_chat, load_renderer, stop_tokens
from megaflow.preflight.checks import NO_TRAINING_DATA, actor_faults, config_faults, notices
from megaflow.preflight.decisions import card_bytes, choose_device, decided, planned_device, runs_on_gpus_here
from megaflow.preflight.distillation import differing_ends, distillation_faults, distillation_notes, end_notes
from megaflow.preflight.flow import Flow, load_flow
from megaflow.preflight.idle_keys import idle_keys
from megaflow.preflight.inputs import (
    Inputs,
    context_of,
    length_faults,
    load_agents,
    load_inputs,
    load_rules,
    sequence_faults,
    tokens_held_whole,
    training_limits,
)
from megaflow.preflight.judge import judge_faults, with_verls_judge
from megaflow.preflight.memory.budget import Budget, memory_findings
from megaflow.preflight.memory.fitting import fitted, with_open_keys, with_replicas_per_gpu
from megaflow.preflight.memory.host_needs import fullest_node, host_findings
from megaflow.preflight.models import find_models, load_tokenizers, slow_kernel_notes, with_pad_token
from megaflow.preflight.placement import Placement
from megaflow.preflight.profiling import profiling_notes
from megaflow.preflight.saved_rollouts import for_saved_rollouts
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.peers.modules import scorer_notes
from megaflow.roles.specs import RoleSpec
from megaflow.roles.teachers import EndTokens
from megaflow.user_code import UserFile, choose, forget_user_files


@dataclass
class Review:
    """All that has been read and checked. What a fault or a missing file stood in the way of is left empty."""

    config: Config
    faults: list[str]
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    flow: Flow | None = None
    roles: dict[str, RoleSpec] = field(default_factory=dict)
    rules: dict[str, RewardFunction] = field(default_factory=dict)  # by the config's section
    metrics: list[Callable[[Batch], Mapping[str, float]]] = field(default_factory=list)
    placement: Placement | None = None
    models: dict[str, Model] = field(default_factory=dict)  # by role
    tokenizers: dict[str, Any] = field(default_factory=dict)  # the actor's, and each scoring model's
    teacher_ends: dict[str, EndTokens] = field(default_factory=dict)  # of those whose end is not the student's
    inputs: Inputs | None = None
    agents: AgentSetup | None = None
    agent_findings: AgentFindings | None = None
    budget: Budget | None = None
    has_valid_layouts: bool = False

    @property
    def specs(self) -> dict[str, ModelSpec]:
        return {role: model.spec for role, model in self.models.items()}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.faults += error.faults


def review(config: Config, faults: Iterable[str] = (), is_plan: bool = False, reward: UserFile | None = None) -> Review:
    """Read and check a config's inputs.

    A plan needs no GPU, weights, tokenizer or data. A run does not read large files once it has found a fault.
    A `reward` stands in for the file of `reward.custom_reward_function.path`.
    """
    forget_user_files()
    config = with_verls_judge(config)
    found = Review(config, list(faults))
    with found.collecting():
        flow = load_flow(config)
        config, found.notes = for_saved_rollouts(config, flow)
        found.config = config
        found.flow = flow
        found.roles = flow.roles_for(config)
    if found.flow is None:  # all else depends on it
        return found
    roles = found.roles
    device = planned_device(config)
    found.faults += [*config_faults(config, flow, roles), *flow.faults(config)]
    if "wandb" in config.trainer.logger and not find_spec("wandb"):
        found.faults.append("trainer.logger has wandb, which is not installed: pip install wandb")
    found.notes += [*idle_keys(config, flow, roles), *notices(config, flow)]
    with found.collecting():
        found.faults += distillation_faults(config, flow)
    with found.collecting():
        found.rules = load_rules(config, flow, reward)
        for rule in found.rules.values():
            found.notes += scorer_notes([rule.source, rule.manager_source])
        found.faults += judge_faults(config, found.rules) if flow.scores else ()
    with found.collecting():
        found.metrics = [choose("algorithm.metrics", name, {}) for name in config.algorithm.metrics]
    with found.collecting():
        device = choose_device(config, samples="rollout" in roles, is_plan=is_plan)
    with found.collecting():
        found.placement = Placement.of(config, roles, torch.cuda.device_count() if device == "cuda" else 0)
    with found.collecting():
        found.models = find_models(config, roles, needs_weights=not (is_plan or found.faults))
    if found.models:
        found.faults += actor_faults(config, found.specs["actor"])
    if found.placement and found.models:
        found.faults += found.placement.faults(config, roles, found.specs)
        found.has_valid_layouts = not any(found.placement.layout_faults(config, roles, found.specs))
    if is_plan or not found.faults:
        _read_inputs(found, flow, is_plan)
    if found.placement:
        train_rows = len(found.inputs.train) if found.inputs else None
        found.config = decided(config, device, roles, found.placement, train_rows)
        found.notes += profiling_notes(found.config, roles, found.placement)
    if "rollout" in roles and config.rollout.has_agents:
        with found.collecting():
            _load_agents(found)
    if found.models:
        _check_sizes(found, flow, is_plan)
    found.faults = list(dict.fromkeys(found.faults))
    return found


def _read_inputs(found: Review, flow: Flow, is_plan: bool) -> None:
    config = found.config
    models = found.models
    if is_plan and models and not all(model.has_weights for model in models.values()):
        found.skipped.append("the weights' names and shapes, since the weights are not here")
    has_tokenizer = bool(models) and (not is_plan or any(models["actor"].folder.glob("tokenizer*")))
    renderer = None
    if has_tokenizer:
        with found.collecting():
            found.tokenizers = load_tokenizers(config, found.roles, models)
            if models["actor"].spec.head == "value":
                models["actor"] = with_pad_token(models["actor"], found.tokenizers["actor"])
            renderer = load_renderer(config, models["actor"], found.tokenizers["actor"])
    if not config.data.train_files:
        found.faults.remove(NO_TRAINING_DATA)
        found.skipped.append("the data, its lengths and the reward's trial, since data.train_files is not set")
    elif renderer:
        with found.collecting():
            found.inputs = load_inputs(config, flow, models["actor"], renderer, found.rules)
            found.notes += found.inputs.notes(flow.examples_key)
            is_templated = found.inputs.is_templated or (config.rollout.has_agents and renderer.has_template)
            if flow.data == "prompts" or not is_templated:  # a conversation ends as its template says
                found.teacher_ends = differing_ends(config, models, found.tokenizers["actor"])
                found.notes += end_notes(config, found.teacher_ends, found.tokenizers["actor"])
            actor = models["actor"] = for_chat(models["actor"], config, renderer, is_templated)
            if teachers_ends := {ends.teacher for ends in found.teacher_ends.values()}:
                own_ends = stop_tokens(actor, found.tokenizers["actor"])
                models["actor"] = replace(actor, turn_ends=tuple(sorted({*own_ends, *teachers_ends})))
    elif is_plan:
        found.skipped.append("all but the first row of the data, and the reward's trial, since there is no tokenizer")
        for key, files in ("data.train_files", config.data.train_files), ("data.val_files", config.data.val_files):
            with found.collecting():
                next(iter(read_rows(key, files, config.data) if files else ()), None)


def _load_agents(found: Review) -> None:
    if not found.inputs:
        found.skipped.append("the agents and their tools, since the data has not been read")
        return
    data = found.inputs.prompts
    limits = training_limits(found.config, found.roles, found.specs)
    context = context_of(found.config, max(rows.longest for rows in data), limits)
    found.config = with_values(found.config, {"rollout.max_model_len": context})
    model = found.models["actor"]
    found.agents, found.agent_findings = load_agents(found.config, model, found.tokenizers["actor"], context, data)
    found.notes += found.agent_findings.notes


def _check_sizes(found: Review, flow: Flow, is_plan: bool) -> None:
    config = found.config
    data = found.config.data
    if found.inputs:
        longest = found.inputs.longest(config)
    else:
        longest = data.max_prompt_length + data.max_response_length if flow.data == "prompts" else data.max_length
    if found.placement:
        budget = Budget(config, found.roles, found.placement, found.specs, longest, card_bytes(config, is_plan))
        found.budget = fitted(with_open_keys(budget, tokens_held_whole(config, found.inputs, longest)))
        found.config = config = found.budget.config
    if found.inputs:
        found.faults += length_faults(config, found.roles, found.specs, found.inputs)
    elif not found.faults:  # the limits may be far above any row, so this proves nothing
        sequence = f"the data's limits allow a sequence of {longest} tokens"
        found.notes += sequence_faults(config, found.roles, found.specs, longest, sequence)
    found.notes += slow_kernel_notes(config, found.specs)
    found.notes += distillation_notes(config, flow, found.specs, longest)
    if found.budget and found.has_valid_layouts:
        found.budget = with_replicas_per_gpu(found.budget)
        config = found.config = found.budget.config
        faults, warnings = memory_findings(found.budget)
        found.faults += faults
        found.notes += warnings
        if runs_on_gpus_here(config):  # a cluster's nodes are checked once Ray has chosen them
            faults, warnings = host_findings(config, fullest_node(found.budget), host_memory(), "this node")
            found.faults += faults
            found.notes += warnings
