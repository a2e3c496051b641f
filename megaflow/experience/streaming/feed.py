"""The feed of a run with `algorithm.max_staleness`. Each step gets groups that have finished, while others go on.

- A step's prompts are those whose responses are ready, so the flow sees them only after they were sampled.
- A checkpoint keeps the groups that have finished. The data's position lists every prompt that is not yet trained.
"""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from megaflow.algorithms.failures import FAILURE
from megaflow.batch import Batch, Column, Ragged
from megaflow.checkpoint.carried import load_carried
from megaflow.errors import RunError
from megaflow.experience.agents import Agents
from megaflow.experience.gap import StreamingGapCheck
from megaflow.experience.informative import numbered, report_shortfall
from megaflow.experience.rows import RowStream
from megaflow.experience.streaming.metrics import StreamMetrics, staleness_metrics
from megaflow.experience.streaming.queue import GroupQueue, PromptGroup
from megaflow.rewards.scoring import Cohort
from megaflow.roles.actor_critic import Actor
from megaflow.roles.role import Metrics, finished
from megaflow.roles.rollout import Rollout
from megaflow.tracking.console import notice


class StreamingFeed:
    def __init__(self, rows: RowStream, actor: Actor, rollout: Rollout, sampler: Rollout | Agents, reward: Any) -> None:
        """The `reward` is the run's scorer of that section."""
        self._config = actor.config
        self._rows = rows
        self._actor = actor
        self._rollout = rollout
        self._sampler = sampler
        self._reward = reward
        self._gap = StreamingGapCheck(actor, rollout)
        self._queue: GroupQueue | None = None  # until the first step, which comes after the first validation
        self._carried: Batch | None = None
        self._ready: tuple[Batch, Batch] | None = None  # the step's prompts and responses, until the flow asks for them
        self._reports: list[Future[Metrics]] = []

    def prompts_for(self, step: int) -> Batch:
        """Wait until the step's groups have finished, and return their prompts."""
        queue = self._queue or self._start()
        groups = self._wait_for_batch(queue)
        if queue.filter:
            wanted = self._config.data.train_batch_size
            report_shortfall(step, len(groups), wanted, queue.filter.judged, queue.filter.attempts)
        queue.take(groups)
        prompts = Batch.concatenate([group.prompt for group in groups])
        is_scored = all(group.scores is not None for group in groups)
        batch = numbered([(group.sampled or Batch()).join(group.scores if is_scored else None) for group in groups])
        if not batch:
            raise RunError(f"step {step}: every episode of its {len(groups)} prompts has failed")
        self._ready = prompts, self._reward.ranked(batch, _with_every_accuracy(batch)) if is_scored else batch
        return prompts

    def sample(self, prompts: Batch, step: int) -> tuple[Batch, Future[Batch] | None]:
        """Return the responses to the step's prompts, with any columns that the flow has added to those."""
        if self._ready is None or not _keeps_columns(prompts, self._ready[0]):
            raise RunError(
                f"step {step}: under algorithm.max_staleness a step's prompts are sampled before the flow sees them. "
                "So call `sample` once a step, on those prompts. A flow may add columns to them, but to change them "
                "or choose among them it needs algorithm.max_staleness=0"
            )
        drawn, batch = self._ready
        self._ready = None
        added = prompts.only(*(name for name in prompts.columns if name not in drawn))
        batch = added.select(batch["group"].tolist()).join(batch)
        self._actor.note_sampling(self._rollout.served_version)
        self._reports.append(finished(staleness_metrics(batch, self._actor)))
        if self._rollout.is_up_to_date:
            self._reports.append(self._gap.measure(batch))
        is_scored = "score" in batch  # it is not if the reward takes only whole batches
        scores = finished(batch.only("score", "verdict", "text")) if is_scored else self._reward.score(batch)
        self._rows.observe(batch, scores)
        return batch, scores

    def take_reports(self) -> list[Future[Metrics]]:
        """Hand over the step's metrics, some of which may still be on their way."""
        if self._ready:
            notice(f"step {self._actor.step} has not called `sample`, so the responses to its prompts are not used")
            self._ready = None
        reports = [*self._reports, finished(self._metrics.of_step())]
        self._reports = []
        return reports

    def carried(self) -> Batch | None:
        """Return the groups that have been sampled and not trained. Their scores are not kept."""
        groups = self._queue.sampled_groups() if self._queue else []
        return numbered(groups) if groups else None

    def restore(self, checkpoint: Path, step: int) -> None:
        self._carried = load_carried(checkpoint)

    def close(self) -> None:
        if self._queue:
            self._queue.close()

    def _start(self) -> GroupQueue:
        scorer = self._reward if self._reward.scores_groups else None
        queue = self._queue = GroupQueue(self._rows, self._actor, self._rollout, self._sampler, scorer)
        self._metrics = StreamMetrics(self._actor, self._rollout, self._sampler, queue)
        if self._carried and "token_versions" in self._carried:  # one step off policy, a run keeps no groups
            self._readmit(queue, self._carried)
        self._carried = None
        self._rollout.after_sync = queue.wake
        return queue

    def _readmit(self, queue: GroupQueue, carried: Batch) -> None:
        groups = carried.split(carried.rows_by("group"))
        unfit = len(groups) - queue.readmit(groups)
        if unfit:
            notice(
                f"{unfit} of the checkpoint's {len(groups)} groups are sampled anew, to fit this run's data and keys"
            )

    def _wait_for_batch(self, queue: GroupQueue) -> list[PromptGroup]:
        """Under dynamic sampling, a reward that takes only whole batches scores candidates until enough are kept."""
        rollout = self._rollout
        responses = self._config.data.train_batch_size * self._config.rollout.n
        while True:
            groups = rollout.despite_losses(lambda: rollout.serve("gen", queue.wait_for_batch).result())
            if not queue.filter or all(group.scores is not None for group in groups):
                return groups
            candidates = numbered([group.sampled or Batch() for group in groups])
            scores = self._reward.score_group(candidates, Cohort(max(len(candidates), responses))).result()
            for group, own in zip(groups, scores.split(candidates.rows_by("group")), strict=True):
                queue.judge(group, own)


def _keeps_columns(prompts: Batch, drawn: Batch) -> bool:
    kept = [name for name in drawn.columns if name in prompts]
    return len(prompts) == len(drawn) and all(_is_same(prompts[name], drawn[name]) for name in kept)


def _is_same(column: Column, other: Column) -> bool:
    if isinstance(column, Ragged | torch.Tensor) and isinstance(other, Ragged | torch.Tensor):
        return column is other or column.tolist() == other.tolist()
    return column is other or column == other


def _with_every_accuracy(batch: Batch) -> Batch:
    """Count failed and cut-off responses as wrong also in a group that has no others, as scoring a batch does."""
    if not any("acc" in verdict for verdict in batch["verdict"]):
        return batch
    rows = zip(batch["verdict"], batch["truncated"].tolist(), strict=True)
    return batch.join(verdict=[{"acc": 0.0} | each if is_cut or FAILURE in each else each for each, is_cut in rows])
