"""Score a known number of responses on a pool, and stop when too many calls fail. Training and `eval` share this."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from megaflow.algorithms.failures import ERROR, FAILURE, INFRASTRUCTURE, TIMEOUT, failure_counts
from megaflow.errors import RunError
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.peers.slime import ResponseTokens
from megaflow.rewards.service.pool import RewardPool
from megaflow.rewards.verdicts import INVALID, Call, Failure, Verdict, WholeBatch

_VERBS = {TIMEOUT: "timed out", ERROR: "failed", INFRASTRUCTURE: "met an InfrastructureError"}


class ManagerRow(NamedTuple):
    """What a manager class sees of a response, beyond a function's arguments."""

    prompt: list[int]
    response: list[int]
    columns: dict[str, Any]
    raw_prompt: Any
    group: str


class Asked(NamedTuple):
    """What a response answers."""

    raw_prompt: Any  # the text or the messages
    messages: list[dict[str, Any]] | None = None  # of an episode's last call, with its reply
    tokens: ResponseTokens | None = None  # a file of responses has none


def request_for(
    reward: RewardFunction, calls: list[Call], rows: Iterable[ManagerRow], asked: Iterable[Asked] = ()
) -> list[Call] | WholeBatch:
    """Return the request for these calls.

    Only some rewards read the `rows` or the `asked`, so generators of them cost the others nothing.
    """
    if reward.reads_conversation:
        pairs = zip(calls, asked, strict=True)
        calls = [(*call, each.raw_prompt, _conversation(each, call[1]), each.tokens) for call, each in pairs]
    if not reward.takes_whole_batch:
        return calls
    whole = WholeBatch(calls, [], [], [])
    for row in rows if reward.manager_source else ():
        whole.prompts.append(row.prompt)
        whole.responses.append(row.response)
        whole.columns.append(row.columns | {"raw_prompt": row.raw_prompt, "uid": row.group})
    return whole


def _conversation(asked: Asked, response: str) -> list[dict[str, Any]]:
    prompt = asked.raw_prompt
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return asked.messages or [*opening, {"role": "assistant", "content": response}]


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

    def conclude(self, responses: int) -> None:
        """Hold the failures to their limits among the responses that did come, which may be fewer than expected."""
        self._responses = responses
        for kind in self._firsts:
            if error := self._past_limit(kind):
                raise error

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
            self._stop = self._stop or self._past_limit(failure.kind)
        if self._stop:
            raise self._stop

    def _past_limit(self, kind: str) -> RunError | None:
        counted_as = "timeout" if kind == TIMEOUT else "error"
        key = f"max_{counted_as}_share"
        share = getattr(self._reward.config, key)
        if failure_counts(self.failures)[f"{counted_as}s"] / self._responses <= share:
            return None
        return RunError(self._describe(kind, f", over {self._reward.section}.{key}={share:g}"))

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
