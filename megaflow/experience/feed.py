"""The feed of a run that samples whole batches. It decides when they are sampled, and which responses are kept.

- A step's first attempt is sampled during the step, or one step ahead under `algorithm.one_step_off_policy`.
- Under dynamic sampling, further attempts with the current weights fill what the first one leaves.
- Prompts that are sampled ahead are only peeked at. So a checkpoint needs just the data's position and those responses.
"""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from megaflow.batch import Batch
from megaflow.checkpoint.carried import load_carried
from megaflow.engines.sglang.settings import Sampling
from megaflow.experience.agent_failures import failed_episodes
from megaflow.experience.agents import Agents
from megaflow.experience.episode_rows import as_answers_to
from megaflow.experience.gap import gap_on_rescored_tokens
from megaflow.experience.informative import InformativeGroups
from megaflow.experience.rows import RowStream
from megaflow.roles.actor_critic import Actor
from megaflow.roles.role import Metrics, finished
from megaflow.roles.rollout import Rollout
from megaflow.tracking.console import notice

type Scorer = Callable[[Batch | Future[Batch]], Future[Batch]]


class _Ahead(NamedTuple):
    """The first attempt of a later step."""

    step: int
    sampled: Future[Batch]
    scores: Future[Batch] | None = None


class Feed:
    def __init__(
        self, rows: RowStream, actor: Actor, rollout: Rollout, sampler: Rollout | Agents, score: Scorer
    ) -> None:
        self._config = actor.config
        self._rows = rows
        self._actor = actor
        self._rollout = rollout
        self._sampler = sampler
        self._score = score
        self._failed_episodes = 0  # of this step's attempts
        self._ahead: _Ahead | None = None
        self._reports: list[Future[Metrics]] = []

    def sample(self, prompts: Batch, step: int) -> tuple[Batch, Future[Batch] | None]:
        """Return the responses, and their scores to `join`, which may still be on their way."""
        algorithm = self._config.algorithm
        if algorithm.filter_groups.enable:
            prompts = self._without_own_columns(prompts)
        batch, pending_scores = self._first_attempt(prompts, step)
        self._rows.observe(batch, pending_scores)
        self._failed_episodes = self._failures(batch, len(prompts))
        scores: Future[Batch] | None = pending_scores
        if algorithm.filter_groups.enable:
            batch = self._fill(batch.join(pending_scores), len(prompts), step)
            scores = None
        if "episode" in batch:
            self._reports.append(finished({"agent/failed_episodes": self._failed_episodes}))
        self._actor.note_sampling(self._rollout.sent_version)
        if algorithm.one_step_off_policy:
            self._reports.append(gap_on_rescored_tokens(batch, self._actor, self._rollout))
            self._reports.append(finished({"training/off_policy/staleness": self._actor.staleness(batch)}))
            self._sample_ahead(step + 1)
        elif self._rollout.is_up_to_date:
            self._actor.expect_log_probs(batch)
        return batch, scores

    def take_reports(self) -> list[Future[Metrics]]:
        """Hand over the metrics since the last call, some of which may still be on their way."""
        reports = self._reports
        self._reports = []
        return reports

    def carried(self) -> Batch | None:
        """Wait for the responses that were sampled ahead, which a checkpoint has to keep."""
        return self._ahead.sampled.result() if self._ahead else None

    def restore(self, checkpoint: Path, step: int) -> None:
        carried = load_carried(checkpoint)
        # A streaming feed's groups answer other prompts than the next step's.
        if carried is None or "token_versions" in carried or not self._config.algorithm.one_step_off_policy:
            return
        self._ahead = _Ahead(step + 1, finished(carried))

    def close(self) -> None:
        """Do nothing: what was sampled ahead is in its pool's queue, and ends with that."""

    def _first_attempt(self, prompts: Batch, step: int) -> tuple[Batch, Future[Batch]]:
        if self._config.algorithm.filter_groups.enable:
            prompts = self._with_further_draws(prompts)
        ahead = self._ahead
        if ahead and ahead.step <= step:
            self._ahead = None
            requests = prompts.repeat(self._config.rollout.n)
            sampled = ahead.sampled.result()
            batch = as_answers_to(sampled, requests, isinstance(self._sampler, Agents))
            if batch is not None:
                scores = ahead.scores if _has_same_facts(sampled, batch) else None
                return batch, scores or self._score(batch)
            notice(f"step {step} has other prompts than those that were sampled ahead, so it samples anew")
        generation = self._generate(prompts, step)
        scores = self._score(generation)
        return generation.result(), scores

    def _failures(self, attempt: Batch, prompts: int) -> int:
        """Count the episodes that have failed in an attempt. `prompts` is the size of the flow's own draw."""
        if "episode" not in attempt:
            return 0
        further = (self._draws_an_attempt - 1) * self._config.data.train_batch_size
        return failed_episodes(attempt, (prompts + further) * self._config.rollout.n)

    def _without_own_columns(self, prompts: Batch) -> Batch:
        """Drop the columns that the flow has added.

        Rows that are drawn in the place of these could not have the columns that the flow has added.
        """
        drawn = self._rows.columns
        if added := [name for name in prompts.columns if name not in drawn]:
            notice(f"dynamic sampling draws further prompts, so it drops the flow's own columns {', '.join(added)}")
        return prompts.only(*drawn)

    def _with_further_draws(self, prompts: Batch) -> Batch:
        """Make up an attempt of `data.gen_batch_size` prompts."""
        further = [self._rows.draw() for _ in range(self._draws_an_attempt - 1)]
        return Batch.concatenate([prompts, *further])

    def _fill(self, first_attempt: Batch, wanted: int, step: int) -> Batch:
        groups = InformativeGroups(self._config, wanted)
        groups.add(first_attempt)
        while groups.needs_more:
            generation = self._generate(self._with_further_draws(self._rows.draw()), (step, groups.attempts))
            scores = self._score(generation)
            groups.add(generation.result().join(scores))
            self._rows.observe(generation.result(), scores)
            self._failed_episodes += self._failures(generation.result(), self._config.data.train_batch_size)
        batch = groups.batch(step)
        self._reports.append(finished(groups.metrics()))
        return batch

    def _sample_ahead(self, step: int) -> None:
        """Start a later step's first attempt. The next weight sync waits for these responses."""
        assert self._config.trainer.total_training_steps
        if self._ahead or step > self._config.trainer.total_training_steps:
            return
        generation = self._generate(self._rows.peek(self._draws_an_attempt), step)
        # A reward model or a judge would hold its pool until the responses are there.
        needs_devices = self._config.reward.reward_model.enable or self._config.judge.model_path
        scores = None if needs_devices else self._score(generation)
        self._ahead = _Ahead(step, generation, scores)

    @property
    def _draws_an_attempt(self) -> int:
        data = self._config.data
        return (data.gen_batch_size or data.train_batch_size) // data.train_batch_size

    def _generate(self, prompts: Batch, occasion: object) -> Future[Batch]:
        """Sample `rollout.n` responses to each prompt. Their seeds follow from the `occasion`."""
        keys = self._config.rollout
        sampling = Sampling(self._config.data.max_response_length, keys.temperature, keys.top_p, keys.top_k)
        return self._sampler.generate(prompts.repeat(keys.n), sampling, occasion)


def _has_same_facts(scored: Batch, requests: Batch) -> bool:
    """Say whether the flow has left alone what a reward reads of each row, such as its truth."""
    facts = {name: column for name, column in scored.columns.items() if isinstance(column, list)}
    return all(requests.columns.get(name, column) == column for name, column in facts.items())
