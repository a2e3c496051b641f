"""Sample each step's batch as a whole: during the step, or one step ahead under `algorithm.one_step_off_policy`.

- Under dynamic sampling, further attempts with the current weights fill what the first one leaves.
- Prompts that are sampled ahead are only peeked at. So a checkpoint needs just the data's position and those responses.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from megaflow.batch import Batch
from megaflow.checkpoint.carried import is_of_stream
from megaflow.episode import as_answers_to
from megaflow.experience.agents import failed_episodes
from megaflow.experience.feed import Sampled, Source, training_sampling
from megaflow.experience.informative import GroupFilter, numbered
from megaflow.experience.rows import RowStream
from megaflow.futures import finished
from megaflow.roles.actor_critic import Actor
from megaflow.roles.rollout import Player
from megaflow.tracking.console import notice

type Score = Callable[[Batch | Future[Batch]], Future[Batch]]


class _Ahead(NamedTuple):
    """The first attempt of a later step."""

    step: int
    sampled: Future[Batch]
    scores: Future[Batch] | None = None


class WholeBatches(Source):
    def __init__(self, rows: RowStream, actor: Actor, player: Player, score: Score) -> None:
        super().__init__(rows, actor)
        self._player = player
        self._score = score
        self._ahead: _Ahead | None = None
        data = self.config.data
        self._draws_an_attempt = (data.gen_batch_size or data.train_batch_size) // data.train_batch_size

    def sample(self, prompts: Batch, step: int) -> Sampled:
        sampled: Sampled
        if self.config.algorithm.filter_groups.enable:
            sampled = self._informative_groups(self._without_own_columns(prompts), step), None
        else:
            sampled = self._attempt(prompts, step, step)
        self.actor.note_sampling(self._player.rollout.sent_version)
        if self.config.algorithm.one_step_off_policy:
            self.metrics["training/off_policy/staleness"] = self.actor.staleness(sampled[0])
        return sampled

    def sample_ahead(self, step: int) -> None:
        """Start a later step's first attempt. The next weight sync waits for these responses."""
        config = self.config
        assert config.trainer.total_training_steps
        if not config.algorithm.one_step_off_policy or self._ahead or step > config.trainer.total_training_steps:
            return
        generation = self._generate(self.rows.peek(self._draws_an_attempt), step)
        # A reward model or a judge would hold its pool until the responses are there.
        needs_devices = config.reward.reward_model.enable or config.judge.model_path
        self._ahead = _Ahead(step, generation, None if needs_devices else self._score(generation))

    def carried(self) -> Batch | None:
        return self._ahead.sampled.result() if self._ahead else None

    def restore(self, carried: Batch, step: int) -> None:
        # The groups of a stream answer other prompts than the next step's.
        if self.config.algorithm.one_step_off_policy and not is_of_stream(carried):
            self._ahead = _Ahead(step + 1, finished(carried))

    def _attempt(self, prompts: Batch, step: int, seed_key: object) -> tuple[Batch, Future[Batch]]:
        """Return `rollout.n` responses to each prompt, and the future of their scores."""
        sampled = self._sampled_ahead(prompts, step)
        if sampled is None:
            generation = self._generate(prompts, seed_key)
            scores = self._score(generation)
            sampled = generation.result(), scores
        self.rows.observe(*sampled)
        if self._player.has_agents:
            failed = failed_episodes(sampled[0], len(prompts) * self.config.rollout.n)
            self.metrics["agent/failed_episodes"] = self.metrics.get("agent/failed_episodes", 0) + failed
        return sampled

    def _sampled_ahead(self, prompts: Batch, step: int) -> tuple[Batch, Future[Batch]] | None:
        ahead = self._ahead
        if ahead is None or ahead.step > step:
            return None
        self._ahead = None
        sampled = ahead.sampled.result()
        batch = as_answers_to(sampled, prompts.repeat(self.config.rollout.n), self._player.has_agents)
        if batch is None:
            notice(f"step {step} has other prompts than those that were sampled ahead, so it samples anew")
            return None
        if ahead.scores and _has_same_facts(sampled, batch):
            return batch, ahead.scores
        return batch, self._score(batch)

    def _informative_groups(self, prompts: Batch, step: int) -> Batch:
        """Make attempts of `data.gen_batch_size` prompts, until as many groups are kept as there are `prompts`."""
        wanted = len(prompts)
        groups = GroupFilter(self.config)
        kept: list[Batch] = []
        for attempts in range(1, groups.most_attempts + 1):
            draws = [prompts if attempts == 1 else self.rows.draw()]
            draws += [self.rows.draw() for _ in range(self._draws_an_attempt - 1)]
            seed_key = step if attempts == 1 else (step, attempts - 1)
            batch, scores = self._attempt(Batch.concatenate(draws), step, seed_key)
            kept += groups.kept_of(batch.join(scores))
            if len(kept) >= wanted:
                break
        groups.report_shortfall(step, len(kept), wanted, attempts)
        self.metrics |= {"train/num_gen_batches": attempts, "train/informative_ratio": groups.kept / groups.judged}
        return numbered(kept[:wanted])

    def _without_own_columns(self, prompts: Batch) -> Batch:
        """Drop the columns that the flow has added, since rows that are drawn in the place of these lack them."""
        drawn = self.rows.columns
        if added := prompts.without(*drawn).columns:
            notice(f"dynamic sampling draws further prompts, so it drops the flow's own columns {', '.join(added)}")
        return prompts.only(*drawn)

    def _generate(self, prompts: Batch, seed_key: object) -> Future[Batch]:
        return self._player.generate(prompts.repeat(self.config.rollout.n), training_sampling(self.config), seed_key)


def _has_same_facts(scored: Batch, requests: Batch) -> bool:
    """Say whether the flow has left alone what a reward reads of each row, such as its truth."""
    facts = {name: column for name, column in scored.columns.items() if isinstance(column, list)}
    return all(requests.get(name, column) == column for name, column in facts.items())
