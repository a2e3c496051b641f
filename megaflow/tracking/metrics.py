"""A step's metrics under verl's names: those of its batch, agents, speed and devices, and the user's own."""

import numbers
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from megaflow.algorithms.episodes import as_responses
from megaflow.algorithms.failures import FAILURE, failure_counts
from megaflow.batch import Batch, Ragged
from megaflow.errors import RunError
from megaflow.tracking.gpus import peak_flops, survey_gpus

_SHOWN_INFO = "messages", "num_turns", "turn_scores", "tool_rewards"
_COUNTED = "tool_errors", "tool_timeouts", "bad_calls", "cut_tool_replies", "refused_requests", "undelivered_replies"

_GIB = 2**30


def batch_metrics(batch: Batch) -> dict[str, float]:
    mask = batch["response_mask"].values
    spreads = {
        "critic/score": batch["score"],
        "critic/rewards": batch["rewards"].sum(),
        "prompt_length": torch.tensor(batch["prompts"].lengths),
        "response_length": torch.tensor(batch["responses"].lengths),
    }
    spreads |= {
        f"critic/{name}": _trained(batch[name].values, mask)
        for name in batch.only_present("advantages", "returns", "values").columns
    }
    metrics = {f"{name}/{kind}": value for name, values in spreads.items() for kind, value in spread_of(values).items()}
    metrics["response_length/clip_ratio"] = float(batch["truncated"].float().mean())
    metrics["perf/total_num_tokens"] = len(batch["prompts"].values) + len(mask)
    if "critic/values" in spreads:
        returns = spreads["critic/returns"]
        values = spreads["critic/values"]
        metrics["critic/vf_explained_var"] = float(1 - (returns - values).var() / (returns.var() + 1e-5))
    return metrics | verdict_metrics(batch["verdict"]) | _signal_metrics(batch) | _source_metrics(batch)


def _trained(values: Tensor, mask: Tensor) -> Tensor:
    return values if mask.numpy().all() else torch.from_numpy(values.detach().float().numpy()[mask.numpy()])


def _signal_metrics(batch: Batch, prefix: str = "train") -> dict[str, float]:
    """Return the share of the groups whose responses all score the same. One response alone is no such group."""
    scores = batch["score"].tolist()
    groups = [rows for rows in batch.rows_by_group() if len(rows) > 1]
    are_flat = [len({scores[row] for row in rows}) == 1 for rows in groups]
    return {f"{prefix}/no_signal_ratio": fmean(are_flat)} if are_flat else {}


def _source_metrics(batch: Batch) -> dict[str, float]:
    """Return the main figures of each data source in the batch."""
    rows_of = defaultdict(list)
    for row, source in enumerate(batch.get("data_source", ())):
        rows_of[source].append(row)
    read = batch.only_present("score", "verdict", "group")
    metrics: dict[str, float] = {}
    for source, rows in rows_of.items():
        own = read.select(rows)
        prefix = f"train-source/{source}"
        means = _means(own["verdict"]) | {"score": float(own["score"].double().mean())}
        means["response_length"] = fmean(batch["responses"].lengths[row] for row in rows)
        metrics |= {f"{prefix}/{name}/mean": mean for name, mean in means.items()}
        metrics |= {f"{prefix}/share": len(rows) / len(batch)} | _signal_metrics(own, prefix)
    return metrics


def verdict_metrics(verdicts: list[dict[str, Any]], section: str = "reward") -> dict[str, float]:
    """Return the mean of each further number that a reward gives, and how many of its calls failed."""
    failures = Counter(verdict.get(FAILURE) for verdict in verdicts)
    means = {f"{section}/{name}/mean": mean for name, mean in _means(verdicts).items() if name != "score"}
    return means | {f"{section}/{name}": count for name, count in failure_counts(failures).items()}


def spread_of(values: Tensor) -> dict[str, float]:
    if not len(values):
        return {}
    array = values.detach().to(torch.promote_types(values.dtype, torch.float32)).numpy()
    return {"mean": float(array.mean(dtype=np.float64)), "max": float(array.max()), "min": float(array.min())}


