"""Sampling as a flow calls it: prompts in, episodes out, and each one's weights held to the present step."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, ClassVar

import numpy as np
import torch

from megaflow.algorithms.failures import FailureBudget
from megaflow.batch import Batch
from megaflow.episode import Episode, Task, Trajectory, as_batch, ragged, tasks_in
from megaflow.errors import RunError
from megaflow.futures import gathered, then
from megaflow.inference.client import Sampler
from megaflow.roles.megatron import TrainedRole
from megaflow.sampling.messages import Request, Response, Sampling, seed_of


class Generation(Future[Batch]):
    """The future of a sampled batch. Its episodes can be read as they end."""

    def __init__(self, prompts: Batch) -> None:
        super().__init__()
        self.prompts = prompts
        self._arrivals: list[list[Episode]] = []
        self._changed = threading.Condition()

    def arrivals(self) -> Iterator[list[Episode]]:
        """Yield all episodes, a few at a time, in the order in which they end. Raises if the sampling fails."""
        for index in itertools.count():
            with self._changed:
                while index == len(self._arrivals) and not self.done():
                    self._changed.wait()
            if index == len(self._arrivals):
                self.result()
                return
            yield self._arrivals[index]

    def add(self, episodes: list[Episode]) -> None:
        with self._changed:
            self._arrivals.append(episodes)
            self._changed.notify_all()

    def end_with(self, work: Future[Batch]) -> None:
        try:
            self.set_result(work.result())
        except CancelledError:
            self.set_exception(RunError("the run ended before its responses were sampled"))
        except BaseException as error:
            self.set_exception(error)
        with self._changed:
            self._changed.notify_all()


class Player[Outcome](ABC):
    """Turns prompts into episodes, for training, validation and `megaflow generate` alike.

    The rollout itself plays single turns, and `Agents` play the config's agents. An `Outcome` is what either gets back
    for one task.
    """

    has_agents: ClassVar[bool] = False
    rollout: "Rollout"

    @property
    @abstractmethod
    def has_room(self) -> bool:
        """Say whether a group that begins now would be sampled at once."""

    @abstractmethod
    def begin(self, tasks: list[Task], sampling: Sampling, budget: FailureBudget) -> list[Future[Outcome]]:
        """Start each task. Cancelling a future gives its task up."""

    @abstractmethod
    def episodes(self, task: Task, outcome: Outcome) -> list[Episode]:
        """Return one episode, or one for each part that an agent has scored apart."""

    @abstractmethod
    def end(self, episodes: list[Episode], budget: FailureBudget) -> None:
        """Take note that the tasks of one `begin` have ended. Raises if too many have failed."""

    def generate(self, prompts: Batch, sampling: Sampling, seed_key: object, phase: str = "gen") -> Generation:
        """Sample an episode for each row, in the pool's next turn. No request is left open when that ends.

        Seeds follow from the row and the `seed_key`, such as a step. `sampling.max_tokens` is each episode's budget.
        """
        rollout = self.rollout
        prompts = self.with_seeds(prompts, seed_key)
        generation = Generation(prompts)
        step, least_version = rollout.step, rollout.least_version

        def generate() -> Batch:
            tasks = tasks_in(prompts)
            budget = FailureBudget(len(tasks))
            episodes = []
            for ended in rollout.as_finished(self.begin(tasks, sampling, budget)):
                arrived = [episode for number, outcome in ended for episode in self.episodes(tasks[number], outcome)]
                generation.add(arrived)
                episodes += arrived
            episodes.sort(key=lambda episode: episode.task.number)
            self.end(episodes, budget)
            rollout.require_weights(episodes, least_version, step)
            return self._as_batch(prompts, episodes, sampling).join(rollout.version_columns(episodes, by_token=False))

        rollout.serve(phase, generate).add_done_callback(generation.end_with)
        return generation

    def begin_group(self, prompts: Batch, sampling: Sampling, seed_key: object, budget: FailureBudget) -> Future[Batch]:
        """Sample as `generate` does, but whenever the engines run, and with the step of each token's weights."""
        prompts = self.with_seeds(prompts, seed_key)
        tasks = tasks_in(prompts)

        def finish(outcomes: list[Outcome]) -> Batch:
            episodes = list(itertools.chain.from_iterable(map(self.episodes, tasks, outcomes)))
            self.end(episodes, budget)
            versions = self.rollout.version_columns(episodes, by_token=True)
            return self._as_batch(prompts, episodes, sampling).join(versions)

        return then(gathered(self.begin(tasks, sampling, budget)), finish)

    def with_seeds(self, prompts: Batch, seed_key: object) -> Batch:
        samples = zip(prompts["row"].tolist(), prompts["sample"].tolist(), strict=True)
        run_seed = self.rollout.settings.seed
        return prompts.join(seed=torch.tensor([seed_of(run_seed, seed_key, *sample) for sample in samples]))

    def _as_batch(self, prompts: Batch, episodes: list[Episode], sampling: Sampling) -> Batch:
        # A greedy response comes with the log-probs of the unscaled logits.
        return as_batch(prompts, episodes, self.has_agents).at_temperature(sampling.temperature or 1)


class Rollout(Sampler, Player[Response]):
    """The sampler of a run. The engines number their weights' versions, and flows get the steps that made them."""

    _source: TrainedRole | None
    step = 0
    least_version = 0  # of the source's weights, with which this step may sample

    @property
    def rollout(self) -> "Rollout":  # type: ignore[override]
        return self

    @property
    def has_room(self) -> bool:
        return not self.generator.has_waiting

    def begin_step(self, step: int) -> None:
        self.step = step
        self.least_version = self._source.version if self._source else 0

    def begin(self, tasks: list[Task], sampling: Sampling, budget: FailureBudget) -> list[Future[Response]]:
        return self.request([Request(task.prompt, sampling, task.seed) for task in tasks], budget.responses)

    def episodes(self, task: Task, outcome: Response) -> list[Episode]:
        row = Trajectory(
            task.prompt,
            outcome.tokens,
            outcome.log_probs,
            outcome.token_versions(),
            cached_tokens=outcome.cached_tokens,
            routes=outcome.routes,
        )
        return [Episode(task, [row], outcome.is_truncated, id=task.number)]

    def end(self, episodes: list[Episode], budget: FailureBudget) -> None:
        self.past_lengths.record((episode.task.prompt, episode.tokens) for episode in episodes)

    def require_weights(self, episodes: list[Episode], least_version: int, step: int) -> None:
        """Raise if an episode was sampled by an older version than the step that asked for it had."""
        oldest = min((int(row.versions[0]) for episode in episodes for row in episode.rows), default=least_version)
        if self._source and oldest < least_version:
            raise RunError(
                f"step {step}: the engines have stale weights, without an update of step "
                f"{self._source.update_steps[oldest + 1]}. A flow has to call run.rollout.load_weights(run.actor) "
                "between a step's updates and the next sampling"
            )

    def version_columns(self, episodes: list[Episode], by_token: bool) -> Batch | None:
        """Return each row's `weights_version`, which is its oldest token's, and if asked its `token_versions`."""
        if self._source is None:
            return None
        steps = np.array(self._source.update_steps, np.int32)
        rows = [row.versions for episode in episodes for row in episode.rows]
        columns: dict[str, Any] = {"weights_version": torch.tensor([steps[row[0]] for row in rows], dtype=torch.long)}
        if by_token:
            columns["token_versions"] = ragged([steps[row] for row in rows], np.int32)
        return Batch(**columns)
