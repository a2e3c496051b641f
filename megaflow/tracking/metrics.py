"""Summaries of a batch, under verl's metric names."""

import numbers
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaflow.algorithms.failures import FAILURE, failure_counts
from megaflow.batch import Batch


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
        for name in ("advantages", "returns", "values")
        if name in batch
    }
    metrics = {f"{name}/{kind}": value for name, values in spreads.items() for kind, value in spread_of(values).items()}
    metrics["response_length/clip_ratio"] = float(batch["truncated"].float().mean())
    metrics["perf/total_num_tokens"] = len(batch["prompts"].values) + len(mask)
    if "values" in batch:
        returns = spreads["critic/returns"]
        values = spreads["critic/values"]
        metrics["critic/vf_explained_var"] = float(1 - (returns - values).var() / (returns.var() + 1e-5))
    return metrics | verdict_metrics(batch["verdict"]) | _signal_metrics(batch) | _source_metrics(batch)


def _trained(values: Tensor, mask: Tensor) -> Tensor:
    return values if mask.numpy().all() else torch.from_numpy(values.detach().float().numpy()[mask.numpy()])


def _signal_metrics(batch: Batch, prefix: str = "train") -> dict[str, float]:
    """Return the share of the groups whose responses all score the same. One response alone is no such group."""
    scores = batch["score"].tolist()
    groups = [rows for rows in batch.rows_by("group") if len(rows) > 1] if "group" in batch else []
    are_flat = [len({scores[row] for row in rows}) == 1 for rows in groups]
    return {f"{prefix}/no_signal_ratio": fmean(are_flat)} if are_flat else {}


def _source_metrics(batch: Batch) -> dict[str, float]:
    """Return the main figures of each data source in the batch."""
    rows_of = defaultdict(list)
    for row, source in enumerate(batch.columns.get("data_source", ())):  # type: ignore[arg-type]
        rows_of[source].append(row)
    read = batch.only(*(name for name in ("score", "verdict", "group") if name in batch))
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
