"""The source of a run with `algorithm.max_staleness`. Each step gets groups that have finished, while others go on.

- A step's prompts are those whose responses are ready, so the flow sees them only after they were sampled.
- A checkpoint keeps the groups that have finished. The data's position lists every prompt that is not yet trained.
"""

import time

import torch

from megaflow.algorithms.episodes import SampledTokens
from megaflow.algorithms.failures import FailureBudget
from megaflow.batch import Batch, Column, Ragged
from megaflow.checkpoint.carried import is_of_stream
from megaflow.cluster.role import Metrics
from megaflow.errors import RunError
from megaflow.experience.agents import Agents
from megaflow.experience.feed import Sampled, Source
from megaflow.experience.informative import numbered
from megaflow.experience.rows import RowStream
from megaflow.experience.streaming.queue import GroupQueue, PromptGroup
from megaflow.futures import finished
from megaflow.roles.actor_critic import Actor
from megaflow.roles.rollout import Player
from megaflow.scoring.scorer import Scorer
from megaflow.tracking.console import notice, say
from megaflow.tracking.metrics import spread_of
from megaflow.tracking.symptoms import Bottleneck, PoolTimes

_PREFIX = "training/off_policy"


def staleness_metrics(batch: Batch, actor: Actor) -> Metrics:
    """Describe the ages of the sampled tokens, in steps, under verl's names where it has them."""
    versions: Ragged = batch["token_versions"]
    if batch.has_agents:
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

    def __init__(self, actor: Actor, player: Player, queue: GroupQueue) -> None:
        self._actor = actor
        self._rollout = rollout = player.rollout
        self._agents = player if isinstance(player, Agents) else None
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


class GroupStream(Source):
    def __init__(self, rows: RowStream, actor: Actor, player: Player, reward: Scorer) -> None:
        super().__init__(rows, actor)
        self._player = player
        self._reward = reward
        self._queue: GroupQueue | None = None  # until the first step, which comes after the first validation
        self._carried: list[Batch] = []
        self._ready: tuple[Batch, Batch, Batch | None] | None = None  # prompts, responses and any scores, for the flow

    def prompts_for(self, step: int) -> Batch:
        """Wait until the step's groups have finished, and return their prompts."""
        queue = self._queue or self._start()
        groups = self._wait_for_batch(queue)
        if queue.filter:
            queue.filter.report_shortfall(step, len(groups), self.config.data.train_batch_size, queue.filter.attempts)
        queue.take(groups)
        prompts = Batch.concatenate([group.prompt for group in groups])
        is_scored = all(group.scores is not None for group in groups)  # not if the reward takes only whole batches
        batch = numbered([(group.sampled or Batch()).join(group.scores if is_scored else None) for group in groups])
        if not batch:
            raise RunError(f"step {step}: every episode of its {len(groups)} prompts has failed")
        if is_scored:
            batch = self._reward.ranked(batch, batch)
        self._ready = prompts, batch, batch.only("score", "verdict", "text") if is_scored else None
        return prompts

    def sample(self, prompts: Batch, step: int) -> Sampled:
        """Return the responses to the step's prompts, with any columns that the flow has added to those."""
        if self._ready is None or not _keeps_columns(prompts, self._ready[0]):
            raise RunError(
                f"step {step}: under algorithm.max_staleness a step's prompts are sampled before the flow sees them. "
                "So call `sample` once a step, on those prompts. A flow may add columns to them, but to change them "
                "or choose among them it needs algorithm.max_staleness=0"
            )
        drawn, batch, ready_scores = self._ready
        self._ready = None
        batch = prompts.without(*drawn.columns).select(batch["group"].tolist()).join(batch)
        self.actor.note_sampling(self._player.rollout.served_version)
        self.metrics |= staleness_metrics(batch, self.actor)
        scores = finished(ready_scores) if ready_scores else self._reward.score(batch)
        self.rows.observe(batch, scores)
        return batch, scores

    def end_step(self) -> None:
        if self._ready:
            notice(f"step {self.actor.step} has not called `sample`, so the responses to its prompts are not used")
            self._ready = None
        self.metrics |= self._totals.of_step()

    def carried(self) -> Batch | None:
        """Return the groups that have been sampled and not trained. Their scores are not kept."""
        groups = self._queue.sampled_groups() if self._queue else []
        return numbered(groups) if groups else None

    def restore(self, carried: Batch, step: int) -> None:
        if is_of_stream(carried):
            self._carried = carried.split(carried.rows_by("group"))

    def close(self) -> None:
        if self._queue:
            self._queue.close()

    def _start(self) -> GroupQueue:
        scorer = self._reward if self._reward.scores_groups else None
        queue = self._queue = GroupQueue(self.rows, self.actor, self._player, scorer)
        self._totals = StreamMetrics(self.actor, self._player, queue)
        carried = len(self._carried)
        if unfit := carried - queue.readmit(self._carried):
            notice(f"{unfit} of the checkpoint's {carried} groups are sampled anew, to fit this run's data and keys")
        self._carried = []
        self._player.rollout.after_sync = queue.wake
        return queue

    def _wait_for_batch(self, queue: GroupQueue) -> list[PromptGroup]:
        """Under dynamic sampling, a reward that takes only whole batches scores candidates until enough are kept."""
        rollout = self._player.rollout
        responses = self.config.data.train_batch_size * self.config.rollout.n
        while True:
            groups = rollout.despite_losses(lambda: rollout.serve("gen", queue.wait_for_batch).result())
            if not queue.filter or all(group.scores is not None for group in groups):
                return groups
            candidates = numbered([group.sampled or Batch() for group in groups])
            scores = self._reward.unranked(candidates, FailureBudget(max(len(candidates), responses))).result()
            for group, own in zip(groups, scores.split(candidates.rows_by("group")), strict=True):
                queue.judge(group, own)


def _keeps_columns(prompts: Batch, drawn: Batch) -> bool:
    kept = drawn.columns.keys() & prompts.columns.keys()
    return len(prompts) == len(drawn) and all(_is_same(prompts[name], drawn[name]) for name in kept)


def _is_same(column: Column, other: Column) -> bool:
    if isinstance(column, Ragged | torch.Tensor) and isinstance(other, Ragged | torch.Tensor):
        return column is other or column.tolist() == other.tolist()
    return column is other or column == other
