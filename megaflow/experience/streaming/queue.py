"""Start groups ahead of the steps, have each scored as it ends, and hand them out in batches.

All changes are made under one lock. Those that other threads cause are made by the queue's own thread, so that no
replica or agent waits for them.
"""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from megaflow.algorithms.failures import FailureBudget
from megaflow.batch import Batch
from megaflow.cluster.stopwatch import Stopwatch
from megaflow.episode import as_answers_to
from megaflow.errors import RunError
from megaflow.experience.agents import failed_episodes
from megaflow.experience.feed import training_sampling
from megaflow.experience.informative import GroupFilter
from megaflow.experience.rows import RowStream
from megaflow.experience.streaming.window import StalenessWindow
from megaflow.futures import finished
from megaflow.inference.generator import LOOK_EVERY_S
from megaflow.roles.actor_critic import Actor
from megaflow.roles.rollout import Player
from megaflow.scoring.scorer import Scorer


@dataclass(eq=False)
class PromptGroup:
    """One prompt, and its `rollout.n` responses or episodes once they are there."""

    prompt: Batch
    budget: FailureBudget
    sampling: Future[Batch] | None = None  # while it is in flight
    sampled: Batch | None = None
    scores: Batch | None = None


class GroupQueue:
    def __init__(self, rows: RowStream, actor: Actor, player: Player, scorer: Scorer | None) -> None:
        """Make the queue for the actor's present step and those after it. Without a `scorer`, groups come unscored."""
        config = self._config = actor.config
        assert config.trainer.total_training_steps
        self.counts = dict.fromkeys(("dropped_groups", "failed_episodes", "judged_groups", "kept_groups"), 0)
        self.filter = GroupFilter(config) if config.algorithm.filter_groups.enable else None
        self.held_up = Stopwatch()  # by the bound, with a whole batch finished
        self._rows = rows
        self._actor = actor
        self._player = player
        self._rollout = player.rollout
        self._scorer = scorer
        self._first_step = actor.step
        self._window: StalenessWindow[PromptGroup] = StalenessWindow(
            config.data.train_batch_size,
            config.trainer.total_training_steps,
            actor.step,
            config.algorithm.slow_groups == "drop",
        )
        self._admissions = itertools.count()
        self._changed = threading.Condition()
        self._events = ThreadPoolExecutor(1, "groups")
        self._failure: BaseException | None = None

    def sizes(self) -> tuple[int, int]:
        """Return how many groups are finished, and how many are still being sampled or scored."""
        with self._changed:
            return self._window.finished_count, len(self._window) - self._window.finished_count

    def sampled_groups(self) -> list[Batch]:
        with self._changed:
            return [group.sampled for group in self._window if group.sampled]

    def readmit(self, groups: list[Batch]) -> int:
        """Take in the groups that a checkpoint has kept, and return how many fit. The others' prompts come up anew."""
        has_agents = self._player.has_agents
        with self._changed:
            for saved in sorted(groups, key=_oldest_version):
                row = int(saved["row"][0])
                last_step = self._actor.last_step_for(_oldest_version(saved))
                prompt = self._rows.untrained(row)
                sampled = prompt and as_answers_to(saved, prompt.repeat(self._config.rollout.n), has_agents)
                if sampled and self._window.has_room(last_step):
                    group, _ = self._new_group(self._rows.begin_row(row), last_step)
                    self._follow(group, finished(sampled))
            return len(self._window)

    def wake(self) -> None:
        """Look for room, which a weight sync may have made."""
        self._post(lambda: None)

    def wait_for_batch(self) -> list[PromptGroup]:
        """Return the groups that the next step can take. They stay here until `take`.

        If dynamic sampling has yet to judge some of them, return all groups that await their scores instead.
        """
        with self._changed:
            while True:
                if self._failure:
                    raise self._failure
                self._admit()
                is_all_finished = self._window.finished_count == len(self._window)
                batch = self._window.next_batch() or (self._all_that_is_left() if is_all_finished else None)
                if batch is not None:
                    if not self.filter or all(group.scores is not None for group in batch):
                        return batch
                    # Each round of scoring may take the engines' devices, so it waits for a batch's worth.
                    unscored = [group for group in self._window if group.sampled and group.scores is None]
                    if is_all_finished or len(unscored) >= self._config.data.train_batch_size:
                        return unscored
                self._rollout.generator.require_a_replica()
                if batch is None and self._window.finished_count >= self._config.data.train_batch_size:
                    self.held_up.start()
                self._changed.wait(LOOK_EVERY_S)
                self.held_up.stop()

    def judge(self, group: PromptGroup, scores: Batch) -> None:
        """Give a group its scores. Under dynamic sampling, it may then make way for another prompt."""
        assert group.sampled is not None
        with self._changed:
            group.scores = scores
            if self.filter and not self.filter.keeps(scores):
                self._rows.observe(group.sampled, scores)
                self._window.remove(group)
                self._rows.end_row(group.prompt)

    def take(self, batch: list[PromptGroup]) -> None:
        with self._changed:
            expired = self._window.take(batch)
            for group in *batch, *expired:
                self._rows.end_row(group.prompt)
            for group in expired:
                self._stop(group)
            self.counts["dropped_groups"] += len(expired)
            if self.filter:
                self.counts["judged_groups"] += self.filter.judged
                self.counts["kept_groups"] += self.filter.kept
                self.filter.begin_step()
        self.wake()

    def close(self) -> None:
        """Give up all that is in flight."""
        with self._changed:
            self._failure = self._failure or RunError("the run ended before its responses were sampled")
            for group in self._window:
                self._stop(group)
            self._changed.notify_all()
        self._events.shutdown(cancel_futures=True)

    def _admit(self) -> None:
        sampling = training_sampling(self._config)
        last_step = self._actor.last_step_for(self._actor.update_steps[self._rollout.served_version])
        is_spent = self.filter and self.filter.is_spent
        while not is_spent and self._sampler_has_room() and self._window.has_room(last_step):
            group, number = self._new_group(self._rows.begin_row(), last_step)
            seed_key = "group", self._first_step, number
            requests = group.prompt.repeat(self._config.rollout.n)
            self._follow(group, self._player.begin_group(requests, sampling, seed_key, group.budget))

    def _sampler_has_room(self) -> bool:
        """Say whether to begin a group. One that had to wait for room would use up its time without being sampled."""
        return self._player.has_room or self._window.finished_count == len(self._window)

    def _new_group(self, prompt: Batch, last_step: int) -> tuple[PromptGroup, int]:
        number = next(self._admissions)
        batch_size = self._config.data.train_batch_size
        if number % batch_size == 0:
            self._budget = FailureBudget(batch_size * self._config.rollout.n)
        group = PromptGroup(prompt, self._budget)
        self._window.admit(group, last_step)
        return group, number

    def _follow(self, group: PromptGroup, sampling: Future[Batch]) -> None:
        group.sampling = sampling
        sampling.add_done_callback(partial(self._post, self._on_sampled, group))

    def _stop(self, group: PromptGroup) -> None:
        if group.sampling:
            group.sampling.cancel()
            group.sampling = None

    def _on_sampled(self, group: PromptGroup, sampling: Future[Batch]) -> None:
        if group not in self._window:
            return
        self._stop(group)
        group.sampled = sampling.result()
        if self._player.has_agents:
            self.counts["failed_episodes"] += failed_episodes(group.sampled, self._config.rollout.n)
        if not group.sampled:  # all of its episodes have failed
            self._on_scored(group, finished(Batch()))
        elif self._scorer:
            scores = self._scorer.unranked(group.sampled, group.budget)
            scores.add_done_callback(partial(self._post, self._on_scored, group))
        else:
            self._finish(group)

    def _on_scored(self, group: PromptGroup, scores: Future[Batch]) -> None:
        if group in self._window:
            self._finish(group)
            self.judge(group, scores.result())

    def _finish(self, group: PromptGroup) -> None:
        oldest = _oldest_version(group.sampled) if group.sampled else 0
        self._window.finish(group, self._actor.last_step_for(oldest))

    def _all_that_is_left(self) -> list[PromptGroup]:
        """Return less than a batch, when nothing is in flight and nothing more can be admitted."""
        if self.filter and self.filter.is_spent:
            return list(self._window)
        raise RunError(
            f"step {self._actor.step}: the engines have stale weights, older than algorithm.max_staleness allows. "
            "A flow has to call run.rollout.load_weights(run.actor) after a step's updates"
        )

    def _post(self, event: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # the queue is closed
            self._events.submit(self._handle, partial(event, *arguments))

    def _handle(self, event: Callable[[], None]) -> None:
        with self._changed:
            try:
                if not self._failure:
                    event()
                    self._admit()
            except BaseException as error:
                self._failure = error
            self._changed.notify_all()


def _oldest_version(sampled: Batch) -> int:
    return int(sampled["weights_version"].min())
