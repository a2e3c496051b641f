"""A step's responses as records that a person can read, one for each episode."""

from typing import Any

import numpy as np

from megaflow.batch import Batch
from megaflow.tracking.episodes import episode_fields
from megaflow.tracking.rollouts import statuses

_KEPT_SAMPLES = 16


def few_groups(batch: Batch) -> Batch:
    """Return about 16 responses, in at least two groups: from the one whose scores differ most to the flattest."""
    episodes = _rows_of_episodes(batch)
    firsts = batch.by_episode()
    groups = firsts.rows_by("group") if "group" in batch else [[index] for index in range(len(firsts))]
    scores = firsts["score"].tolist()
    groups.sort(key=lambda group: min(scores[each] for each in group) - max(scores[each] for each in group))
    wanted = max(_KEPT_SAMPLES // max(map(len, groups), default=1), 2)
    places = np.linspace(0, len(groups) - 1, min(wanted, len(groups))).round()
    chosen = [groups[int(place)] for place in places]
    return batch.select(row for group in chosen for episode in group[:_KEPT_SAMPLES] for row in episodes[episode])


def training_records(step: int, batch: Batch, tokenizer: Any) -> list[dict[str, Any]]:
    episodes = batch.by_episode()
    # A reward may return values under these names, and then its own stay.
    facts: dict[str, list[Any]] = {"status": statuses(episodes)}
    if "data_source" in batch:
        facts["data_source"] = episodes["data_source"]
    if "group" in batch:
        facts["group"] = episodes["group"].tolist()
    if "advantages" in batch:
        facts["advantage"] = _mean_advantages(batch)
    texts = {
        "question": episodes["question"],
        "input": tokenizer.batch_decode(episodes["prompts"].tolist(), skip_special_tokens=True),
        "output": episodes["text"],
        "gts": episodes["ground_truth"],
    } | episode_fields(episodes)
    return [
        _row_of(facts, row) | verdict | {"step": step} | _row_of(texts, row)
        for row, verdict in enumerate(episodes["verdict"])
    ]


def _mean_advantages(batch: Batch) -> list[float]:
    """Return each episode's mean over its trained tokens."""
    mask = batch["response_mask"]
    totals = mask.like(batch["advantages"].values * mask.values).sum()
    counts = mask.sum()
    return [float(totals[rows].sum() / counts[rows].sum().clamp(min=1)) for rows in _rows_of_episodes(batch)]


def _rows_of_episodes(batch: Batch) -> list[list[int]]:
    return batch.rows_by("episode") if "episode" in batch else [[row] for row in range(len(batch))]


def _row_of(columns: dict[str, list[Any]], row: int) -> dict[str, Any]:
    return {name: column[row] for name, column in columns.items()}
