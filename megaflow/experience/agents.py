"""Agents as a run samples with them: rows go in, and the rows of their episodes come back.

- An episode that fails is not played again, since its tools may have had effects. If the model cannot have caused the
  failure, it has no rows.
- When a batch is done, no request of it is open, so the weights may change.
"""

import itertools
import threading
from collections import Counter
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from megaflow.agents.loops import AgentSetup
from megaflow.agents.messages import GIVEN_UP, Assignment, FailedEpisode, FinishedEpisode, Outcome
from megaflow.agents.task import AgentTask
from megaflow.algorithms.failures import AGENT, FailureBudget
from megaflow.batch import Batch
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.data.read.columns import as_turns
from megaflow.episode import Episode, Task, agent_episodes
from megaflow.errors import RunError
from megaflow.experience.agent_pool import AgentPool
from megaflow.roles.rollout import Player, Rollout
from megaflow.sampling.messages import Sampling, seed_of
from megaflow.tracking.console import notice

_FEWEST_JUDGED_CALLS = 8  # one failed call of one says little about a tool
_BLAME = "Where the model is at fault, raise megaflow.errors.PolicyError, which never stops a run"


class EpisodeFailures:
    """The failures among one batch's episodes, which may end in any order."""

    def __init__(self, keys: RolloutConfig, episodes: int, log: Path) -> None:
        self._share = keys.agent.max_failure_share
        self._episodes = episodes
        self._log = log
        self._count = 0
        self._firsts: dict[bool, str] = {}  # by whether the episode is left out

    def add(self, outcome: Outcome, origin: str) -> None:
        if not outcome.reason or outcome.reason == GIVEN_UP:
            return
        self._count += 1
        is_left_out = isinstance(outcome, FailedEpisode)
        if is_left_out not in self._firsts:
            first = self._firsts[is_left_out] = f"{origin}:\n{outcome.reason}"
            fate = "is left out" if is_left_out else "ranks last"
            notice(f"an episode failed, and {fate}. All are in logs such as {self._log}. It was of {first}")

    @property
    def are_too_many(self) -> bool:
        return self._count == self._episodes > 0 or self._count > self._share * self._episodes

    def require_few(self) -> None:
        if not self.are_too_many:
            return
        limit = "" if self._count == self._episodes else f", over rollout.agent.max_failure_share={self._share:g}"
        advice = f" {_BLAME}." if False in self._firsts else ""
        raise RunError(
            f"{self._count} of {self._episodes} episodes failed{limit}.{advice} All are in logs such as {self._log}. "
            f"The first was of {next(iter(self._firsts.values()))}"
        )


class ToolFailures:
    """Each tool's failed calls. A tool is judged once a batch's worth of episodes has made enough calls of it."""

    def __init__(self, keys: RolloutConfig, log: Path) -> None:
        self._share = keys.multi_turn.max_tool_failure_share
        self._log = log
        self._lock = threading.Lock()
        self._episodes = 0
        self._calls: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._latest: dict[str, str] = {}

    def add(self, episode: FinishedEpisode, origin: str) -> None:
        with self._lock:
            for name, failure in episode.tool_runs:
                self._calls[name] += 1
                if failure is None:
                    continue
                self._failures[name] += 1
                if name not in self._latest:
                    notice(f"the tool {name} failed in an episode of {origin}, and the model was told so:\n{failure}")
                self._latest[name] = failure

    def require_few(self, ended: int, batch_size: int) -> None:
        """Take note that so many more episodes have `ended`, and judge the tools if that makes up a batch."""
        with self._lock:
            self._episodes += ended
            if self._episodes < batch_size:
                return
            self._episodes = 0
            for name in [name for name, calls in self._calls.items() if calls >= _FEWEST_JUDGED_CALLS]:
                calls = self._calls.pop(name)
                failures = self._failures.pop(name, 0)
                if failures > self._share * calls:
                    raise RunError(
                        f"the tool {name} failed in {failures} of {calls} calls, over "
                        f"rollout.multi_turn.max_tool_failure_share={self._share:g}. {_BLAME}; for a tool that you "
                        "cannot change, raise that share. "
                        f"All are in logs such as {self._log}. The latest was:\n{self._latest[name]}"
                    )


