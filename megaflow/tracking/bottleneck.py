"""Say in words what limits a run that samples ahead."""

from collections import deque
from typing import NamedTuple

_STEPS_JUDGED = 10
_HELD_UP_SHARE = 1 / 3
_BUSY_SHARE = 0.7  # a pool that works for less of the time is not what the steps wait for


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
                "the bottleneck is no pool but the slowest responses or episodes, which steps wait for at the bound. "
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
