"""Agents as a run samples with them: rows go in, and the rows of their episodes come back.

- An episode that fails is not played again, since its tools may have had effects. If the model cannot have caused the
  failure, it has no rows.
- When a batch is done, no request of it is open, so the weights may change.
"""

import queue
from concurrent.futures import Future
from weakref import WeakKeyDictionary

from megaflow.agents.loops import AgentSetup
from megaflow.agents.messages import FinishedEpisode
from megaflow.batch import Batch
from megaflow.engines.sglang.settings import Sampling
from megaflow.experience.agent_failures import EpisodeFailures, ToolFailures
from megaflow.experience.agent_pool import AgentPool, Outcome
from megaflow.experience.episode_rows import assignments_of, rows_of, with_task_seeds
from megaflow.rewards.scoring import Cohort
from megaflow.roles.futures import gathered, then
from megaflow.roles.generation import LOOK_EVERY_S
from megaflow.roles.rollout import Rollout
from megaflow.tracking.console import notice


class Agents:
    """Plays an episode for each row. It takes the place of the rollout wherever a run samples."""

    def __init__(self, setup: AgentSetup, rollout: Rollout) -> None:
        self._setup = setup
        self._rollout = rollout
        self._keys = setup.config.rollout.agent
        self._noticed: set[str] = set()
        self._failures: WeakKeyDictionary[Cohort, EpisodeFailures] = WeakKeyDictionary()
        self.pool = AgentPool(setup, rollout)
        self._tool_failures = ToolFailures(setup.config.rollout, self.pool.first_log)
        self._has_tokenizer = rollout.use_tokenizer(setup.tokenizer)

    @property
    def has_room(self) -> bool:
        """Say whether a group that begins now would be played at once."""
        return self.pool.open_episodes < self._keys.max_concurrent

    def wait_until_up(self) -> None:
        self._has_tokenizer.result()
        self.pool.wait_until_up()

    def close(self) -> None:
        """End the workers, and with them the endpoint. Every run calls this, also one that failed."""
        self.pool.close()

    def generate(self, batch: Batch, sampling: Sampling, occasion: object, phase: str = "gen") -> Future[Batch]:
        """Return the rows of each episode that is not left out. `sampling.max_tokens` is an episode's budget."""
        batch = self._with_seeds(batch, occasion)
        assignments = assignments_of(batch, sampling)
        version_columns = self._rollout.version_check()

        def play() -> Batch:
            groups = [[assignments[row] for row in rows] for rows in batch.rows_by("row")]
            futures = self.pool.play(groups, len(batch))
            try:
                finished = self._wait_for(batch, futures)
            finally:
                for future in futures:
                    future.cancel()
            versions = [int(row.versions.min()) for episode in finished for row in episode.rows]
            return rows_of(batch, finished).join(version_columns(versions))

        return self._rollout.serve(phase, play)

    def begin_group(self, group: Batch, sampling: Sampling, occasion: object, cohort: Cohort) -> Future[Batch]:
        """Play as `generate` does, but whenever the engines run, and with the step of each token's weights."""
        group = self._with_seeds(group, occasion)
        failures = self._failures.setdefault(cohort, self._new_failures(cohort.responses))

        def rows(outcomes: list[Outcome]) -> Batch:
            for outcome in outcomes:
                self._take_note(outcome, group, failures)
            failures.require_few()
            self._tool_failures.require_few(len(outcomes), cohort.responses)
            finished = _finished(outcomes)
            versions = [row.versions for episode in finished for row in episode.rows]
            return rows_of(group, finished).join(self._rollout.token_version_columns(versions))

        return then(gathered(self.pool.play([assignments_of(group, sampling)], cohort.responses)), rows)

    def _with_seeds(self, batch: Batch, occasion: object) -> Batch:
        return with_task_seeds(self._rollout.with_seeds(batch, occasion), self._rollout.settings.seed, occasion)

    def _wait_for(self, batch: Batch, futures: list[Future[Outcome]]) -> list[FinishedEpisode]:
        """Wait for a batch's episodes. As soon as too many have failed, the others are given up."""
        ended: queue.SimpleQueue[Future[Outcome]] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(ended.put)
        outcomes: list[Outcome] = []
        failures = self._new_failures(len(batch))
        is_giving_up = False
        while len(outcomes) < len(futures):
            try:
                outcome = ended.get(timeout=LOOK_EVERY_S).result()
            except queue.Empty:
                self._rollout.generator.require_a_replica()
                continue
            outcomes.append(outcome)
            self._take_note(outcome, batch, failures)
            if failures.are_too_many and not is_giving_up:
                is_giving_up = True
                self.pool.give_up(futures)
        failures.require_few()
        self._tool_failures.require_few(len(batch), len(batch))
        return _finished(outcomes)

    def _new_failures(self, episodes: int) -> EpisodeFailures:
        return EpisodeFailures(self._setup.config.rollout, episodes, self.pool.first_log)

    def _take_note(self, outcome: Outcome, batch: Batch, failures: EpisodeFailures) -> None:
        origin = batch["origin"][outcome.number]
        failures.add(outcome, origin)
        if isinstance(outcome, FinishedEpisode):
            self._tool_failures.add(outcome, origin)
            for note in sorted(outcome.notes - self._noticed):
                self._noticed.add(note)
                notice(note)


def _finished(outcomes: list[Outcome]) -> list[FinishedEpisode]:
    finished = [outcome for outcome in outcomes if isinstance(outcome, FinishedEpisode)]
    return sorted(finished, key=lambda episode: episode.number)
