"""An episode: all that was sampled for one prompt, be that a single response or an agent's turns.

Samplers produce episodes and scorers read them. Flows and models work on a `Batch`, which has a row for each
trajectory. `as_batch` and `episodes_in` convert between the two.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch

from megaflow.batch import Batch, Ragged
from megaflow.packing.prefixes import common_length
from megaflow.packing.routes import routes_column
from megaflow.sampling.messages import seed_of

GIVEN = -1  # in `Trajectory.turns`: the token was not sampled, or the agent has masked it

_NO_VALUES = np.empty(0)


class Task(NamedTuple):
    """One row of a batch of prompts, with what agents and rewards read of it."""

    number: int  # of the row
    prompt: np.ndarray
    seed: int  # of the sampling
    group: int = 0  # the same for all samples of one prompt
    task_seed: int = 0  # of an agent's environment
    origin: str = "a row"
    raw_prompt: Any = None
    data_source: str = ""
    ground_truth: Any = None
    extra_info: Any = None
    columns: dict[str, Any] = {}  # noqa: RUF012


class Trajectory(NamedTuple):
    """A sequence to train on. All arrays but `prompt` and `routes` have an entry for each token of the response."""

    prompt: np.ndarray
    response: np.ndarray
    log_probs: np.ndarray = _NO_VALUES
    versions: np.ndarray = _NO_VALUES  # of the weights that sampled each token, or the next sampled one
    turns: np.ndarray = _NO_VALUES  # with agents: the number of the call that sampled each token, or GIVEN
    turn_rewards: np.ndarray = _NO_VALUES
    cached_tokens: int = 0
    routes: np.ndarray | None = None  # under routing replay: of the prompt, and of all but the response's last token
    last_call: int = 0
    part: int = 0  # see `Episode.part`
    is_trained: bool = True  # if not, its tokens still have their turns, so that the score has a place


class AgentRecord(TypedDict):
    """What scorers, metrics and logs get of an agent's episode besides its tokens. It holds only JSON's types."""

    verdict: dict[str, Any] | None  # that the agent has returned
    failure: str | None  # one of the kinds in `algorithms.failures`
    turn_rewards: list[float]
    own_words: str  # all that the model wrote, without what tools said
    last_words: str  # its last turn
    text: str
    last_row: int  # the trajectory that holds the last call
    extra_info: dict[str, Any]
    tokens: int  # that it has used of its budget
    counts: dict[str, int]
    metrics: dict[str, float]
    parts: list[dict[str, Any]]  # the `verdict` and `text` of each further part
    sampling_seconds: float
    tool_seconds: float
    reusable_tokens: int
    reused_tokens: int
    part: NotRequired[int]


@dataclass(frozen=True, eq=False)
class Episode:
    """The trajectories that share one score. One that has none has failed through no fault of the model's."""

    task: Task
    rows: list[Trajectory]
    is_truncated: bool = False
    record: AgentRecord | None = None  # a single response has none
    id: int = 0  # as in `Batch.episode_ids`

    @property
    def part(self) -> int:
        """Return 0, or a number from 1 if an agent has given these calls a score apart from its episode's."""
        return self.record.get("part", 0) if self.record else 0

    @property
    def tokens(self) -> int:
        """Return how much of `data.max_response_length` the episode has used."""
        return self.record["tokens"] if self.record else len(self.rows[0].response)

    @property
    def transcript(self) -> np.ndarray:
        """Return what a reward reads. As in verl, that is the last call's context and reply, less the first prompt."""
        if self.record is None:
            return self.rows[0].response
        last = self.rows[self.record["last_row"]]
        start = common_length(self.rows[0].prompt, last.prompt)
        return np.concatenate([last.prompt[start:], last.response])


def agent_episodes(task: Task, rows: list[Trajectory], is_truncated: bool, record: AgentRecord) -> list[Episode]:
    """Return an episode for each part of what an agent has played."""
    episodes = []
    for part in dict.fromkeys(row.part for row in rows):
        own_record: Any = record
        if part:
            own_record = {**record, **record["parts"][part - 1], "last_row": 0, "part": part}
        # The id differs from every other batch's too, so that a flow can put batches together.
        id_ = seed_of(task.seed, task.number) + part
        episodes.append(Episode(task, [row for row in rows if row.part == part], is_truncated, own_record, id_))
    return episodes


def tasks_in(batch: Batch) -> list[Task]:
    """Return a task for each row. A column that the batch lacks gets the field's default."""
    numbers = list(range(len(batch)))
    facts = [batch.listed(name, default) for name, default in Task._field_defaults.items()]
    prompts = [prompt.numpy() for prompt in batch["prompts"].rows()]
    seeds = batch.get("seed", torch.tensor(numbers)).tolist()
    return list(map(Task, numbers, prompts, seeds, *facts))


