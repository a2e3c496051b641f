"""The trained roles of policy-gradient algorithms."""

from bisect import bisect_right
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from megaflow.algorithms.aggregation import Aggregation, Loss
from megaflow.algorithms.correction import correct
from megaflow.algorithms.losses import old_policy_gap, policy_loss, value_loss, with_supervised_term
from megaflow.algorithms.surrogates import surrogate_of
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.roles import ActorConfig, CriticConfig
from megaflow.errors import RunError, UserError
from megaflow.roles.megatron import TOKEN_COLUMNS, MegatronRole, TrainedRole
from megaflow.roles.role import Metrics, when_done

_CHECKED_ROWS = 8
_SAMPLED_COLUMNS = "prompts", "responses", "rollout_log_probs"


class Actor(TrainedRole):
    """The policy. It computes what the config needs and checks its samples itself, so that every flow gets both."""

    _own: ActorConfig
    reference: MegatronRole | None = None
    _unchecked: Batch | None = None  # samples of the present weights, whose gap has not been measured yet
    _newest_sampled_version = 0
    _restored_update_steps: tuple[int, ...] = ()
    _last_old_policy: tuple[Batch, Future[Batch]] | None = None  # a batch, and its log-probs before its first update

    @property
    def needs_old_log_probs(self) -> bool:
        """Say whether a step of the configured size needs them. A single on-policy update is its own old policy."""
        config = self.config
        return config.algorithm.use_kl_in_reward or self._needs_old_policy(config.data.train_batch_size)

    def old_log_probs(self, batch: Batch) -> Future[Batch]:
        self._require_recent(batch)
        max_tokens = self.config.rollout.log_prob_max_token_len_per_gpu
        column = self._column("old_log_prob", batch, max_tokens, "log_probs", "old_log_probs")
        if self._takes_over_the_check(batch):
            self._reports.append(when_done(lambda own: old_policy_gap(batch.join(own)), column))
        return column

    def update(self, batch: Batch, step: int, examples: Batch | None = None, weight: float = 0) -> Future[Metrics]:
        """Update on the policy loss, plus `weight` times the likelihood loss of `examples`, one for each prompt."""
        correction = self.config.algorithm.rollout_correction
        if "old_log_probs" not in batch:
            self._require_recent(batch)
        # The weights that sampled are gone, so the sampler's log-probs are the only record of the old policy.
        has_lost_old_policy = self._is_outdated(batch) and "old_log_probs" not in batch and not correction.is_on
        batch = self._with_needed_log_probs(batch, needs_old=not has_lost_old_policy)
        corrected, correction_metrics = correct(batch, correction)
        loss = partial(
            policy_loss,
            config=self._own,
            surrogate=surrogate_of(self._own),
            sampler_is_old_policy=correction.bypass_mode or has_lost_old_policy,
            reports_gap=self._takes_over_the_check(batch),
        )
        mini_batches = self._mini_batches(batch.join(corrected), loss)
        if examples is not None:
            # Groups whose episodes have all failed leave fewer mini-batches than the examples make.
            parts = zip(mini_batches, self._mini_batches(examples, loss), strict=False)
            mini_batches = [_with_examples(rows, loss, examples, weight) for (rows, loss), (examples, _) in parts]
        return self._optimize(mini_batches, step, self.name, correction_metrics)

    def note_sampling(self, version: int) -> None:
        """Take note of the version that has just sampled. No batch is newer, whichever columns a flow drops."""
        self._newest_sampled_version = version

    def expect_log_probs(self, sampled: Batch) -> None:
        """Take note of samples of the present weights. Their gap is measured before those weights change."""
        self._unchecked = sampled

    def staleness(self, batch: Batch) -> int:
        """Count the earlier steps whose updates the weights of the oldest sample lacked."""
        return self.age_of(self._step_of_oldest_weights(batch))

    def age_of(self, weights_version: int) -> int:
        """Count the earlier steps that have updated the actor since the weights of that step."""
        return len({step for step in self._update_steps_after(weights_version) if step < self.step})

    def last_step_for(self, weights_version: int) -> int:
        """Return the last step that is sure to be allowed to train on samples of that step's weights."""
        first_missed = min(self._update_steps_after(weights_version), default=max(weights_version + 1, self.step))
        return first_missed + self.config.algorithm.allowed_staleness

    def progress(self) -> dict[str, Any]:
        """Add the latest steps that updated, by which a resumed run tells the age of what was sampled ahead."""
        steps = sorted(set(self._update_steps_after(0)))
        return super().progress() | {"update_steps": steps[-self.config.algorithm.allowed_staleness - 1 :]}

    def restore_progress(self, saved: Mapping[str, Any]) -> None:
        super().restore_progress(saved)
        self._restored_update_steps = tuple(saved.get("update_steps", ()))

    def _update_steps_after(self, weights_version: int) -> list[int]:
        restored = [step for step in self._restored_update_steps if step > weights_version]
        return restored + self.update_steps[bisect_right(self.update_steps, weights_version) :]

    def take_reports(self) -> list[Future[Metrics]]:
        self._measure_gap()
        return super().take_reports()

    def _optimize(
        self, mini_batches: list[tuple[Batch, Loss]], step: int, prefix: str, known: Metrics | None = None
    ) -> Future[Metrics]:
        self._measure_gap()
        return super()._optimize(mini_batches, step, prefix, known)

    def _measure_gap(self) -> None:
        """Where no pass has measured it along the way, a few of the samples get one of their own."""
        if self._unchecked:
            rows = len(self._unchecked)
            self._unchecked = self._unchecked.select(range(0, rows, max(rows // _CHECKED_ROWS, 1)))
            self.old_log_probs(self._unchecked)

    def _takes_over_the_check(self, batch: Batch) -> bool:
        """Say whether these are the unchecked samples, unchanged. If so, the caller has to measure their gap."""
        sampled = self._unchecked
        if sampled is None or not _shares(batch, sampled, _SAMPLED_COLUMNS):
            return False
        self._unchecked = None
        return True

    def _is_outdated(self, batch: Batch) -> bool:
        """Say whether the actor has been updated since it sampled the batch, in this step or an earlier one."""
        if "rollout_log_probs" not in batch:
            return False
        return (
            self._newest_sampled_version < self.version or self._step_of_oldest_weights(batch) < self.update_steps[-1]
        )

    def _step_of_oldest_weights(self, batch: Batch) -> int:
        if "weights_version" in batch:
            return int(batch["weights_version"].min())
        return self.update_steps[self._newest_sampled_version]

    def _require_recent(self, batch: Batch) -> None:
        allowed = self.config.algorithm.allowed_staleness
        is_sampled = "weights_version" in batch or "rollout_log_probs" in batch
        if is_sampled and (staleness := self.staleness(batch)) > allowed:
            raise RunError(
                f"step {self.step}: the responses are {staleness} step(s) old, where {allowed} are allowed. "
                "To train on older ones, keep with them the `old_log_probs` of the step that sampled them"
            )

    def _needs_old_policy(self, groups: int) -> bool:
        keys = self._own
        correction = self.config.algorithm.rollout_correction
        assert keys.ppo_mini_batch_size
        is_one_update = keys.ppo_epochs == 1 and groups <= keys.ppo_mini_batch_size
        return correction.is_on or not (is_one_update or correction.bypass_mode)

    def _with_needed_log_probs(self, batch: Batch, needs_old: bool) -> Batch:
        passes = []
        if needs_old and "old_log_probs" not in batch and self._needs_old_policy(len(batch.rows_by("group"))):
            passes.append(self._old_policy(batch))
        if self._own.use_kl_loss and "ref_log_probs" not in batch:
            if self.reference is None:
                raise UserError(f"actor.use_kl_loss needs REFERENCE among the roles of flow={self.config.flow}")
            passes.append(self.reference.log_probs(batch))
        return batch.join(*passes)

    def _old_policy(self, batch: Batch) -> Future[Batch]:
        """Compute a batch's old log-probs once, so that further updates on it are clipped against the same policy."""
        if self._last_old_policy is None or not _shares(batch, self._last_old_policy[0], TOKEN_COLUMNS):
            self._last_old_policy = batch, self.old_log_probs(batch)
        return self._last_old_policy[1]


class Critic(TrainedRole):
    _own: CriticConfig

    def update(self, batch: Batch, step: int) -> Future[Metrics]:
        return self.train(batch, partial(value_loss, config=self._own), step, self.name)


def _shares(batch: Batch, other: Batch, names: tuple[str, ...]) -> bool:
    """Say whether two batches hold the very same columns of these names."""
    return all(batch.columns.get(name) is other[name] for name in names)


def _with_examples(sampled: Batch, loss: Loss, examples: Batch, weight: float) -> tuple[Batch, Loss]:
    """Join sampled rows with supervised ones.

    Both kinds of row go through one backward pass. The examples get zeros in the columns that they lack.
    """
    mask: Ragged = examples["response_mask"]
    zeros = {
        name: mask.like(column.values.new_zeros(len(mask.values)))
        for name, column in sampled.columns.items()
        if isinstance(column, Ragged)
    }
    supervised = Batch(**zeros).join(examples.only("prompts", "responses", "response_mask", "group"))
    rows = Batch.concatenate([sampled.only(*supervised.columns), supervised])
    rows = rows.join(is_supervised=torch.arange(len(rows)) >= len(sampled))
    return rows, partial(with_supervised_term, loss=loss, coefficient=weight, aggregate=Aggregation.over(mask))
