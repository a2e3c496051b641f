"""The ways in which a response can fail to get a score, and the score that it then has. See `docs/failures.md`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FAILURE = "reward_failure"  # in the verdict of a response that got no score: one of the next six
TIMEOUT = "timeout"  # of the reward
ERROR = "error"  # of the reward
INFRASTRUCTURE = "infrastructure"  # which the model cannot have caused
POLICY = "policy"  # users' code has blamed the model
AGENT = "agent"  # it has raised an exception, or has run out of time
UNFINISHED = "unfinished"  # a limit has ended the episode before its agent could score it

_MARGIN = 0.1  # of the scores' range


@dataclass(eq=False)
class FailureBudget:
    """The responses over which a share of failures is counted: a batch, or as many groups as would make one."""

    responses: int


def failure_counts(kinds: Mapping[Any, int]) -> dict[str, int]:
    """Return the metrics `timeouts`, `errors` and any `policy_errors`, from the number of failures of each kind."""
    counts = {"timeouts": kinds.get(TIMEOUT, 0), "errors": kinds.get(ERROR, 0) + kinds.get(INFRASTRUCTURE, 0)}
    if kinds.get(POLICY):
        counts["policy_errors"] = kinds[POLICY]
    return counts


def score_below(scores: Sequence[float]) -> float:
    """Return a score a little under all of these.

    The lowest itself would not do: where all the others are right, it would pay a failure as a right answer.
    """
    lowest = min(scores)
    spread = max(scores) - lowest
    return lowest - (_MARGIN * spread if spread else 1.0)
