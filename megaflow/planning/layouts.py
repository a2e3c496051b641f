"""Suggest layouts that fit: first the smallest change to the user's own, and then the fastest."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from megaflow.config.keys import SOURCES
from megaflow.models.spec import ModelSpec
from megaflow.planning.step_time import Lengths, Setting, Workload
from megaflow.preflight.memory.budget import USABLE_SHARE, Budget
from megaflow.preflight.memory.fitting import TOKEN_MULTIPLE, Values, fitted, unfitted
from megaflow.preflight.memory.host_needs import fullest_node
from megaflow.preflight.memory.rates import host_seconds, least_tokens, token_s
from megaflow.preflight.placement import Placement
from megaflow.roles.specs import ACTOR, Engines, FrozenModel, JudgeEngines, ScoringModel, TrainedModel
from megaflow.weights.layout import TrainLayout, context_parallel_sizes

_POWERS = [2**power for power in range(9)]
_TOKEN_FACTORS = 1, 1 / 2, 1 / 4, 2, 4, 8

_SHOWN = 3
_LARGE_NODE_BYTES = 2e12  # of host memory


class Candidate(NamedTuple):
    changes: Values
    cost: float  # it ranks the candidates of one role
    repeats_kv_heads: bool = False
    leanest: Values | None = None  # the changes of the one that needs the least memory at the same layout
    is_host_bound: bool = False  # even with a full micro-batch


def candidates(budget: Budget, name: str, lengths: Lengths) -> Iterator[Candidate]:
    """Yield the settings that a suggestion chooses from, each as the keys in which it differs from the user's own."""
    role = budget.roles[name]
    if isinstance(role, Engines | JudgeEngines):
        yield from _of_engines(budget, name)
    elif isinstance(role, FrozenModel):
        yield from _of_megatron(budget, role, lengths)


def _tp_sizes(spec: ModelSpec, devices: int) -> list[int]:
    return [tp for tp in range(1, spec.heads + 1) if spec.heads % tp == 0 == devices % tp]


def _of_engines(budget: Budget, section: str) -> Iterator[Candidate]:
    """Yield SGLang's settings. Their cost is a rule of thumb that favours small replicas."""
    config = budget.of_engines(section).config.rollout
    spec = budget.specs[section]
    devices = budget.placement.size(section)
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
    workload = Workload(budget, role, lengths)
    own_values = _values(role, own)
    is_trained = isinstance(role, TrainedModel)
    can_go_to_host = is_trained and "bf16" not in role.keys(budget.config).optim.override_optimizer_config.moment_types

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


class Pace(NamedTuple):
    """Estimates for one full micro-batch on one rank."""

    tokens: int  # of the micro-batch, which the rank shares with its TP group
    host_s: float
    gpu_s: float

    @property
    def slowdown(self) -> float:
        """Return the factor by which the host stretches the GPU's time."""
        return max(self.host_s / self.gpu_s, 1)


def pace_of(budget: Budget, role: TrainedModel) -> Pace:
    config = budget.config
    spec = budget.specs[role.name]
    keys = role.keys(config)
    layout = budget.layout(role)
    rows = math.ceil(budget.rows(keys.ppo_mini_batch_size) / layout.dp)
    rows = min(rows, keys.ppo_micro_batch_size_per_gpu or rows)
    tokens = min(role.max_tokens(config), math.ceil(rows * budget.longest / layout.cp))
    return Pace(tokens, host_seconds(spec) / layout.pp, tokens * token_s(spec, layout) / layout.pp)


class Suggestion(NamedTuple):
    changes: Values
    budget: Budget  # with the changes made
    given: frozenset[str]  # the keys that are set, and so follow no other
    lengths: Lengths

    @property
    def overrides(self) -> list[str]:
        words = {None: "null", True: "true", False: "false"}
        return [
            f"{key}={words[value] if value is None or isinstance(value, bool) else value}"
            for key, value in self.changes.items()
        ]

    def changed(self, changes: Values) -> "Suggestion":
        """Make further changes. Keys that follow a changed one, as the reference's follow the actor's, change too."""
        given = self.given | set(changes)
        followers = {key: changes[source] for key, source in SOURCES.items() if source in changes and key not in given}
        return Suggestion(self.changes | changes, self.budget.with_values(changes | followers), given, self.lengths)

    def as_planned(self) -> "Suggestion":
        """Leave the open keys to the plan, which chooses them anew for the changed layout."""
        return self._replace(changes=_to_type(self.budget, self.changes), budget=fitted(self.budget))