def episodes_in(batch: Batch) -> list[Episode]:
    """Return a batch's episodes as far as scorers read them, which is without log-probs and versions."""
    tasks = tasks_in(batch)
    responses = [response.numpy() for response in batch["responses"].rows()]
    are_truncated = batch.listed("truncated", False)
    records = batch.listed("episode_record", None)
    ids = batch.episode_ids()
    episodes = []
    for rows in batch.rows_by_episode():
        first = rows[0]
        trajectories = [Trajectory(tasks[row].prompt, responses[row]) for row in rows]
        episodes.append(Episode(tasks[first], trajectories, are_truncated[first], records[first], ids[first]))
    return episodes


def as_batch(prompts: Batch, episodes: Sequence[Episode], has_agents: bool) -> Batch:
    """Return a row for each trajectory, with the columns of the row of `prompts` that it answers."""
    of_row = [episode for episode in episodes for _ in episode.rows]
    rows = [row for episode in episodes for row in episode.rows]
    responses = ragged([row.response for row in rows], np.int32)
    sampled = Batch(
        responses=responses,
        response_mask=responses.like(torch.ones(len(responses.values), dtype=torch.bool)),
        rollout_log_probs=ragged([row.log_probs for row in rows], np.float32),
        truncated=torch.tensor([episode.is_truncated for episode in of_row], dtype=torch.bool),
        cached_tokens=torch.tensor([row.cached_tokens for row in rows], dtype=torch.long),
    ).join(routes_column([row.routes for row in rows]))
    if not has_agents:
        return prompts.without("episode", "episode_record", "turns", "turn_rewards").join(sampled)
    numbers = [episode.task.number for episode in of_row]
    turns = ragged([row.turns for row in rows], np.int32)
    is_trained = torch.tensor([row.is_trained for row in rows], dtype=torch.bool)
    return prompts.select(numbers).join(
        sampled,
        prompts=ragged([row.prompt for row in rows], np.int32),
        response_mask=turns.like((turns.values != GIVEN) & turns.spread(is_trained)),
        turns=turns,
        turn_rewards=ragged([row.turn_rewards for row in rows], np.float32),
        episode=torch.tensor([episode.id for episode in of_row], dtype=torch.long),
        episode_record=[episode.record for episode in of_row],
        asked_row=torch.tensor(numbers, dtype=torch.long),
        asked_checksum=_checksums(prompts)[numbers],
    )


def as_answers_to(sampled: Batch, prompts: Batch, has_agents: bool) -> Batch | None:
    """Return what was sampled ahead with the columns of these prompts, or None if it answers others."""
    if sampled.has_agents != has_agents:  # a resumed run may have changed that
        return None
    if not has_agents:
        return sampled.join(prompts) if sampled["prompts"].tolist() == prompts["prompts"].tolist() else None
    numbers = sampled["asked_row"].tolist()
    if max(numbers) >= len(prompts) or not torch.equal(_checksums(prompts)[numbers], sampled["asked_checksum"]):
        return None
    return sampled.join(prompts.select(numbers), prompts=sampled["prompts"])


def upgraded(stored: Batch, temperature: float) -> Batch:
    """Return a batch from a checkpoint or a file of rollouts, with what the first versions of those formats lack."""
    batch = stored.at_temperature(temperature).join(stored)
    if not batch.has_agents:
        return batch
    records = list(batch["episode_record"])
    latest_turns = [int(turns.max()) for turns in batch["turns"].rows()]
    for rows in batch.rows_by_episode():
        last_row = max(range(len(rows)), key=lambda place: latest_turns[rows[place]])
        for row in rows:
            records[row] = {"failure": None, "last_row": last_row, "metrics": {}, "parts": []} | records[row]
    return batch.join(episode_record=records)


def ragged(rows: Sequence[np.ndarray], dtype: type) -> Ragged:
    values: np.ndarray = np.concatenate([np.empty(0, dtype), *rows], dtype=dtype)
    return Ragged(torch.from_numpy(values), [len(row) for row in rows])


def _checksums(batch: Batch) -> torch.Tensor:
    """Return a checksum of all that each row's agent is given. It is the same in every process."""
    given = zip(batch["prompts"].tolist(), batch["raw_prompt"], batch["ground_truth"], batch["extra_info"], strict=True)
    return torch.tensor([zlib.crc32(ascii(facts).encode()) for facts in given], dtype=torch.long)
