"""The settings that a suggestion chooses from, each as the keys in which it differs from the user's own."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from megaflow.config.schema.rollout import RolloutConfig
from megaflow.models.spec import ModelSpec
from megaflow.planning.lengths import Lengths
from megaflow.planning.model_time import Setting, Workload
from megaflow.preflight.memory.budget import Budget
from megaflow.preflight.memory.fitting import TOKEN_MULTIPLE
from megaflow.preflight.memory.rates import least_tokens
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, TrainedModel
from megaflow.weights.layout import TrainLayout, context_parallel_sizes

_POWERS = [2**power for power in range(9)]
_TOKEN_FACTORS = 1, 1 / 2, 1 / 4, 2, 4, 8

type Values = dict[str, Any]


class Candidate(NamedTuple):
    changes: Values
    cost: float  # it ranks the candidates of one role
    repeats_kv_heads: bool = False
    leanest: Values | None = None  # the changes of the one that needs the least memory at the same layout
    is_host_bound: bool = False  # even with a full micro-batch


def candidates(budget: Budget, name: str, lengths: Lengths) -> Iterator[Candidate]:
    role = budget.roles[name]
    if isinstance(role, Engines | JudgeEngines):
        yield from _of_engines(
            name, budget.of_engines(name).config.rollout, budget.specs[name], budget.placement.size(name)
        )
    elif isinstance(role, FrozenModel):
        yield from _of_megatron(budget, role, lengths)


def _tp_sizes(spec: ModelSpec, devices: int) -> list[int]:
    return [tp for tp in range(1, spec.heads + 1) if spec.heads % tp == 0 == devices % tp]


def _of_engines(section: str, config: RolloutConfig, spec: ModelSpec, devices: int) -> Iterator[Candidate]:
    """The cost is a rule of thumb. It favours small replicas, and a cache that no rank repeats."""
    now = config.gpu_memory_utilization
    dps = _POWERS if spec.experts and spec.architecture.has_dp_attention else [1]
    cached_heads = 1 if spec.latent else spec.kv_heads
    for tp, dp, share in itertools.product(_tp_sizes(spec, devices), dps, dict.fromkeys([now, 0.7, 0.8, 0.4, 0.3])):
        if devices % (tp * dp):
            continue
        ep = config.expert_parallel_size if tp % config.expert_parallel_size == 0 else 1
        values = {
            "tensor_model_parallel_size": tp,
            "data_parallel_size": dp,
            "expert_parallel_size": math.gcd(tp * dp, spec.experts) if dp > 1 else ep,
            "gpu_memory_utilization": share,
        }
        if config.replicas_per_device > 1:
            values["replicas_per_gpu"] = 1
        changes = {f"{section}.{key}": value for key, value in values.items() if value != getattr(config, key)}
        sharding = (1 + 0.05 * math.log2(tp)) * (1 + 0.06 * math.log2(dp))
        yield Candidate(changes, sharding * (1.2 if share != now else 1), tp > cached_heads)


def _of_megatron(budget: Budget, role: FrozenModel, lengths: Lengths) -> Iterator[Candidate]:
    spec = budget.specs[role.name]
    own = Setting.of(budget, role)
    workload = Workload.of(budget, role, lengths)
    own_values = _values(role, own)
    is_trained = isinstance(role, TrainedModel)

    can_go_to_host = is_trained and set(role.keys(budget.config).optim.override_optimizer_config.moment_types) == {
        "fp32"
    }

    def changes(setting: Setting) -> Values:
        return {key: value for key, value in _values(role, setting).items() if value != own_values[key]}

    for layout in _layouts(spec, own.layout, workload.node_size):
        least = math.ceil(budget.longest / layout.cp / TOKEN_MULTIPLE) * TOKEN_MULTIPLE
        wanted = [int(own.max_tokens * factor) for factor in _TOKEN_FACTORS]
        budgets = sorted({tokens if tokens * layout.cp >= budget.longest else least for tokens in wanted})
        keeps_gpu_busy = least_tokens(spec, layout) if is_trained and budget.card else 0
        for on_host in dict.fromkeys([own.share_on_host, float(can_go_to_host)]):
            leanest = changes(Setting(layout, budgets[0], is_trained, on_host))
            for tokens, recomputes in itertools.product(budgets, dict.fromkeys([False, is_trained])):
                setting = Setting(layout, tokens, recomputes, on_host)
                cost = workload.seconds(setting)
                yield Candidate(changes(setting), cost, layout.tp > spec.kv_heads, leanest, tokens < keeps_gpu_busy)


def _layouts(spec: ModelSpec, own: TrainLayout, node_size: int) -> Iterator[TrainLayout]:
    devices = own.world
    pipelines = dict.fromkeys([replace(own, tp=1, cp=1, ep=1), *_pipelines(spec.layers, devices)])
    eps = [ep for ep in dict.fromkeys([*_POWERS, own.ep]) if (spec.experts or 1) % ep == 0]
    for pipeline, tp, ep in itertools.product(pipelines, _tp_sizes(spec, node_size), eps):
        if pipeline.stage_layers(spec.layers) is None or devices % (ep * pipeline.pp):
            continue
        for cp in context_parallel_sizes(spec, tp):
            if devices % (tp * cp * pipeline.pp) == 0:
                yield replace(pipeline, tp=tp, cp=cp, ep=ep)


def _pipelines(layers: int, devices: int) -> Iterator[TrainLayout]:
    """Yield each number of stages, with shorter end stages where it does not divide the layers."""
    for pp in (pp for pp in range(1, layers + 1) if devices % pp == 0):
        each = math.ceil(layers / pp)
        lacking = each * pp - layers
        first = each - lacking // 2
        last = each - math.ceil(lacking / 2)  # it has the head too
        if not lacking:
            yield TrainLayout(devices, pp=pp)
        elif last > 0:
            yield TrainLayout(devices, pp=pp, first_stage_layers=first, last_stage_layers=last)


def _values(role: FrozenModel, setting: Setting) -> Values:
    """Return the keys that make a setting."""
    layout = setting.layout
    section = f"{role.key_prefix}.megatron"
    overrides = f"{section}.override_transformer_config"
    values: Values = {
        f"{section}.tensor_model_parallel_size": layout.tp,
        f"{section}.context_parallel_size": layout.cp,
        f"{section}.pipeline_model_parallel_size": layout.pp,
        f"{section}.virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        f"{section}.expert_model_parallel_size": layout.ep,
        f"{overrides}.num_layers_in_first_pipeline_stage": layout.first_stage_layers,
        f"{overrides}.num_layers_in_last_pipeline_stage": layout.last_stage_layers,
        f"{overrides}.pipeline_model_parallel_layout": layout.written_pipeline,
        f"{overrides}.recompute_granularity": "full" if setting.recomputed else None,
        role.budget_key: setting.max_tokens,
    }
    if isinstance(role, TrainedModel):
        optimizer = f"{role.key_prefix}.optim.override_optimizer_config"
        values[f"{optimizer}.optimizer_cpu_offload"] = bool(setting.share_on_host)
        values[f"{optimizer}.optimizer_offload_fraction"] = setting.share_on_host or 1.0
    return values
