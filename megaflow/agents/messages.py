"""What the driver and an agent worker send each other."""

from typing import Any, NamedTuple

import numpy as np

from megaflow.agents.task import AgentTask
from megaflow.episode import AgentRecord, Trajectory
from megaflow.sampling.messages import Sampling

GIVEN_UP = "the run has no more use for it"  # the reason of an episode that the driver has ended


class Assignment(NamedTuple):
    number: int  # of the episode
    task: AgentTask
    prompt: np.ndarray  # the row's own tokens, from which a single turn is sampled
    sampling: Sampling  # its `max_tokens` is the whole episode's budget
    seed: int
    replica: int = 0  # that gets all its requests, since its cache holds the earlier turns


class Instructions(NamedTuple):
    """What the driver has for a worker since their last exchange."""

    assignments: list[Assignment]
    given_up: list[int]  # episodes that should end now, as failed
    paused_s: float  # the time for which the engines have stood still in this run, which counts against no episode
    replicas: dict[int, Any] | None  # the actors of those that serve, if that has changed


class FinishedEpisode(NamedTuple):
    number: int
    rows: list[Trajectory]
    is_truncated: bool
    record: AgentRecord
    notes: set[str]
    tool_runs: list[tuple[str, str | None]]  # each call's tool, and its failure if any
    reason: str | None = None  # why its agent has failed, in a way that the model may have caused


class FailedEpisode(NamedTuple):
    """An episode that is left out, since the model cannot have caused its failure."""

    number: int
    reason: str


type Outcome = FinishedEpisode | FailedEpisode


class Report(NamedTuple):
    """What a worker has for the driver since their last exchange."""

    outcomes: list[Outcome]
    reissued_requests: int  # since the worker started
    failure: str | None  # that should end the run
