"""What the driver and an agent worker send each other."""

from typing import Any, NamedTuple

import numpy as np

from megaflow.agents.episode import EpisodeRow
from megaflow.agents.task import AgentTask
from megaflow.engines.sglang.messages import Request, Response
from megaflow.engines.sglang.settings import Sampling

GIVEN_UP = "the run has no more use for it"  # the reason of an episode that the driver has ended


class Assignment(NamedTuple):
    number: int  # of the episode
    task: AgentTask
    prompt: np.ndarray  # the row's own tokens, from which a single turn is sampled
    sampling: Sampling  # its `max_tokens` is the whole episode's budget
    seed: int


class Orders(NamedTuple):
    """What the driver has for a worker since their last exchange."""

    assignments: list[Assignment]
    responses: dict[int, Response | None]  # by ticket; None for a request that was ended with its episode
    given_up: list[int]  # episodes that should end now, as failed
    paused_s: float  # the time for which the engines have stood still in this run, which counts against no episode


class ModelRequest(NamedTuple):
    ticket: int  # under which the response goes back
    episode: int
    request: Request


class FinishedEpisode(NamedTuple):
    number: int
    rows: list[EpisodeRow]
    is_truncated: bool
    record: dict[str, Any]  # in JSON's types; see `agents.record`
    notes: set[str]
    tool_runs: list[tuple[str, str | None]]  # each call's tool, and its failure if any
    reason: str | None = None  # why its agent has failed, in a way that the model may have caused


class FailedEpisode(NamedTuple):
    """An episode that is left out, since the model cannot have caused its failure."""

    number: int
    reason: str


type Event = ModelRequest | FinishedEpisode | FailedEpisode