def failed_episodes(played: Batch, asked: int) -> int:
    """Count the episodes that were left out, and those whose agent failed and that rank last."""
    records = [record for record in played.by_episode()["episode_record"] if not record.get("part")]
    return asked - len(records) + sum(record["failure"] == AGENT for record in records)


class Agents(Player[Outcome]):
    """Plays each task with the config's agents, in a pool of workers."""

    has_agents = True

    def __init__(self, setup: AgentSetup, rollout: Rollout) -> None:
        self.rollout = rollout
        self.pool = AgentPool(setup, rollout)
        self._keys = setup.config.rollout
        self._noticed: set[str] = set()
        self._failures: WeakKeyDictionary[FailureBudget, EpisodeFailures] = WeakKeyDictionary()
        self._tool_failures = ToolFailures(self._keys, self.pool.first_log)

    @property
    def has_room(self) -> bool:
        return self.pool.open_episodes < self._keys.agent.max_concurrent

    def close(self) -> None:
        """End the workers, and with them the endpoint. Every run calls this, also one that failed."""
        self.pool.close()

    def with_seeds(self, prompts: Batch, seed_key: object) -> Batch:
        """Add the seed of each prompt's environment. Rows that are played again, as for ReMax, keep theirs."""
        prompts.only("raw_prompt", "data_source", "ground_truth", "extra_info", "columns")  # which a flow must keep
        seeds = [seed_of(self.rollout.settings.seed, seed_key, row) % 2**31 for row in prompts["row"].tolist()]
        task_seeds = prompts.get("task_seed", torch.tensor(seeds, dtype=torch.long))
        return super().with_seeds(prompts, seed_key).join(task_seed=task_seeds)

    def begin(self, tasks: list[Task], sampling: Sampling, budget: FailureBudget) -> list[Future[Outcome]]:
        failures = self._failures.setdefault(budget, EpisodeFailures(self._keys, budget.responses, self.pool.first_log))
        groups = itertools.groupby(tasks, lambda task: task.group)
        futures = self.pool.play(
            [[_assignment(task, sampling) for task in group] for _, group in groups], budget.responses
        )

        def count_failures(task: Task, future: Future[Outcome]) -> None:
            if future.cancelled() or future.exception():
                return
            were_too_many = failures.are_too_many
            failures.add(future.result(), task.origin)
            if failures.are_too_many and not were_too_many:
                self.pool.give_up(futures)

        for task, future in zip(tasks, futures, strict=True):
            future.add_done_callback(partial(count_failures, task))
        return futures

    def episodes(self, task: Task, outcome: Outcome) -> list[Episode]:
        if not isinstance(outcome, FinishedEpisode):
            return [Episode(task, [])]
        self._tool_failures.add(outcome, task.origin)
        for note in sorted(outcome.notes - self._noticed):
            self._noticed.add(note)
            notice(note)
        return agent_episodes(task, outcome.rows, outcome.is_truncated, outcome.record)

    def end(self, episodes: list[Episode], budget: FailureBudget) -> None:
        self._failures[budget].require_few()
        self._tool_failures.require_few(sum(not episode.part for episode in episodes), budget.responses)


def _assignment(task: Task, sampling: Sampling) -> Assignment:
    for_agent = AgentTask(
        messages=[dict(message) for message in as_turns(task.raw_prompt, "user")],
        ground_truth=task.ground_truth,
        extra_info=task.extra_info,
        data_source=task.data_source,
        row=task.columns,
        seed=task.task_seed,
    )
    return Assignment(task.number, for_agent, task.prompt, sampling, task.seed)
