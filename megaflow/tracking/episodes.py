"""What a batch of agents' episodes adds to the metrics and to the samples. A batch without any adds nothing."""

from typing import Any

import torch

from megaflow.batch import Batch
from megaflow.tracking.metrics import spread_of

_COUNTED = "tool_errors", "tool_timeouts", "bad_calls", "cut_tool_replies", "refused_requests", "undelivered_replies"


def episode_metrics(batch: Batch) -> dict[str, float]:
    if "episode_record" not in batch:
        return {}
    samples = batch.by_episode()
    episodes = samples.select(row for row, record in enumerate(samples["episode_record"]) if "part" not in record)
    records = episodes["episode_record"]
    metrics = turn_metrics(episodes, "") | _spreads(
        {
            "response_length": [record["tokens"] for record in records],  # as in verl, with what the tools said
            "tool_call_counts": [record["counts"].get("tool_calls", 0) for record in records],
            "timing_s/agent_loop/generate_sequences": [record["sampling_seconds"] for record in records],
            "timing_s/agent_loop/tool_calls": [record["tool_seconds"] for record in records],
        }
    )
    metrics |= {f"agent/{name}": sum(record["counts"].get(name, 0) for record in records) for name in _COUNTED}
    metrics |= _spreads(_loops_own(records))
    metrics["agent/rows_per_episode"] = len(batch) / len(episodes)
    metrics["perf/total_num_tokens"] = len(batch["prompts"].values) + len(batch["responses"].values)
    if reusable := sum(record["reusable_tokens"] for record in records):
        metrics["agent/cache_hit_ratio"] = sum(record["reused_tokens"] for record in records) / reusable
    return metrics


def turn_metrics(episodes: Batch, prefix: str) -> dict[str, float]:
    turns = [record["extra_info"]["num_turns"] for record in episodes["episode_record"]]
    return _spreads({f"{prefix}num_turns": turns})


def episode_fields(episodes: Batch) -> dict[str, list[Any]]:
    """Return the further fields of saved samples, each with a value for every row."""
    if "episode_record" not in episodes:
        return {}
    infos = [record["extra_info"] for record in episodes["episode_record"]]
    return {name: [info[name] for info in infos] for name in ("messages", "num_turns", "turn_scores", "tool_rewards")}


def _loops_own(records: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Return each metric that verl loops have reported, with the values of the episodes that have it."""
    values: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.get("metrics", {}).items():
            prefix = "timing_s/agent_loop" if name == "compute_score" else "agent_loop"
            values.setdefault(f"{prefix}/{name}", []).append(value)
    return values


def _spreads(columns: dict[str, list[float]]) -> dict[str, float]:
    spreads = {name: spread_of(torch.tensor(values)) for name, values in columns.items()}
    return {f"{name}/{kind}": value for name, spread in spreads.items() for kind, value in spread.items()}
