"""Score a known number of responses on a pool, and stop when too many calls fail. Training and `eval` share this."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from megaflow.algorithms.failures import ERROR, FAILURE, INFRASTRUCTURE, TIMEOUT, failure_counts
from megaflow.errors import RunError
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.pool import RewardPool
from megaflow.rewards.verdicts import INVALID, Call, Failure, Verdict, WholeBatch

_VERBS = {TIMEOUT: "timed out", ERROR: "failed", INFRASTRUCTURE: "met an InfrastructureError"}


@dataclass(eq=False)
class Cohort:
    """A batch's worth of groups that are sampled and scored one by one. Limits on a share of failures apply to it."""

    responses: int


class Scoring:
    def __init__(self, reward: RewardFunction, pool: RewardPool, responses: int) -> None:
        self._reward = reward
        self._pool = pool
        self._responses = responses
        self.failures: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._noticed: set[str] = set()
        self._stop: RunError | None = None

    def submit(self, work: list[Call] | WholeBatch, origins: Sequence[str]) -> Callable[[], list[Verdict]]:
        """Begin, and give a function that waits for the verdicts."""
        if self._stop:
            raise self._stop
        if isinstance(work, WholeBatch):
            place = f"the batch that begins with {origins[0]}"
            future = self._pool.submit([work], lambda _, failure: self._count(failure, place, len(origins)))
            return lambda: self._batch_verdicts(future, origins)
        future = self._pool.submit(work, lambda index, failure: self._count(failure, origins[index], 1))
        return lambda: [self._failed(outcome) if type(outcome) is Failure else outcome for outcome in future.result()]

    def notices(self) -> list[str]:
        """Describe each kind of failure that no earlier call has."""
        kinds = [kind for kind in list(self._firsts) if kind not in self._noticed]
        self._noticed.update(kinds)
        return [self._describe(kind) for kind in kinds]

    def _batch_verdicts(self, future: Future[list[Any]], origins: Sequence[str]) -> list[Verdict]:
        (outcomes,) = future.result()
        if isinstance(outcomes, Failure):
            return [self._failed(outcomes) for _ in origins]
        for outcome, origin in zip(outcomes, origins, strict=True):
            if isinstance(outcome, Failure):
                raise self._invalid(outcome, origin)
        return list(outcomes)

    def _failed(self, failure: Failure) -> Verdict:
        return {"score": self._reward.config.failure_score or 0.0, FAILURE: failure.kind}

    def _count(self, failure: Failure, place: str, responses: int) -> None:
        """Count a failure. The pool's threads call this, one at a time."""
        if failure.kind == INVALID:
            self._stop = self._stop or self._invalid(failure, place)
        else:
            self.failures[failure.kind] += responses
        if failure.kind in _VERBS:
            self._firsts.setdefault(failure.kind, f"{place}:\n{failure.detail}")
            counted_as = "timeout" if failure.kind == TIMEOUT else "error"
            key = f"max_{counted_as}_share"
            share = getattr(self._reward.config, key)
            if failure_counts(self.failures)[f"{counted_as}s"] / self._responses > share:
                limit = f", over {self._reward.section}.{key}={share:g}"
                self._stop = self._stop or RunError(self._describe(failure.kind, limit))
        if self._stop:
            raise self._stop

    def _describe(self, kind: str, limit: str = "") -> str:
        return (
            f"the {self._reward.section} function {_VERBS[kind]} on {self.failures[kind]} of {self._responses} "
            f"responses{limit}. The first was {self._firsts[kind]}"
        )

    def _invalid(self, failure: Failure, place: str) -> RunError:
        return RunError(
            f"the {self._reward.section} function returned {failure.detail} for {place}; "
            "a response's score should be a finite number, or a dict with one under 'score'"
        )
