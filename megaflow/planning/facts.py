"""A reviewed run as plain data: what `megaflow plan --json` prints."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from megaflow.agents.loops import AgentFindings
from megaflow.data.prompts import Prompts
from megaflow.planning.layouts import faster_layout, layouts_that_fit, pace_of
from megaflow.planning.step_time import Lengths, Setting, Workload, step_time
from megaflow.planning.trial import try_rewards
from megaflow.preflight.memory.budget import Budget
from megaflow.preflight.memory.holdings import checkpoint_bytes, item_size, parameter_count, trained_parameters
from megaflow.preflight.memory.host_needs import fullest_node
from megaflow.preflight.review import Review
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, TrainedModel
from megaflow.sampling.settings import sends_whole_tensors
from megaflow.weights.layout import RolloutLayout, TrainLayout
from megaflow.weights.plan import Plan

type Facts = dict[str, Any]

_OFFLOADED = {"param_offload": "weights", "grad_offload": "gradients", "optimizer_offload": "optimizer"}
_WRITE_BYTES_A_SECOND = 2**30  # a guess at a shared file system, for all ranks together


def facts_of(
    review: Review, responses: Sequence[str] = (), given: Collection[str] = (), mean_response: float | None = None
) -> Facts:
    """Return the plan. The reward is tried on `responses` too. `given` has the keys that the user has set.

    Times are for responses of `mean_response` tokens on average, if that is given.
    """
    budget = review.budget
    facts = {"flow": review.config.flow, "device": review.config.trainer.device}
    sections: Facts = {"batch": _batch(review)} if review.placement else {}
    if budget:
        sections |= _of_budget(review, budget, given, mean_response)
    if review.inputs:
        sections["data"] = _data(review)
        sections["reward_trial"] = try_rewards(review, responses)
    if review.agents and review.agent_findings:
        sections["agents"] = _agents(review.agents.context, review.agent_findings)
        sections["data"]["first_row"] = review.agent_findings.first_prompt or sections["data"]["first_row"]
    if responses and not sections.get("reward_trial"):
        review.skipped.append("--response, since that needs training prompts and a scorer, function or manager")
    return facts | sections | {"notes": review.notes, "skipped": review.skipped, "faults": review.faults}


def _of_budget(review: Review, budget: Budget, given: Collection[str], mean_response: float | None) -> Facts:
    """Return the sections on memory, time and layouts."""
    lengths = Lengths.of(review, mean_response)
    sections: Facts = {}
    if review.has_valid_layouts:
        checkpoint = sum(checkpoint_bytes(budget.config, budget.specs[role.name]) for role in budget.trained)
        sections |= {
            "roles": {name: _role(budget, name) for name in budget.roles},
            "devices": list(_devices(budget)),
            "memory": _memory(budget),
            "sync": _sync(budget) if "rollout" in budget.roles else None,
            "checkpoint_bytes": checkpoint,
            "estimated_save_s": math.ceil(checkpoint / _WRITE_BYTES_A_SECOND),
        }
        if budget.card:
            host = fullest_node(budget)
            sections["host_memory"] = {f"{part}_bytes": round(size) for part, size in host._asdict().items()}
            sections["time"] = _time(review, budget, lengths) | {"is_response_length_given": mean_response is not None}
            sections["pace"] = {role.name: _pace(budget, role, lengths, given) for role in budget.trained}
    suggestions = layouts_that_fit(budget, lengths, given)
    sections["layouts"] = [suggestion.overrides for suggestion in suggestions]
    sections["layout_estimates"] = [_estimates(suggestion.budget, lengths) for suggestion in suggestions]
    return sections


def _time(review: Review, budget: Budget, lengths: Lengths) -> Facts:
    assert review.flow
    step = step_time(budget, lengths, review.flow.uses_base_as_reference(review.config))
    return {
        "step_s": step.seconds,
        "phases": [phase._asdict() for phase in step.phases],
        "scheduler_bound_s": step.scheduler_bound_s,
        "mean_prompt_length": lengths.prompt,
        "mean_response_length": lengths.response,
    }


def _agents(context: int, found: AgentFindings) -> Facts:
    return {"rows": dict(found.rows_by_agent), "tools": found.tools, "format": found.call_format, "context": context}


def _role(budget: Budget, name: str) -> Facts:
    role = budget.roles[name]
    config = budget.config
    devices = budget.placement.size(name)
    facts: Facts = {"why": role.why, "pool": budget.placement.pool_of_role[name], "devices": devices}
    if isinstance(role, FrozenModel):
        layout = budget.layout(role)
        spec = budget.specs[name]
        facts["layout"] = {"TP": layout.tp} | ({"CP": layout.cp} if layout.cp > 1 else {}) | {"PP": layout.pp}
        facts["layout"] |= ({"EP": layout.ep} if spec.experts else {}) | {"DP": layout.dp}
        facts["parameters"] = parameter_count(spec)
        if spec.lora:
            facts["adapter_parameters"] = sum(trained_parameters(spec))
            facts["why"] += f", through adapters of {facts['adapter_parameters']:,} parameters"
        facts["bytes_by_stage"] = [held._asdict() for held in budget.holdings(role)]
        facts["estimated_peak_allocated_bytes"] = round(budget.peak_tensors(role))
        setting = Setting.of(budget, role)
        keys = vars(role.megatron(config))
        facts["max_tokens"] = setting.max_tokens
        facts["recomputed_layers"] = round(setting.recomputed * max(layout.stage_layers(spec.layers) or ()))
        facts["recomputes_logits"] = setting.recomputes_logits and spec.head == "language"
        facts["offloads"] = [part for key, part in _OFFLOADED.items() if keys.get(key)]
    elif isinstance(role, Engines | JudgeEngines):
        budget = budget.of_engines(name)
        rollout = budget.config.rollout
        engines = RolloutLayout.of(rollout, devices)
        across = {"DP": engines.dp, "EP": engines.ep} if engines.dp > 1 else {}
        facts["layout"] = {"TP": engines.attention_tp} | across | {"replicas": rollout.replicas_on(devices)}
        if rollout.replicas_per_device > 1:
            facts["layout"]["replicas_per_gpu"] = rollout.replicas_per_device
        facts["estimated_cache_tokens"] = int(budget.cached_sequences() * budget.longest)
    return facts


def _devices(budget: Budget) -> Iterator[Facts]:
    """Yield each device with its roles' ranks. Nodes are numbered within their pool, since Ray picks the machines."""
    for pool, nodes in budget.placement.pools.items():
        seats = ((node, device) for node, count in enumerate(nodes) for device in range(count))
        for rank, (node, device) in enumerate(seats):
            places = {name: _place(budget, name, rank) for name in budget.placement.roles_on(pool)}
            yield {"pool": pool, "rank": rank, "node": node, "device": device, "roles": places}


