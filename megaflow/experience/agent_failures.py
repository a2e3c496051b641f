"""Watch the failures of episodes and of tools: tell of each kind at once, and stop the run when there are too many."""

import threading
from collections import Counter
from pathlib import Path

from megaflow.agents.messages import GIVEN_UP, FailedEpisode, FinishedEpisode
from megaflow.algorithms.failures import AGENT
from megaflow.batch import Batch
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.errors import RunError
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

    def add(self, outcome: FinishedEpisode | FailedEpisode, origin: str) -> None:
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
    records = [record for record in played.by_episode()["episode_record"] if "part" not in record]
    return asked - len(records) + sum(record.get("failure") == AGENT for record in records)
