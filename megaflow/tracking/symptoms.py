"""Say in words what is wrong with a run: it learns little, its samples are off policy, or one pool holds it up."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from megaflow.algorithms.gap import COMPARED_RESPONSES, LOGPROB_GAP, OUTLYING_RESPONSES, has_too_many_outliers

_STEPS_JUDGED = 10
_HELD_UP_SHARE = 1 / 3
_BUSY_SHARE = 0.7  # a pool that works for less of the time is not what the steps wait for
_CAUSES_OF_GAP = (
    "the engine has stale weights: a weight sync did not arrive whole",
    "a setting under rollout.engine_kwargs changes the engine's numbers",
    "the two engines read something in the model's config.json differently",
    "the model has diverged, and its outputs are no longer finite",
)
_CAUSES_OF_OUTLIERS = (
    "one of SGLang's paths is wrong: prefill gives a response's first token, and decoding the others",
    "the flow or an agent has changed a token of each response, or what comes before it, since it was sampled",
)
_CAUSES_WITH_SAVED_ROLLOUTS = (
    "this run began with another model or checkpoint than the run that saved the rollouts",
    "its updates differ from that run's, by the learning rate or the loss, so only its first step is on policy",
    "it has another rollout.temperature",
    "that run had the same gap",
)


class PoolTimes(NamedTuple):
    """How a stretch of a run was spent, in seconds."""

    whole: float
    sampling: float
    training: dict[str, float]  # by pool, with every pass of a Megatron role
    held_up: float = 0  # with a whole batch finished, while a step waited for a group that was about to expire


class Bottleneck:
    def __init__(self, rollout_pool: str) -> None:
        self._rollout_pool = rollout_pool
        self._recent: deque[PoolTimes] = deque(maxlen=_STEPS_JUDGED)
        self._steps = 0
        self._cause = ""

    def idle_shares(self, times: PoolTimes) -> dict[str, float]:
        busy = times.training | {self._rollout_pool: times.training[self._rollout_pool] + times.sampling}
        return {pool: max(1 - seconds / times.whole, 0) for pool, seconds in busy.items()}

    def after_step(self, times: PoolTimes, is_last: bool) -> str | None:
        """Return a verdict on the latest steps when the run ends, and now and then if its cause has changed."""
        self._recent.append(times)
        self._steps += 1
        if self._steps % _STEPS_JUDGED and not is_last:
            return None
        recent = PoolTimes(
            sum(each.whole for each in self._recent),
            sum(each.sampling for each in self._recent),
            {pool: sum(each.training[pool] for each in self._recent) for pool in times.training},
            sum(each.held_up for each in self._recent),
        )
        idle = self.idle_shares(recent)
        cause = self._describe(recent, idle)
        if cause == self._cause and not is_last:
            return None
        self._cause = cause
        shares = ", ".join(f"{pool} {share:.0%}" for pool, share in idle.items())
        return f"{cause} (idle in the last {len(self._recent)} steps: {shares})"

    def _describe(self, times: PoolTimes, idle: dict[str, float]) -> str:
        pool = min(idle, key=idle.__getitem__)
        if times.held_up > _HELD_UP_SHARE * times.whole:
            return (
                "the bottleneck is no pool but the slowest responses or episodes, for which the steps wait. "
                "A higher algorithm.max_staleness would help most"
            )
        if idle[pool] > 1 - _BUSY_SHARE:
            return (
                "no pool is the bottleneck: the time goes to tools, rewards or the work between steps. "
                "A higher algorithm.max_staleness hides more of the first two"
            )
        work = "sampling" if pool == self._rollout_pool and times.sampling > times.training[pool] else "training"
        if len(idle) == 1:
            return f"the bottleneck is {work}, which takes most of the time of the pool {pool!r}"
        return f"the bottleneck is {work}, on the pool {pool!r}; more devices there would help most"


def gap_fault(metrics: Mapping[str, float], limit: float | None, are_saved: bool) -> str | None:
    """Say why a step's samples cannot be the policy's, if its metrics show that."""
    gap = metrics.get(LOGPROB_GAP, 0.0)
    if limit is not None and not gap <= limit:
        finding = f"differ by {gap:.3g} on average, over the limit of {limit:g}"
        causes: tuple[str, ...] = _CAUSES_OF_GAP
    elif has_too_many_outliers(metrics):
        finding = (
            f"differ far more than rounding would at a token in {metrics[OUTLYING_RESPONSES]:g} of "
            f"{metrics[COMPARED_RESPONSES]:g} responses, though only by {gap:.3g} on average"
        )
        causes = _CAUSES_OF_OUTLIERS
    else:
        return None
    listed = ";\n".join(f"  - {cause}" for cause in (_CAUSES_WITH_SAVED_ROLLOUTS if are_saved else causes))
    return (
        f"SGLang's and Megatron's log-probs of the sampled tokens {finding}, so the samples are not from the policy "
        f"being trained. Likely causes:\n{listed}.\nIf the gap is expected, raise trainer.max_logprob_gap."
    )


class Symptoms:
    def __init__(self, trains_on_reward: bool = True) -> None:
        self._trains_on_reward = trains_on_reward
        self._seen: Counter[str] = Counter()

    def warnings(self, step: int, metrics: Mapping[str, float]) -> Iterator[str]:
        for name, skipped in metrics.items():
            if name.endswith("/skipped_updates") and skipped:
                role = name.partition("/")[0].replace("train", "actor")
                yield f"the {role} skipped {skipped:g} update(s), because the gradient was not finite"
        score = metrics.get("critic/score/max", math.nan)
        if self._trains_on_reward and score == metrics.get("critic/score/min"):
            yield from self._now_and_then(
                "equal",
                f"every response scored {score:g}, so the reward tells none from another. Check the reward against "
                "samples/train_latest.jsonl; the task may also be too hard or too easy",
            )
        if (share := metrics.get("response_length/clip_ratio", 0)) > 0.5:
            yield from self._now_and_then(
                "cut off", f"{share:.0%} of the responses were cut off; consider raising data.max_response_length"
            )

    def _now_and_then(self, symptom: str, line: str) -> Iterator[str]:
        """Yield the line on the 1st, 10th and 100th time, and so on, so that a log stays readable."""
        self._seen[symptom] += 1
        if math.log10(times := self._seen[symptom]).is_integer():
            yield f"{line} (in {times} steps so far)" if times > 1 else line
