"""A reward function or a built-in scorer, in Ray workers that hold no devices and score episodes as they end."""

import hashlib
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from megaflow.algorithms.failures import FailureBudget
from megaflow.cluster.role import Deployment
from megaflow.episode import Episode
from megaflow.rewards.answers.markers import is_reasoning_tag, opened_reasoning
from megaflow.rewards.answers.scorers import scorer_of
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.peers.slime import ResponseTokens
from megaflow.rewards.service.pool import RewardPool
from megaflow.rewards.service.scoring import Asked, ManagerRow, Scoring, request_for
from megaflow.rewards.verdicts import Call, Verdict, WholeBatch
from megaflow.tracking.console import notice

_PROMPTS_LAST_TOKENS = 32  # in which a template may have opened the reasoning


class Rule:
    def __init__(self, function: RewardFunction, tokenizer: Any, deployment: Deployment) -> None:
        self.function = function
        self._tokenizer = tokenizer
        self._pools = deployment.pools
        self._pool = RewardPool(function, tokenizer, deployment.worker_settings.environment)
        self._scorings: WeakKeyDictionary[FailureBudget, Scoring] = WeakKeyDictionary()
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._untagged = {number for number, text in special.items() if not is_reasoning_tag(text)}
        self._has_special_tags = len(self._untagged) < len(special)

    @property
    def columns(self) -> list[str]:
        """Return the columns of a prompt that the rule reads."""
        names = ["origin", "data_source", "ground_truth", "extra_info"]
        if self.function.reads_conversation or self.function.manager_source:
            names.append("raw_prompt")
        if self.function.manager_source:
            names.append("columns")
        return names

    def close(self) -> None:
        """End the workers. Every run calls this, also one that failed."""
        self._pool.close()

    def score(
        self, arrivals: Iterable[list[Episode]], budget: FailureBudget, phase: str | None, is_whole: bool
    ) -> tuple[dict[int, Verdict], dict[int, str]]:
        """Return each episode's verdict and decoded transcript, by its id. Only the last wait counts in `phase`.

        `is_whole` says that no other call shares the budget.
        """
        if self.function.takes_whole_batch:
            arrivals = [sorted((each for some in arrivals for each in some), key=lambda each: each.task.number)]
        scoring = self._scorings.setdefault(budget, Scoring(self.function, self._pool, budget.responses))
        texts: dict[int, str] = {}
        waits = []
        for episodes in filter(None, arrivals):
            decoded = transcripts_of(episodes, self._tokenizer)
            texts |= zip((episode.id for episode in episodes), decoded, strict=True)
            origins = [episode.task.origin for episode in episodes]
            waits.append((episodes, scoring.submit(self._request(episodes, decoded), origins)))
        with self._pools.timed(phase) if phase else nullcontext():
            scored = [pair for episodes, wait in waits for pair in zip(episodes, wait(), strict=True)]
        if is_whole:  # agents may have scored most episodes themselves
            scoring.conclude(len(scored))
        for line in scoring.notices():
            notice(line)
        if self.function.overlong:
            for episode, verdict in scored:
                self.function.overlong.apply(verdict, episode.tokens)
        return {episode.id: verdict for episode, verdict in scored}, texts

    def _request(self, episodes: list[Episode], texts: list[str]) -> list[Call] | WholeBatch:
        if not (self.function.source or self.function.manager_source):
            texts = list(map(self._for_built_in_scorer, episodes, texts))
        calls: list[Call] = [
            (episode.task.data_source, text, episode.task.ground_truth, _extra_info(episode), self._seed(episode))
            for episode, text in zip(episodes, texts, strict=True)
        ]
        return request_for(self.function, calls, map(_manager_row, episodes), map(self._asked, episodes))

    def _for_built_in_scorer(self, episode: Episode, text: str) -> str:
        """Return the model's own words, with every tag that says where its reasoning is.

        Otherwise an answer could be found in what a tool has said, or in reasoning that the length limit cut off.
        """
        if episode.record:
            judges_whole_text = (self.function.config.scorer or scorer_of(episode.task.data_source)) == "exact_match"
            return episode.record["last_words"] if judges_whole_text else episode.record["own_words"]
        row = episode.rows[0]
        if self._has_special_tags:
            text = self._tokenizer.decode([token for token in row.response.tolist() if token not in self._untagged])
        return opened_reasoning(self._tokenizer.decode(row.prompt[-_PROMPTS_LAST_TOKENS:].tolist())) + text

    def _seed(self, episode: Episode) -> int:
        """Derive a call's seed from its sample's, so that no random number depends on the worker or on the order."""
        digest = hashlib.blake2b(f"{self.function.section} {episode.task.seed}".encode(), digest_size=7)
        return int.from_bytes(digest.digest())

    def _asked(self, episode: Episode) -> Asked:
        messages = episode.record["extra_info"]["messages"] if episode.record else None
        tokens = None
        if self.function.reads_tokens:
            tokens = ResponseTokens(episode.rows[0].prompt.tolist(), episode.transcript.tolist(), episode.is_truncated)
        return Asked(episode.task.raw_prompt, messages, tokens)


def transcripts_of(episodes: list[Episode], tokenizer: Any) -> list[str]:
    return [tokenizer.decode(episode.transcript.tolist(), skip_special_tokens=True) for episode in episodes]


def _extra_info(episode: Episode) -> Any:
    extra_info = episode.task.extra_info
    if episode.record and isinstance(extra_info, dict):
        extra_info = extra_info.copy()  # which keeps a struct's null fields
        extra_info.update(episode.record["extra_info"])
    return extra_info


def _manager_row(episode: Episode) -> ManagerRow:
    task = episode.task
    prompt = episode.rows[0].prompt.tolist()
    return ManagerRow(prompt, episode.transcript.tolist(), task.columns, task.raw_prompt, str(task.group))