def _means(verdicts: list[dict[str, Any]]) -> dict[str, float]:
    """Return each numeric value, over the verdicts that have it."""
    values = defaultdict(list)
    for verdict in verdicts:
        for name, value in verdict.items():
            if isinstance(value, numbers.Real | np.bool_):
                values[name].append(float(value))
    return {name: fmean(found) for name, found in values.items()}


def episode_metrics(batch: Batch) -> dict[str, float]:
    if not batch.get("episode_record"):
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
    infos = [record["extra_info"] for record in episodes.get("episode_record", ())]
    return {name: [info[name] for info in infos] for name in _SHOWN_INFO if infos}


def _loops_own(records: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Return each metric that verl loops have reported, with the values of the episodes that have it."""
    values: dict[str, list[float]] = {}
    for record in records:
        for name, value in record["metrics"].items():
            prefix = "timing_s/agent_loop" if name == "compute_score" else "agent_loop"
            values.setdefault(f"{prefix}/{name}", []).append(value)
    return values


def _spreads(columns: dict[str, list[float]]) -> dict[str, float]:
    spreads = {name: spread_of(torch.tensor(values)) for name, values in columns.items()}
    return {f"{name}/{kind}": value for name, spread in spreads.items() for kind, value in spread.items()}


def summary(batch: Batch, functions: Iterable[Callable[[Batch], Mapping[str, float]]]) -> dict[str, float]:
    if batch.is_scored:
        responses = as_responses(batch)
        rewards = responses.get("rewards", Ragged(responses["score"], [1] * len(responses)))
        metrics = batch_metrics(responses.join(rewards=rewards)) | episode_metrics(batch)
        metrics["perf/response_tokens"] = len(responses["responses"].values)
    else:
        metrics = {
            "perf/total_num_tokens": len(batch["prompts"].values) + len(batch["responses"].values),
            "train/tokens": int(batch["response_mask"].values.sum()),
        }
    for function in functions:
        result = function(batch)
        try:
            metrics |= {str(name): float(value) for name, value in result.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise RunError(f"a function in algorithm.metrics returned {result!r:.80}, not a dict of numbers") from None
    return metrics


def speed(timings: Mapping[str, float], metrics: Mapping[str, float], devices: int) -> dict[str, float]:
    """Return a step's timings and throughput.

    As in verl, generation is counted by the responses' tokens, and all else by those and the prompts'.
    """
    tokens = metrics.get("perf/total_num_tokens", 0)
    counts = dict.fromkeys(("ref", "values", "update_critic", "update_actor"), tokens)
    counts["gen"] = metrics.get("perf/response_tokens", 0)
    return (
        {f"timing_s/{phase}": taken for phase, taken in timings.items()}
        | {
            f"timing_per_token_ms/{phase}": 1000 * timings[phase] / n
            for phase, n in counts.items()
            if n and phase in timings
        }
        | {"perf/time_per_step": timings["step"], "perf/throughput": tokens / timings["step"] / devices}
    )


def memory_gauges(device: torch.device) -> dict[str, float]:
    """Return a trainer rank's memory metrics. NVML's figure is the whole card's, with the other roles on it."""
    gauges = {"perf/cpu_memory_used_gb": psutil.virtual_memory().used / _GIB}
    if device.type == "cuda":
        gauges["perf/max_memory_allocated_gb"] = torch.cuda.max_memory_allocated(device) / _GIB
        gauges["perf/max_memory_reserved_gb"] = torch.cuda.max_memory_reserved(device) / _GIB
        uuid = str(torch.cuda.get_device_properties(device).uuid)
        for card in (card for card in survey_gpus().cards if uuid in card.uuid):
            gauges["perf/gpu_memory_used_gb"] = card.used / _GIB
    return gauges


@cache
def peak_rate(device: torch.device) -> float | None:
    """Return the peak FLOP/s: a known GPU's by its data sheet, and on a CPU the best of a few fp32 products."""
    if device.type == "cuda":
        return peak_flops(torch.cuda.get_device_name(device))
    matrix = torch.ones(768, 768)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / min(times)
