"""What a run that samples ahead reports: how old its tokens are, what is queued or was lost, and which pool waits."""

import time

import torch

from megaflow.algorithms.episodes import SampledTokens
from megaflow.batch import Batch, Ragged
from megaflow.experience.agents import Agents
from megaflow.experience.streaming.queue import GroupQueue
from megaflow.roles.actor_critic import Actor
from megaflow.roles.role import Metrics
from megaflow.roles.rollout import Rollout
from megaflow.tracking.bottleneck import Bottleneck, PoolTimes
from megaflow.tracking.console import say
from megaflow.tracking.metrics import spread_of

_PREFIX = "training/off_policy"


def staleness_metrics(batch: Batch, actor: Actor) -> Metrics:
    """Describe the ages of the sampled tokens, in steps, under verl's names where it has them."""
    versions: Ragged = batch["token_versions"]
    if "episode" in batch:
        versions = SampledTokens(batch).gather(versions)
    distinct, places = versions.values.unique(return_inverse=True)
    ages = versions.like(torch.tensor([actor.age_of(version) for version in distinct.tolist()])[places])
    newest = torch.stack([row.min() for row in ages.rows()])
    oldest = torch.stack([row.max() for row in ages.rows()])
    by_response = {"staleness": newest, "staleness_worst": oldest, "spans": oldest - newest + 1}
    return {
        f"{_PREFIX}/staleness": int(oldest.max()),
        f"{_PREFIX}/token_staleness/mean": float(ages.values.double().mean()),
        "fully_async/partial/partial_ratio": float((oldest > newest).double().mean()),
        "fully_async/partial/max_partial_span": int((oldest - newest).max()),
    } | {
        f"{_PREFIX}/trajectory_{name}/{kind}": value
        for name, values in by_response.items()
        for kind, value in spread_of(values).items()
    }


class StreamMetrics:
    """Each report covers the time since the one before, so validation and saving count in the step after them."""

    def __init__(self, actor: Actor, rollout: Rollout, sampler: Rollout | Agents, queue: GroupQueue) -> None:
        self._actor = actor
        self._rollout = rollout
        self._agents = sampler if isinstance(sampler, Agents) else None
        self._queue = queue
        deployment = rollout.deployment
        self._pools = {name: deployment.pools[name] for name in deployment.pool_of_role.values()}
        self._bottleneck = Bottleneck(deployment.pool_of_role[rollout.name])
        self._totals = self._present_totals()

    def of_step(self) -> Metrics:
        config = self._actor.config
        before = self._totals
        self._totals = self._present_totals()
        new = {name: self._totals[name] - before[name] for name in self._totals}
        training = {name: new[f"pool {name}"] for name in self._pools}
        times = PoolTimes(new["seconds"], new["sampling"], training, new["held_up"])
        verdict = self._bottleneck.after_step(times, is_last=self._actor.step == config.trainer.total_training_steps)
        if verdict:
            say(verdict)
        finished, in_flight = self._queue.sizes()
        metrics = {
            "queue/finished_groups": finished,
            "queue/groups_in_flight": in_flight,
            "timing_s/slow_groups": times.held_up,
            f"{_PREFIX}/evicted_samples": new["dropped_groups"] * config.rollout.n,
            "rollout/lost_replicas": new["lost_replicas"],
            "rollout/reissued_requests": new["reissued_requests"],
        }
        metrics |= {f"perf/idle_share/{name}": share for name, share in self._bottleneck.idle_shares(times).items()}
        if self._agents:
            metrics |= {f"agent/{name}": new[name] for name in ("failed_episodes", "reissued_episodes")}
        if self._queue.filter:
            judged = new["judged_groups"]
            metrics["train/num_gen_batches"] = judged / (config.data.gen_batch_size or config.data.train_batch_size)
            if judged:
                metrics["train/informative_ratio"] = new["kept_groups"] / judged
        return metrics

    def _present_totals(self) -> dict[str, float]:
        generator = self._rollout.generator
        return {
            "seconds": time.monotonic(),
            "sampling": generator.busy_seconds,
            "held_up": self._queue.held_up.seconds,
            "lost_replicas": self._rollout.fleet.losses,
            "reissued_requests": generator.reissued_requests,
            "reissued_episodes": self._agents.pool.reissued_episodes if self._agents else 0,
            **{f"pool {name}": pool.busy.seconds for name, pool in self._pools.items()},
            **self._queue.counts,
        }
