"""Measure the gap between the sampler's log-probs and the trainer's, on weights that both sides have."""

import math
from concurrent.futures import Future

import torch

from megaflow.batch import TEMPERATURE, Batch, Ragged
from megaflow.cluster.role import Metrics
from megaflow.config.schema.rollout import KEEP_CACHE
from megaflow.futures import finished, when_done
from megaflow.roles.actor_critic import Actor
from megaflow.roles.rollout import Rollout

_CHECKED_SHARE = 1 / 16  # of the rows
_CHECKED_TOKENS = 32
_MOST_ROWS = 64  # beside requests in flight
_PATIENCE_S = 5  # for busy engines to find room
_MOST_MISSES = 3  # steps in a row


class GapCheck:
    """It takes the cheapest comparison that a batch allows.

    1. On policy, and on saved rollouts of the present weights, the actor compares in a pass that it makes anyway.
    2. Otherwise the actor scores a few rows, on those tokens that the present weights have sampled.
    3. With too few such tokens, both sides score the beginnings of a few responses anew.
    """

    def __init__(self, actor: Actor, rollout: Rollout | None) -> None:
        self._actor = actor
        self._rollout = rollout
        self._misses = 0

    def measure(self, batch: Batch) -> Future[Metrics]:
        actor = self._actor
        if self._rollout is None:
            is_fresh = batch["weights_version"] >= actor.update_steps[-1]
            if is_fresh.any():
                actor.expect_log_probs(batch if is_fresh.all() else batch.where(is_fresh))
        elif self._rollout.is_up_to_date:
            if actor.config.algorithm.allowed_staleness:
                return self._on_a_few_rows(batch)
            actor.expect_log_probs(batch)
        return finished({})

    def _on_a_few_rows(self, batch: Batch) -> Future[Metrics]:
        actor = self._actor
        is_fresh = self._fresh_tokens(batch)
        count = min(max(int(len(batch) * _CHECKED_SHARE), 1), _MOST_ROWS)
        rows = is_fresh.sum().argsort(descending=True, stable=True)[:count].tolist()
        few = batch.only("prompts", "responses", "rollout_log_probs", TEMPERATURE).join(response_mask=is_fresh)
        few = few.select(rows)
        beginnings = _beginnings(few)
        # The limit is on a mean, which a handful of tokens could pass by rounding alone.
        if 2 * few["response_mask"].values.sum() >= len(beginnings["responses"].values):
            self._misses = 0
            return when_done(lambda own: actor.gap_of(few.join(own)), actor.log_probs_for_gap(few))

        def gap(by_engines: Batch, own: Batch) -> Metrics:
            if not by_engines:
                self._misses += 1
                return {}
            self._misses = 0
            return actor.gap_of(beginnings.join(by_engines, own))

        return when_done(gap, self._scored_by_the_engines(beginnings), actor.log_probs_for_gap(beginnings))

    def _fresh_tokens(self, batch: Batch) -> Ragged:
        mask: Ragged = batch["response_mask"]
        newest = self._actor.update_steps[-1]
        # A version is named for its step, which is not enough where a step updates more than once.
        is_ambiguous = self._actor.update_steps[-2:] == [newest, newest]
        if is_ambiguous or self._actor.config.rollout.at_sync == KEEP_CACHE:
            return mask.like(torch.zeros_like(mask.values))
        versions = batch.get("token_versions") or mask.like(mask.spread(batch["weights_version"]))
        return mask.like(mask.values & (versions.values == newest))

    def _scored_by_the_engines(self, rows: Batch) -> Future[Batch]:
        """Ask for their log-probs. The sync waits for these, so engines that are busy are seldom waited for long."""
        assert self._rollout
        may_give_up = self._rollout.settings.samples_ahead and self._misses < _MOST_MISSES
        return self._rollout.log_probs(rows, _PATIENCE_S if may_give_up else math.inf)


def _beginnings(rows: Batch) -> Batch:
    tokens = Ragged.of([response[:_CHECKED_TOKENS] for response in rows["responses"].tolist()])
    return rows.only("prompts").join(responses=tokens, response_mask=tokens.like(tokens.values >= 0)).at_temperature(1)
