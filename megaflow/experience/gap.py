"""Measure the gap between the sampler's log-probs and the trainer's, when a batch is not all of the present weights."""

from concurrent.futures import Future

from megaflow.algorithms.losses import old_policy_gap
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.rollout import KEEP_CACHE
from megaflow.roles.actor_critic import Actor
from megaflow.roles.generator import NoReplicaLeft
from megaflow.roles.role import Metrics, when_done
from megaflow.roles.rollout import Rollout

_CHECKED_SHARE = 1 / 16  # of the rows
_CHECKED_TOKENS = 32


def gap_on_fresh_tokens(batch: Batch, actor: Actor, rollout: Rollout) -> Future[Metrics]:
    """Compare on some tokens that the present weights have sampled. Without any, both sides score some anew."""
    newest = actor.update_steps[-1]
    mask: Ragged = batch["response_mask"]
    is_fresh = mask.like(mask.values & (batch["token_versions"].values == newest))
    rows = is_fresh.sum().nonzero()[:, 0].tolist()
    # A version is named for its step, which is not enough where a step updates more than once.
    is_ambiguous = actor.update_steps[-2:] == [newest, newest]
    if not rows or is_ambiguous or actor.config.rollout.at_sync == KEEP_CACHE:
        return gap_on_rescored_tokens(batch, actor, rollout)
    few = batch.only("prompts", "responses", "rollout_log_probs").join(response_mask=is_fresh)
    few = few.select(rows[: _checked_rows(batch)])
    return when_done(lambda own: old_policy_gap(few.join(own)), actor.old_log_probs(few))


def gap_on_rescored_tokens(batch: Batch, actor: Actor, rollout: Rollout) -> Future[Metrics]:
    """Have both sides score the beginnings of a few responses with their present weights, to show that they agree."""
    few = batch.select(range(_checked_rows(batch)))
    tokens = Ragged.of([response[:_CHECKED_TOKENS] for response in few["responses"].tolist()])
    few = few.only("prompts").join(responses=tokens, response_mask=tokens.like(tokens.values >= 0))
    by_rollout = rollout.log_probs(few)

    def gap(by_actor: Batch) -> Metrics:
        try:
            return old_policy_gap(few.join(by_rollout, by_actor))
        except NoReplicaLeft:  # their replacements are checked in a later step
            return {}

    return when_done(gap, actor.old_log_probs(few))


def _checked_rows(batch: Batch) -> int:
    return max(int(len(batch) * _CHECKED_SHARE), 1)