def layouts_that_fit(budget: Budget, lengths: Lengths, given: Collection[str]) -> list[Suggestion]:
    """Return changes for all roles together, unless all fit. Roles that have room are left as they are."""
    own = Suggestion({}, unfitted(budget), frozenset(given), lengths)
    misfit = next((name for name in budget.roles if not _fits(budget, name)), None)
    if misfit is None:
        return []
    smallest = itertools.islice(_whole(own, misfit, smallest_first=True), 1)
    suggestions: dict[str, Suggestion] = {}
    for suggestion in itertools.chain(smallest, _whole(own, misfit, smallest_first=False)):
        suggestions.setdefault(str(suggestion.changes), suggestion)
        if len(suggestions) == _SHOWN:
            break
    return list(suggestions.values())


def faster_layout(budget: Budget, role: TrainedModel, lengths: Lengths, given: Collection[str]) -> list[str]:
    """Return the overrides of a trained role's fastest layout, if everything fits and the host bounds it less."""
    own = Suggestion({}, unfitted(budget), frozenset(given), lengths)
    fastest = next(_whole(own, role.name, smallest_first=False), None)
    if fastest and pace_of(fastest.budget, role).slowdown < pace_of(budget, role).slowdown:
        return fastest.overrides
    return []


def _whole(own: Suggestion, name: str, smallest_first: bool) -> Iterator[Suggestion]:
    """Yield a role's best settings, each with what the other roles then need in order to fit."""
    for first in itertools.islice(_fitting(own, name, smallest_first), 2 * _SHOWN):
        suggestion = first
        for other in own.budget.roles:
            if not _fits(suggestion.budget, other, USABLE_SHARE):
                suggestion = next(_fitting(suggestion, other, smallest_first), suggestion)
        budget = suggestion.budget
        each_has_room = all(_fits(budget, role, USABLE_SHARE) for role in budget.roles)
        if each_has_room and all(map(budget.fits, budget.phases())) and not _overfills_the_host(suggestion):
            yield _with_room_for_old_policy(suggestion).as_planned()


def _to_type(budget: Budget, changes: Values) -> Values:
    """Return the changes that the user has to make."""
    return {key: value for key, value in changes.items() if key not in budget.open_keys}


def _overfills_the_host(suggestion: Suggestion) -> bool:
    moves_an_optimizer = any(key.endswith(".optimizer_cpu_offload") for key in suggestion.changes)
    return moves_an_optimizer and fullest_node(suggestion.budget).total > _LARGE_NODE_BYTES


def _fitting(own: Suggestion, name: str, smallest_first: bool) -> Iterator[Suggestion]:
    """Yield a role's settings that leave room on the card, the best first."""

    def rank(candidate: Candidate) -> tuple[bool, int, bool, float, int]:
        size = len(_to_type(own.budget, candidate.changes))
        return candidate.repeats_kv_heads, size if smallest_first else 0, candidate.is_host_bound, candidate.cost, size

    verdicts: dict[str, bool] = {}

    def has_room(changes: Values) -> bool:
        if str(changes) not in verdicts:
            verdicts[str(changes)] = _fits(own.changed(changes).budget, name, USABLE_SHARE)
        return verdicts[str(changes)]

    offered: list[Values] = []

    def is_new(changes: Values) -> bool:
        """Settings that differ only in open keys are one suggestion."""
        offered.append(_to_type(own.budget, changes))
        return offered[-1] not in offered[:-1]

    ranked = sorted(candidates(own.budget, name, own.lengths), key=rank)
    plausible = (each for each in ranked if each.leanest is None or has_room(each.leanest))
    fitting = (own.changed(each.changes) for each in plausible if has_room(each.changes) and is_new(each.changes))
    if isinstance(own.budget.roles[name], Engines):
        yield from sorted(fitting, key=lambda suggestion: suggestion.budget.has_small_cache())
    else:
        yield from fitting


def _with_room_for_old_policy(suggestion: Suggestion) -> Suggestion:
    """Enlarge the micro-batch for old log-probs, if it would not hold a sequence at the actor's new CP."""
    budget = suggestion.budget
    actor = budget.config.actor
    room = budget.config.old_policy_max_tokens * actor.megatron.context_parallel_size
    if "rollout" not in budget.roles or room >= budget.longest:
        return suggestion
    return suggestion.changed({"rollout.log_prob_max_token_len_per_gpu": ACTOR.max_tokens(budget.config)})


def _fits(budget: Budget, name: str, share: float = 1) -> bool:
    """Say whether a role fits a share of the card. While another role's layout is invalid, it counts as alone."""
    placement = budget.placement
    role = budget.roles[name]
    alone = Placement(placement.pools, {name: placement.pool_of_role[name]})
    if any(alone.layout_faults(budget.config, budget.roles, budget.specs)):
        return False
    if any(placement.layout_faults(budget.config, budget.roles, budget.specs)):
        budget = budget._replace(placement=alone)
    if isinstance(role, FrozenModel):  # SGLang's share of the card is set by a key of its own
        if role.longest_sequence(budget.config) < budget.longest and not isinstance(role, ScoringModel):
            return False
        budget = budget._replace(card=budget.card and budget.card * share)
    return all(budget.fits(phase) for phase in budget.phases(only=name))
