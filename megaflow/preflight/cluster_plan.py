"""What a cluster is to start: its models and their places, checked before Ray starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from megaflow.checkpoint.store import Checkpoint
from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.config.schema.roles import NO_REPLAY
from megaflow.errors import UserError, refuse
from megaflow.models.hub import Model
from megaflow.models.tokenizer import for_chat, load_renderer, stop_tokens
from megaflow.preflight.checks import model_faults, variable_faults
from megaflow.preflight.decisions import card_bytes, choose_device, decided
from megaflow.preflight.memory.budget import Budget, memory_findings
from megaflow.preflight.memory.fitting import fitted, with_open_keys, with_replicas_per_gpu
from megaflow.preflight.memory.host_needs import HostNeed
from megaflow.preflight.models import find_models, load_tokenizers, slow_kernel_notes
from megaflow.preflight.placement import Placement
from megaflow.preflight.sglang_arguments import engine_faults
from megaflow.roles.specs import ACTOR, ROLLOUT, RoleSpec
from megaflow.sampling.settings import EngineSettings
from megaflow.tracking.console import notice

_USUAL_CONTEXT = 4096


@dataclass(frozen=True)
class ClusterPlan:
    config: Config  # with its device, its type and every other automatic value decided
    placement: Placement
    roles: Mapping[str, RoleSpec]
    models: Mapping[str, Model]  # by role
    tokenizers: Mapping[str, Any] = field(default_factory=dict)  # the actor's, and those of the models that read text
    engine: EngineSettings | None = None  # of the rollout, if there is one
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the workers' environment
    host_needs: Mapping[str, list[HostNeed]] = field(default_factory=dict)  # by pool and node
    logs: Path | None = None  # by default a temporary folder, which is kept only after a failure
    run_folder: Path | None = None  # which every node has to see
    resumed: Checkpoint | None = None  # from which the trained models start


def plan_clients(config: Config) -> ClusterPlan:
    """Plan a sampler and a trainer of `model.path`, for a program that calls them itself."""
    roles: dict[str, RoleSpec] = {"actor": ACTOR, "rollout": ROLLOUT}
    refuse(_key_faults(config, roles))
    device = choose_device(config)
    placement = Placement.of(config, roles, torch.cuda.device_count() if device == "cuda" else 0)
    models = find_models(config, roles, needs_weights=True)
    specs = {name: model.spec for name, model in models.items()}
    refuse(placement.faults(config, roles, specs))
    tokenizers = load_tokenizers(config, roles, models)
    renderer = load_renderer(config, models["actor"], tokenizers["actor"])
    model = for_chat(models["actor"], config, renderer, renderer.has_template)

    context = _context(config, model)
    config = decided(with_values(config, {"rollout.max_model_len": context}), device, roles, placement, None)
    budget = Budget(config, roles, placement, specs, context, card_bytes(config, is_plan=False))
    budget = with_replicas_per_gpu(fitted(with_open_keys(budget, context)))
    config = budget.config
    faults, warnings = memory_findings(budget)
    refuse(faults)
    for line in *warnings, *slow_kernel_notes(config, specs):
        notice(line)
    engine = EngineSettings(
        model=model,
        config=replace(config.rollout, enable_rollout_routing_replay=False),
        dtype=getattr(torch, config.model.dtype),
        device_type=device,
        max_length=context,
        max_requests=config.rollout.max_num_seqs * config.rollout.replicas_on(placement.size("rollout")),
        stop_tokens=stop_tokens(model, tokenizers["actor"]),
        seed=config.trainer.seed,
        keeps_weights=True,
        takes_stop_strings=True,
    )
    models = dict.fromkeys(roles, model)
    return ClusterPlan(config, placement, roles, models, tokenizers, engine, config.trainer.env_vars)


def _key_faults(config: Config, roles: Mapping[str, RoleSpec]) -> Iterator[str]:
    yield from model_faults(config, roles)
    yield from variable_faults(config.trainer.env_vars)
    yield from engine_faults(config.rollout)
    if config.actor.router_replay.mode != NO_REPLAY:
        yield "actor.router_replay.mode needs a flow: a Cluster's samples and rows carry no routes"


def _context(config: Config, model: Model) -> int:
    """Return the most tokens of a prompt with its response."""
    given = config.rollout.max_model_len
    of_model = model.spec.max_length
    if given is None:
        return min(max(config.data.max_prompt_length + config.data.max_response_length, _USUAL_CONTEXT), of_model)
    if given > of_model:
        raise UserError(f"rollout.max_model_len={given} is over the model's context of {of_model}")
    return given
