"""Measure the gap between the sampler's log-probs and the trainer's, when a batch is not all of the present weights."""

import math
import time
from concurrent.futures import Future, wait

import torch

from megaflow.batch import Batch, Ragged
from megaflow.config.schema.rollout import KEEP_CACHE
from megaflow.engines.sglang.messages import Request
from megaflow.engines.sglang.settings import Sampling
from megaflow.roles.actor_critic import Actor
from megaflow.roles.generation import LOOK_EVERY_S, response_columns
from megaflow.roles.role import Metrics, when_done
from megaflow.roles.rollout import Rollout

_CHECKED_SHARE = 1 / 16  # of the rows
_CHECKED_TOKENS = 32
_MOST_ROWS = 64  # beside requests in flight
_PATIENCE_S = 5  # for busy engines to find room
_MOST_MISSES = 3  # steps in a row


def gap_on_rescored_tokens(batch: Batch, actor: Actor, rollout: Rollout) -> Future[Metrics]:
    """Have both sides score the beginnings of a few responses with their present weights, to show that they agree."""
    few = _beginnings(batch.select(range(_checked_rows(batch))))
    by_rollout = rollout.log_probs(few)
    by_actor = actor.log_probs_for_gap(few)
    return when_done(lambda *columns: actor.gap_of(few.join(*columns)), by_rollout, by_actor)


class StreamingGapCheck:
    """It compares on tokens that the present weights have sampled. With too few of them, both sides score some anew."""

    def __init__(self, actor: Actor, rollout: Rollout) -> None:
        self._actor = actor
        self._rollout = rollout
        self._misses = 0

    def measure(self, batch: Batch) -> Future[Metrics]:
        is_fresh = self._fresh_tokens(batch)
        rows = is_fresh.sum().argsort(descending=True, stable=True)[: min(_checked_rows(batch), _MOST_ROWS)].tolist()
        few = batch.only("prompts", "responses", "rollout_log_probs").join(response_mask=is_fresh).select(rows)
        beginnings = _beginnings(few)
        # The limit is on a mean, which a handful of tokens could pass by rounding alone.
        if 2 * few["response_mask"].values.sum() >= len(beginnings["responses"].values):
            self._misses = 0
            return when_done(lambda own: self._actor.gap_of(few.join(own)), self._actor.log_probs_for_gap(few))
        by_rollout = self._rollout.serve("gen", lambda: self._scored_by_the_engines(beginnings))

        def gap(engines: Batch | None, own: Batch) -> Metrics:
            return self._actor.gap_of(beginnings.join(engines, own)) if engines else {}

        return when_done(gap, by_rollout, self._actor.log_probs_for_gap(beginnings))

    def _fresh_tokens(self, batch: Batch) -> Ragged:
        mask: Ragged = batch["response_mask"]
        newest = self._actor.update_steps[-1]
        # A version is named for its step, which is not enough where a step updates more than once.
        is_ambiguous = self._actor.update_steps[-2:] == [newest, newest]
        if is_ambiguous or self._actor.config.rollout.at_sync == KEEP_CACHE:
            return mask.like(torch.zeros_like(mask.values))
        return mask.like(mask.values & (batch["token_versions"].values == newest))

    def _scored_by_the_engines(self, rows: Batch) -> Batch | None:
        """Return their log-probs, or None if they are too busy. The sync waits for this, so it seldom insists."""
        generator = self._rollout.generator
        pairs = zip(rows["prompts"].rows(), rows["responses"].rows(), strict=True)
        futures = generator.submit([[Request(torch.cat(pair).numpy(), Sampling(0), 0, len(pair[1]))] for pair in pairs])
        end = time.monotonic() + (_PATIENCE_S if self._misses < _MOST_MISSES else math.inf)
        while wait(futures, LOOK_EVERY_S).not_done:
            if time.monotonic() > end or not generator.serving:
                self._misses += 1
                for future in futures:
                    future.cancel()
                return None
        self._misses = 0
        return response_columns([future.result() for future in futures]).only("rollout_log_probs")


def _checked_rows(batch: Batch) -> int:
    return max(int(len(batch) * _CHECKED_SHARE), 1)


def _beginnings(rows: Batch) -> Batch:
    tokens = Ragged.of([response[:_CHECKED_TOKENS] for response in rows["responses"].tolist()])
    return rows.only("prompts").join(responses=tokens, response_mask=tokens.like(tokens.values >= 0))
