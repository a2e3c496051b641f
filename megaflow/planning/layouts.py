"""Search for layouts that fit, and rank them by a rough guess at their speed."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from megaflow.config.keys import with_values
from megaflow.models.spec import ModelSpec
from megaflow.planning.pace import pace_of
from megaflow.preflight.memory import Budget
from megaflow.preflight.placement import Placement
from megaflow.roles.specs import Engines, FrozenModel, TrainedModel

_SHOWN = 3
_POWERS = [2**power for power in range(8)]
_TOKEN_FACTORS = 1, 1 / 2, 1 / 4, 2, 4, 8

type Values = dict[str, Any]


def layouts_that_fit(budget: Budget) -> list[list[str]]:
    """Overrides for all roles together, the likeliest to be fast first. Roles that fit are left as they are."""
    misfits = [name for name in budget.roles if not _fits(budget, name)]
    rankings = [list(itertools.islice(_fitting(budget, name), _SHOWN)) for name in misfits]
    if "actor" in misfits and _reads_reference_keys(budget) and "ref" not in misfits:
        rankings.append([_reference_as_it_is(budget)])
    if not rankings or not all(rankings):
        return []
    merged = (
        {key: value for ranking in rankings for key, value in ranking[min(rank, len(ranking) - 1)].items()}
        for rank in range(max(map(len, rankings)))
    )
    return [_overrides(values) for values in merged if _all_fit(_changed(budget, values))]


def faster_layout(budget: Budget, name: str) -> list[str]:
    """Return the overrides of a trained role's best layout, if everything fits and the host bounds it less."""
    role = budget.roles[name]
    assert isinstance(role, TrainedModel)
    values = next(_fitting(budget, name), {})
    if name == "actor" and _reads_reference_keys(budget):
        values |= _reference_as_it_is(budget)
    changed = _changed(budget, values)
    is_faster = pace_of(changed, role).slowdown < pace_of(budget, role).slowdown
    return _overrides(values) if is_faster and _all_fit(changed) else []


def _fitting(budget: Budget, name: str) -> Iterator[Values]:
    """Yield a role's layouts that fit, the likeliest to be fast first."""
    candidates = sorted(_candidates(budget, name), key=lambda candidate: candidate[0])
    return (values for _, values in candidates if _fits(_changed(budget, values), name))


def _reads_reference_keys(budget: Budget) -> bool:
    """Say whether a role reads `ref.megatron`, which would follow a change of the actor's layout."""
    return any(isinstance(role, FrozenModel) and role.section == "ref" for role in budget.roles.values())


def _reference_as_it_is(budget: Budget) -> Values:
    sizes = vars(budget.config.ref.megatron).items()
    return {f"ref.megatron.{key}": size for key, size in sizes if key in _sizes(budget.specs["actor"])}


def _overrides(values: Values) -> list[str]:
    return [f"{key}={'null' if value is None else value}" for key, value in values.items()]


def _all_fit(budget: Budget) -> bool:
    return all(_fits(budget, name) for name in budget.roles)


def _sizes(spec: ModelSpec) -> list[str]:
    kinds = ("tensor", "pipeline", "expert") if spec.experts else ("tensor", "pipeline")
    return [f"{kind}_model_parallel_size" for kind in kinds]


def _changed(budget: Budget, values: Values) -> Budget:
    return budget._replace(config=with_values(budget.config, values))


def _fits(budget: Budget, name: str) -> bool:
    """Another role's layout may still be one that cannot be, so then this one is judged as if alone on its pool."""
    placement = budget.placement
    pool = placement.pool_of_role[name]
    alone = Placement(placement.pools, {name: pool})
    if any(alone.layout_faults(budget.config, budget.roles, budget.specs)):
        return False
    if any(placement.layout_faults(budget.config, budget.roles, budget.specs)):
        budget = budget._replace(placement=alone)
    return all(budget.fits(phase) for phase in budget.phases(only=name))


def _candidates(budget: Budget, name: str) -> Iterator[tuple[float, Values]]:
    """Yield each candidate with its cost, as a factor on the time."""
    role = budget.roles[name]
    config = budget.config
    spec = budget.specs.get(name)
    devices = budget.placement.size(name)
    if spec is None:
        return
    tps = [tp for tp in range(1, spec.heads + 1) if spec.heads % tp == 0 == devices % tp]
    eps = [ep for ep in _POWERS if (spec.experts or 1) % ep == 0]
    if isinstance(role, Engines):
        now = config.rollout.gpu_memory_utilization
        for tp, share in itertools.product(tps, dict.fromkeys([now, 0.7, 0.8, 0.4, 0.3])):
            values: Values = {"rollout.tensor_model_parallel_size": tp}
            values |= {"rollout.expert_parallel_size": 1} if tp % config.rollout.expert_parallel_size else {}
            values |= {"rollout.gpu_memory_utilization": share} if share != now else {}
            yield (1 + 0.05 * math.log2(tp)) * (1.2 if share != now else 1), values
    elif isinstance(role, FrozenModel):
        megatron = role.megatron(config)
        section = f"{role.key_prefix}.megatron"
        tokens = role.max_tokens(config)
        overrides = f"{section}.override_transformer_config"
        resets = {f"{section}.virtual_pipeline_model_parallel_size": megatron.virtual_pipeline_model_parallel_size} | {
            f"{overrides}.{key}": value
            for key, value in vars(megatron.override_transformer_config).items()
            if "stage" in key
        }
        pps = [pp for pp in range(1, spec.layers + 1) if spec.layers % pp == 0 == devices % pp]
        budgets = dict.fromkeys(max(int(tokens * factor), min(budget.longest, tokens)) for factor in _TOKEN_FACTORS)
        for tp, pp, ep, most, recompute in itertools.product(
            tps, pps, eps, budgets, {False, isinstance(role, TrainedModel)}
        ):
            if devices % (tp * pp):
                continue
            values = {f"{section}.{key}": size for key, size in zip(_sizes(spec), (tp, pp, ep), strict=False)}
            values |= {key: None for key, value in resets.items() if value}
            values |= {role.budget_key: most} if most != tokens else {}
            values |= {f"{overrides}.recompute_granularity": "full"} if recompute else {}
            sharding = (1 + 0.05 * math.log2(tp)) * (1 + 0.04 * (pp - 1)) * (1 + 0.02 * math.log2(ep))
            # A larger micro-batch is suggested only where the host's pace pays for the change.
            resizing = 1 + 0.04 * abs(math.log2(tokens / most))
            cost = sharding * resizing * (1.33 if recompute else 1)
            if budget.card and isinstance(role, TrainedModel):
                cost *= pace_of(_changed(budget, values), role).slowdown
            yield cost, values