def _place(budget: Budget, name: str, rank: int) -> Facts:
    """Return a rank's coordinates in a role's layout."""
    role = budget.roles[name]
    if isinstance(role, FrozenModel):
        layout = budget.layout(role)
        place = {"pp": rank // layout.stage_size, "dp": layout.replica_of(rank)}
        if layout.cp > 1:
            place["cp"] = rank // layout.tp % layout.cp
        return place | {"tp": rank % layout.tp}
    tp = budget.of_engines(name).config.rollout.replica_size if isinstance(role, Engines | JudgeEngines) else 1
    return {"replica": rank // tp, "tp": rank % tp}


def _batch(review: Review) -> str:
    config = review.config
    size = config.data.train_batch_size
    mini = config.actor.ppo_mini_batch_size or 1
    epochs = config.actor.ppo_epochs
    has_responses = "rollout" in review.roles or config.trainer.rollouts_from
    samples = config.rollout.n if has_responses else 1
    noun = "pairs" if review.flow and review.flow.data == "pairs" else "examples"
    start = f"{size:,} prompts x {samples} = {size * samples:,} responses" if has_responses else f"{size:,} {noun}"
    updates = math.ceil(size / mini) * epochs
    words = f"{start}; {updates} {'updates' if updates > 1 else 'update'} of {mini * samples:,}"
    if epochs > 1:
        words += f" ({epochs} passes)"
    if config.trainer.total_training_steps:
        words += f"; {config.trainer.total_training_steps:,} steps"
    if review.inputs:
        rows = len(review.inputs.train)
        words += f"; an epoch is {rows // size:,} steps"
        words += " of a mix" if config.data.source_weights else f" and leaves out {rows % size:,} of {rows:,} rows"
    return words


def _memory(budget: Budget) -> Facts:
    phases = []
    for phase in budget.phases():
        names = {"pool": phase.pool, "role": phase.role, "phase": phase.name}
        sizes = {"exact_bytes": round(phase.exact), "estimated_bytes": round(phase.estimated)}
        phases.append(names | sizes | {"fits": budget.fits(phase)})
    return {"card_bytes": budget.card, "phases": phases}


def _sync(budget: Budget) -> Facts:
    config = budget.config
    placement = budget.placement
    keys = budget.config.rollout
    size = item_size(budget.config)
    engines = RolloutLayout.of(keys, placement.size("rollout"), sends_whole_tensors(keys))
    is_shared = placement.pool_of_role["actor"] == placement.pool_of_role["rollout"]
    bucket = int(keys.checkpoint_engine.update_weights_bucket_megabytes * 2**20) // size
    trainers = TrainLayout.of(config.actor.megatron, placement.size("actor"))
    plan = Plan(budget.specs["actor"], trainers, engines, is_shared, bucket)
    sent, received = (elements * size for elements in plan.traffic())
    return {
        "bytes_sent": int(sent.sum()),
        "bytes_received": int(received.sum()) * keys.replicas_per_device,
        "most_bytes_received": int(received.max()),
    }


def _estimates(budget: Budget, lengths: Lengths) -> Facts:
    """Return the fullest device's bytes while a Megatron role works, and the seconds of those roles' step."""
    roles = budget.models
    return {
        "peak_bytes": round(max(phase.total for role in roles for phase in budget.phases(only=role.name))),
        "step_s": sum(Workload(budget, role, lengths).seconds(Setting.of(budget, role)) for role in roles),
    }


def _pace(budget: Budget, role: TrainedModel, lengths: Lengths, given: Collection[str]) -> Facts:
    pace = pace_of(budget, role)
    is_host_bound = pace.slowdown > 1
    faster = faster_layout(budget, role, lengths, given) if is_host_bound else []
    return pace._asdict() | {"is_host_bound": is_host_bound, "faster_layout": faster}


def _data(review: Review) -> Facts:
    assert review.inputs
    train = review.inputs.train
    first = review.inputs.train.batch([0])
    tokens = first["prompts"].tolist()[0] + (first["responses"].tolist()[0] if first.has_responses else [])
    percentiles = np.percentile(train.lengths, [0, 50, 90, 99, 100], method="higher").tolist()
    return {
        "rows": len(train),
        "dropped": train.dropped,
        "truncated": train.truncated,
        "validation_rows": len(review.inputs.validation or ()),
        "measured": "prompt" if isinstance(train, Prompts) else "example",
        "tokens": dict(zip(("min", "p50", "p90", "p99", "max"), percentiles, strict=True)),
        "first_row": review.tokenizers["actor"].decode(tokens),
    }
