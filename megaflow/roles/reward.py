"""The reward role: a pool of Ray workers that hold no devices, and score responses as they finish."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch

from megaflow.algorithms.failures import FAILURE
from megaflow.batch import Batch, Ragged
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.peers.slime import ResponseTokens
from megaflow.rewards.pool import RewardPool
from megaflow.rewards.requests import Asked, ManagerRow, request_for
from megaflow.rewards.scorers import scorer_of
from megaflow.rewards.scoring import Cohort, Scoring
from megaflow.rewards.tagged import TaggedResponses
from megaflow.rewards.verdicts import TOKEN_SCORES, Call, Verdict
from megaflow.roles.generation import Generation
from megaflow.roles.role import Deployment
from megaflow.tracking.console import notice

_MOST_THREADS = 1024  # each waits for one batch or group, and they are made only as needed


class Reward:
    def __init__(self, function: RewardFunction, tokenizer: Any, deployment: Deployment) -> None:
        self._function = function
        self._tokenizer = tokenizer
        is_built_in = not (function.source or function.manager_source)
        self._tagged = TaggedResponses(tokenizer) if is_built_in else None
        self._pools = deployment.pools
        self._pool = RewardPool(function, tokenizer, deployment.worker_settings.environment)
        self._threads = ThreadPoolExecutor(_MOST_THREADS, function.section)
        self._cohorts: WeakKeyDictionary[Cohort, Scoring] = WeakKeyDictionary()

    @property
    def scores_groups(self) -> bool:
        """Say whether a group can be scored by itself, as soon as it has finished."""
        return not self._function.takes_whole_batch

    def close(self) -> None:
        """End the workers. Every run calls this, also one that failed."""
        self._pool.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def score(self, source: Batch | Future[Batch], phase: str | None = None) -> Future[Batch]:
        """Return each response's `score`, `text` and `verdict`, and `token_scores` if a manager gives them."""
        return self._threads.submit(self._score, source, phase or self._function.section)

    def score_group(self, group: Batch, cohort: Cohort) -> Future[Batch]:
        """Score as `score` does, but count failures with those of the rest of the cohort."""
        scoring = self._cohorts.setdefault(cohort, Scoring(self._function, self._pool, cohort.responses))
        return self._threads.submit(self._score, group, None, scoring)

    def _score(self, source: Batch | Future[Batch], phase: str | None, scoring: Scoring | None = None) -> Batch:
        pieces: Iterable[tuple[list[int], Batch]]
        if isinstance(source, Generation) and not self._function.takes_whole_batch:
            prompts = source.prompts
            pieces = source.arrivals()
        else:
            prompts = source.result() if isinstance(source, Future) else source
            pieces = [(list(range(len(prompts))), prompts)] if len(prompts) else []
        scoring = scoring or Scoring(self._function, self._pool, len(prompts))
        seeds = self._seeds(prompts)
        texts = [""] * len(prompts)
        waits = []
        for rows, piece in pieces:
            decoded = self._tokenizer.batch_decode(piece["responses"].tolist(), skip_special_tokens=True)
            for row, text in zip(rows, decoded, strict=True):
                texts[row] = text
            scored = decoded
            if self._tagged:  # a built-in scorer must not find its answer in what a tool has said
                scored = self._models_words(piece) if "own_words" in piece else self._tagged.texts(piece, decoded)
            calls: list[Call] = [
                (prompts["data_source"][r], text, prompts["ground_truth"][r], prompts["extra_info"][r], seeds[r])
                for r, text in zip(rows, scored, strict=True)
            ]
            asked = _asked(prompts, rows, _tokens(piece) if self._function.reads_tokens else [None] * len(rows))
            request = request_for(self._function, calls, _manager_rows(piece), asked)
            waits.append((rows, scoring.submit(request, [prompts["origin"][row] for row in rows])))
        with self._pools.timed(phase) if phase else nullcontext():  # only what generation does not hide
            found = {row: verdict for rows, wait in waits for row, verdict in zip(rows, wait(), strict=True)}
        for line in scoring.notices():
            notice(line)
        batch = source.result() if isinstance(source, Future) else source
        return self._columns(batch, [found[row] for row in range(len(batch))]).join(text=texts)

    def _models_words(self, episodes: Batch) -> list[str]:
        """Return all of each episode's turns, or only the last for the scorer that judges a whole text."""
        columns = episodes["data_source"], episodes["own_words"], episodes["last_words"]
        return [
            last if (self._function.config.scorer or scorer_of(source)) == "exact_match" else words
            for source, words, last in zip(*columns, strict=True)
        ]

    def _seeds(self, batch: Batch) -> list[int]:
        """Derive each call's seed from its sample's, so that no random number depends on the worker or on the order."""
        samples = batch["seed"].tolist() if "seed" in batch else range(len(batch))
        digests = (hashlib.blake2b(f"{self._function.section} {seed}".encode(), digest_size=7) for seed in samples)
        return [int.from_bytes(digest.digest()) for digest in digests]

    def _columns(self, batch: Batch, verdicts: list[Verdict]) -> Batch:
        truncated_score = self._function.config.truncated_score
        lengths = batch["responses"].lengths
        is_of_episodes = "episode_tokens" in batch
        spent = batch["episode_tokens"] if is_of_episodes else lengths  # of data.max_response_length
        by_token = [verdict.pop(TOKEN_SCORES, None) for verdict in verdicts]
        has_accuracy = any("acc" in verdict for verdict in verdicts)
        for row, verdict in enumerate(verdicts):
            if self._function.overlong:
                self._function.overlong.apply(verdict, spent[row])
            is_cut_off = truncated_score is not None and bool(batch["truncated"][row])
            if is_cut_off:
                verdict["score"] = truncated_score
                by_token[row] = None
                if "pred" in verdict:
                    verdict["pred"] = None
            if has_accuracy and (is_cut_off or FAILURE in verdict):  # neither is a right answer
                verdict["acc"] = 0.0
        scores = [verdict["score"] for verdict in verdicts]
        columns = Batch(score=torch.tensor(scores, dtype=torch.float32), verdict=verdicts)
        if not any(by_token):
            return columns
        earlier = [(given or [0.0] * length)[:-1] for given, length in zip(by_token, lengths, strict=True)]
        rows = [[*tokens, score - sum(tokens)] for tokens, score in zip(earlier, scores, strict=True)]
        return columns.join(token_scores=Ragged.of(rows, torch.float32))


def _asked(batch: Batch, rows: list[int], tokens: Iterable[ResponseTokens | None]) -> Iterator[Asked]:
    for row, own_tokens in zip(rows, tokens, strict=True):
        messages = batch["episode_record"][row]["extra_info"]["messages"] if "episode_record" in batch else None
        yield Asked(batch["raw_prompt"][row], messages, own_tokens)


def _tokens(batch: Batch) -> Iterator[ResponseTokens]:
    return map(ResponseTokens, *(batch[name].tolist() for name in ("prompts", "responses", "truncated")))


def _manager_rows(batch: Batch) -> Iterator[ManagerRow]:
    groups = batch["group"].tolist() if "group" in batch else range(len(batch))
    columns = batch["prompts"].tolist(), batch["responses"].tolist(), batch["columns"], batch["raw_prompt"]
    yield from map(ManagerRow, *columns, map(str, groups))
