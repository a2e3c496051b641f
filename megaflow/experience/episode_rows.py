"""From a batch of prompts to agents' assignments, and from their episodes back to a batch."""

import zlib

import numpy as np
import torch

from megaflow.agents.episode import GIVEN
from megaflow.agents.messages import Assignment, FinishedEpisode
from megaflow.agents.record import record_of_part
from megaflow.agents.task import AgentTask
from megaflow.batch import Batch, Ragged
from megaflow.data.columns import as_turns
from megaflow.data.routes import routes_column
from megaflow.engines.sglang.messages import seed_of
from megaflow.engines.sglang.settings import Sampling


def with_task_seeds(batch: Batch, run_seed: int, occasion: object) -> Batch:
    """Give each prompt the seed of its world. Rows that are played again, as for ReMax's baseline, keep theirs."""
    if "task_seed" in batch:
        return batch
    seeds = [seed_of(run_seed, occasion, row) % 2**31 for row in batch["row"].tolist()]
    return batch.join(task_seed=torch.tensor(seeds, dtype=torch.long))


def assignments_of(batch: Batch, sampling: Sampling) -> list[Assignment]:
    assignments = []
    for number, prompt in enumerate(batch["prompts"].rows()):
        task = AgentTask(
            messages=[dict(message) for message in as_turns(batch["raw_prompt"][number], "user")],
            ground_truth=batch["ground_truth"][number],
            extra_info=batch["extra_info"][number],
            data_source=batch["data_source"][number],
            row=batch["columns"][number],
            seed=int(batch["task_seed"][number]),
        )
        assignments.append(Assignment(number, task, prompt.numpy(), sampling, int(batch["seed"][number])))
    return assignments


def rows_of(batch: Batch, episodes: list[FinishedEpisode]) -> Batch:
    """Return a row for each path of each episode, with the columns of the prompt that it was played on."""
    of_row = [episode for episode in episodes for _ in episode.rows]
    rows = [row for episode in episodes for row in episode.rows]
    numbers = [episode.number for episode in of_row]
    seeds = batch["seed"].tolist()
    turns = _ragged([row.turns for row in rows], np.int32)
    is_trained = torch.tensor([row.is_trained for row in rows], dtype=torch.bool)
    identities = [seed_of(seeds[number], number) + row.part for number, row in zip(numbers, rows, strict=True)]
    return batch.select(numbers).join(
        routes_column([row.routes for row in rows]),
        prompts=_ragged([row.prompt for row in rows], np.int32),
        responses=_ragged([row.response for row in rows], np.int32),
        response_mask=turns.like((turns.values != GIVEN) & turns.spread(is_trained)),
        rollout_log_probs=_ragged([row.log_probs for row in rows], np.float32),
        turns=turns,
        turn_rewards=_ragged([row.turn_rewards for row in rows], np.float32),
        truncated=torch.tensor([episode.is_truncated for episode in of_row], dtype=torch.bool),
        cached_tokens=torch.tensor([row.cached_tokens for row in rows], dtype=torch.long),
        # It differs from every other batch's too, so that a flow can put batches together.
        episode=torch.tensor(identities, dtype=torch.long),
        asked_row=torch.tensor(numbers, dtype=torch.long),
        asked_checksum=_checksums(batch)[numbers],
        episode_record=[record_of_part(episode.record, row.part) for episode, row in zip(of_row, rows, strict=True)],
    )


def as_answers_to(sampled: Batch, requests: Batch, has_agents: bool) -> Batch | None:
    """Return what was sampled ahead with the columns of these requests, or None if it does not answer them."""
    if ("episode" in sampled) != has_agents:  # a resumed run may have changed that
        return None
    if has_agents:
        return _played_on(sampled, requests)
    return sampled.join(requests) if sampled["prompts"].tolist() == requests["prompts"].tolist() else None


def _played_on(episodes: Batch, requests: Batch) -> Batch | None:
    """Return episodes with the columns of these requests, or None if they were played on other prompts."""
    numbers = episodes["asked_row"].tolist()
    if max(numbers) >= len(requests) or not torch.equal(_checksums(requests)[numbers], episodes["asked_checksum"]):
        return None
    return episodes.join(requests.select(numbers), prompts=episodes["prompts"])


def _checksums(batch: Batch) -> torch.Tensor:
    """Return a checksum of all that each row's agent is given. It is the same in every process."""
    given = zip(batch["prompts"].tolist(), batch["raw_prompt"], batch["ground_truth"], batch["extra_info"], strict=True)
    return torch.tensor([zlib.crc32(ascii(facts).encode()) for facts in given], dtype=torch.long)


def _ragged(rows: list[np.ndarray], dtype: type) -> Ragged:
    return Ragged(torch.from_numpy(np.concatenate([np.empty(0, dtype), *rows])), [len(row) for row in rows])
