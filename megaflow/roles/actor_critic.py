"""The trained roles of policy-gradient algorithms."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from megaflow.algorithms.advantages import TOKEN_BASELINE
from megaflow.algorithms.aggregation import Aggregation, Loss, Shares
from megaflow.algorithms.correction import correct, with_current_correction
from megaflow.algorithms.gap import gap_shares, old_policy_gap
from megaflow.algorithms.losses import (
    is_zero_without_advantage,
    policy_loss,
    rows_with_advantage,
    value_loss,
    with_distillation,
    with_supervised_term,
)
from megaflow.algorithms.readout import USUAL_READOUT, Readout
from megaflow.algorithms.surrogates import gpg, surrogate_of
from megaflow.batch import ROUTES, TEMPERATURE, Batch, Ragged
from megaflow.cluster.pools import Residence
from megaflow.cluster.role import Metrics
from megaflow.config.schema import Config
from megaflow.config.schema.algorithm import REINFORCE
from megaflow.config.schema.roles import (
    NO_REPLAY,
    REPLAY_OLD_POLICY,
    REPLAY_SAMPLER,
    ActorConfig,
    CriticConfig,
    PolicyLossConfig,
)
from megaflow.errors import RunError, UserError
from megaflow.futures import finished, when_done
from megaflow.roles.megatron import TOKEN_COLUMNS, BaseOfActor, MegatronRole, TrainedRole
from megaflow.roles.teachers import Teachers
from megaflow.tracking.console import notice
from megaflow.trainer.client import added_shares

_CHECKED_ROWS = 8
_SAMPLED_COLUMNS = "prompts", "responses", "rollout_log_probs"
_MARKS_OF_SAMPLING = "rollout_log_probs", "weights_version", "old_log_probs"


class Actor(TrainedRole):
    """The policy. It computes what the config needs and checks its samples itself, so that every flow gets both."""

    _own: ActorConfig
    reference: MegatronRole | BaseOfActor | None = None
    teachers: Teachers | None = None
    _unchecked: Batch | None = None  # samples of the present weights, whose gap has not been measured yet
    _newest_sampled_version = 0
    _has_trained_without_routes = False
    _restored_update_steps: tuple[int, ...] = ()
    _last_old_policy: tuple[Batch, Future[Batch]] | None = None  # a batch, and its log-probs before its first update

    @property
    def needs_old_log_probs(self) -> bool:
        """Say whether a flow should start the pass for a whole batch. If not, `update` computes what it needs."""
        pool_of_role = self.deployment.pool_of_role
        return old_pass_share(self.config, self._own, self._replay_mode, pool_of_role) == 1

    def old_log_probs(self, batch: Batch) -> Future[Batch]:
        """Return the column `old_log_probs`. Under R2, the routes of this pass come with it."""
        self._require_recent(batch)
        if self._replay_mode == REPLAY_SAMPLER:
            self._require_routes(batch)
        records_routes = self._replay_mode == REPLAY_OLD_POLICY
        columns = self._old_log_prob_pass(batch.without(ROUTES) if records_routes else batch, records_routes)
        if self._takes_over_the_check(batch):
            self._reports.append(when_done(lambda own: self.gap_of(batch.join(own)), columns))
        return columns

    def log_probs_for_gap(self, batch: Batch) -> Future[Batch]:
        """Return `old_log_probs` with no routes replayed, as an engine would score these tokens now."""
        return self._old_log_prob_pass(batch.without(ROUTES), records_routes=False)

    def gap_of(self, batch: Batch) -> Metrics:
        """Return the gap's metrics for rows whose `old_log_probs` and `rollout_log_probs` are of the same weights."""
        return old_policy_gap(batch, self.config.trainer.max_logprob_gap)

    def _old_log_prob_pass(self, batch: Batch, records_routes: bool) -> Future[Batch]:
        readout = Readout("squares") if self.config.algorithm.adv_estimator == TOKEN_BASELINE else USUAL_READOUT

        def columns() -> Batch:
            outputs = self._infer(batch, self.config.old_policy_max_tokens, records_routes, readout)
            return Batch(old_log_probs=outputs["log_probs"]).join(outputs.without(*USUAL_READOUT.outputs))

        return self.submit("old_log_prob", Residence.WEIGHTS, columns)

    def train(self, batch: Batch, loss: Callable[..., Shares], step: int, prefix: str = "train") -> Future[Metrics]:
        """Update on any loss. Rows that were not sampled have no routes to replay, and need none."""
        if self._replay_mode != NO_REPLAY and not batch.has_routes:
            if batch.only_present(*_MARKS_OF_SAMPLING):
                self._require_routes(batch)
            elif not self._has_trained_without_routes:
                notice(f"`train` has got rows without the column {ROUTES}, so the routers choose their experts")
            self._has_trained_without_routes = True
        return super().train(*self._taught(batch, loss), step, prefix)

    def evaluate(self, batch: Batch, loss: Callable[..., Shares]) -> Future[Metrics]:
        if self.teachers is None:
            return super().evaluate(batch, loss)
        # A batch's worth at a time, since the teachers' outputs for a whole validation set may not fit the driver.
        aggregate = self._aggregation(batch)
        parts = map(batch.select, itertools.batched(range(len(batch)), self.config.data.train_batch_size))
        shares = (self._shares_of(*self._taught(part, loss), aggregate).result() for part in parts)
        return finished(dict(added_shares(shares)))

    def update(self, batch: Batch, step: int, examples: Batch | None = None, weight: float = 0) -> Future[Metrics]:
        """Update on the policy loss, plus `weight` times the likelihood loss of `examples`, one for each prompt."""
        correction = self.config.algorithm.rollout_correction
        temperature = self._temperature(batch)
        lacks_old = "old_log_probs" not in batch
        if lacks_old:
            self._require_recent(batch)
        # The weights that sampled are gone, so the sampler's log-probs are the only record of the old policy.
        has_lost_old_policy = self._is_outdated(batch) and lacks_old and not correction.is_on
        needs_routes = self._replay_mode == REPLAY_OLD_POLICY and not batch.has_routes
        needs_old = lacks_old and (needs_routes or not has_lost_old_policy)
        is_needed_by_all = _all_rows_need_old_policy(self.config, self._own, self._replay_mode)
        batch = self._with_needed_log_probs(batch, needs_old=needs_old and is_needed_by_all)
        if self._replay_mode != NO_REPLAY:
            self._require_routes(batch)
        corrected, correction_metrics = correct(batch, correction)
        under_old_policy = partial(policy_loss, sampler_is_old_policy=correction.bypass_mode or has_lost_old_policy)
        corrects_in_loss = correction.is_on and correction.bypass_mode
        gap = None
        if not corrects_in_loss and self._takes_over_the_check(batch):  # rejection would hide a gap
            gap = partial(gap_shares, limit=self.config.trainer.max_logprob_gap)
        surrogate = gpg if correction.loss_type == REINFORCE else surrogate_of(self._own)
        loss = partial(under_old_policy, config=self._own, surrogate=surrogate, gap=gap)
        if self.teachers and self.config.distillation.replaces_task:  # the entropy and KL terms stay
            batch = batch.join(advantages=batch["response_mask"].like(torch.zeros(len(batch["responses"].values))))
        if self.teachers:
            loss = self._with_distillation(loss, under_old_policy)
        if corrects_in_loss:
            loss = partial(with_current_correction, loss=loss, config=correction, takes_weights=surrogate is gpg)
        skips = self._own.skip_zero_advantages and is_zero_without_advantage(self._own) and not self.teachers
        rows = batch.join(corrected)

        def of_epoch(seed: int | None) -> list[tuple[Batch, Loss]]:
            mini_batches = self._mini_batches(rows, loss, seed, rows_with_advantage if skips else None)
            if needs_old and not is_needed_by_all and not correction.bypass_mode:
                mini_batches = [*mini_batches[:1], *self._with_old_policy(mini_batches[1:])]
            if examples is None:
                return mini_batches
            # Groups whose episodes have all failed leave fewer mini-batches than the examples make.
            parts = zip(mini_batches, self._mini_batches(examples, loss, seed), strict=False)
            return [_with_examples(*sampled, temperature, given, weight) for sampled, (given, _) in parts]

        return self._optimize(batch, self._over_epochs(of_epoch, step), step, self.name, correction_metrics)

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
        self, batch: Batch, mini_batches: list[tuple[Batch, Loss]], step: int, prefix: str, known: Metrics | None = None
    ) -> Future[Metrics]:
        self._measure_gap()
        return super()._optimize(batch, mini_batches, step, prefix, known)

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
        if not batch.is_sampled:
            return False
        return (
            self._newest_sampled_version < self.version or self._step_of_oldest_weights(batch) < self.update_steps[-1]
        )

    def _step_of_oldest_weights(self, batch: Batch) -> int:
        of_latest_sampling = self.update_steps[self._newest_sampled_version]
        return min(batch.listed("weights_version", of_latest_sampling), default=of_latest_sampling)

    def _require_recent(self, batch: Batch) -> None:
        allowed = self.config.algorithm.allowed_staleness
        is_sampled = batch.only_present("weights_version", "rollout_log_probs")
        if is_sampled and (staleness := self.staleness(batch)) > allowed:
            raise RunError(
                f"step {self.step}: the responses are {staleness} step(s) old, where {allowed} are allowed. "
                "To train on older ones, keep with them the `old_log_probs` of the step that sampled them"
            )

    def _require_routes(self, batch: Batch) -> None:
        if batch and not batch.has_routes:
            source = "`sample`" if self._replay_mode == REPLAY_SAMPLER else "`old_log_probs`"
            raise RunError(
                f"step {self.step}: actor.router_replay.mode={self._replay_mode} trains on the experts in the column "
                f"{ROUTES}, which these rows lack. It comes from {source}, and a flow has to keep it"
            )

    def _with_needed_log_probs(self, batch: Batch, needs_old: bool) -> Batch:
        passes = []
        if needs_old:
            passes.append(self._old_policy(batch))
        if self._own.use_kl_loss and "ref_log_probs" not in batch:
            if self.reference is None:
                raise UserError(f"actor.use_kl_loss needs REFERENCE among the roles of flow={self.config.flow}")
            passes.append(self.reference.log_probs(batch))
        if self.teachers:
            passes.append(self.teachers.columns(batch, self._temperature(batch)))
        return batch.join(*passes)

    def _with_old_policy(self, mini_batches: list[tuple[Batch, Loss]]) -> list[tuple[Batch, Loss]]:
        """Add `old_log_probs` to the updates after the first, in one pass. The first is its own old policy."""
        if not mini_batches:
            return []
        read = *TOKEN_COLUMNS, "rollout_log_probs", TEMPERATURE, ROUTES
        parts = [rows.only_present(*read) for rows, _ in mini_batches]
        old = self._old_log_prob_pass(Batch.concatenate(parts), records_routes=False).result()
        bounds = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
        columns = old.split([range(start, end) for start, end in bounds])
        return [(rows.join(own), loss) for (rows, loss), own in zip(mini_batches, columns, strict=True)]

    def _readout(self, batch: Batch) -> Readout:
        return self.teachers.students_readout(self._temperature(batch)) if self.teachers else USUAL_READOUT

    def _taught(self, batch: Batch, loss: Callable[..., Shares]) -> tuple[Batch, Callable[..., Shares]]:
        """Add any teachers' columns to the rows, and their term to a loss that is no policy loss."""
        if self.teachers is None:
            return batch, loss
        keys = self.config.distillation.distillation_loss
        if keys.use_policy_gradient:
            raise UserError("distillation.distillation_loss.use_policy_gradient is for `update`, and not for `train`")
        taught = batch.join(self.teachers.columns(batch, self._temperature(batch)))
        return taught, partial(with_distillation, config=keys, task_loss=loss, task_weight=float(keys.use_task_rewards))

    def _with_distillation(
        self, loss: Callable[..., Shares], under_old_policy: Callable[..., Shares]
    ) -> "partial[Shares]":
        keys = self.config.distillation.distillation_loss
        if not keys.use_policy_gradient:
            return partial(with_distillation, config=keys, task_loss=loss)
        own = replace(
            self._own,
            policy_loss=PolicyLossConfig(keys.policy_loss_mode),
            clip_ratio_low=keys.clip_ratio_low,
            clip_ratio_high=keys.clip_ratio_high,
            entropy_coeff=0,
            use_kl_loss=False,
        )
        of_advantages = partial(under_old_policy, config=own, surrogate=surrogate_of(own))
        return partial(with_distillation, config=keys, task_loss=loss, policy_loss=of_advantages)

    def _old_policy(self, batch: Batch) -> Future[Batch]:
        """Compute a batch's old log-probs once, so that further updates on it are clipped against the same policy."""
        if self._last_old_policy is None or not _shares(batch, self._last_old_policy[0], TOKEN_COLUMNS):
            self._last_old_policy = batch, self.old_log_probs(batch)
        return self._last_old_policy[1]


class Critic(TrainedRole):
    _own: CriticConfig

    def update(self, batch: Batch, step: int) -> Future[Metrics]:
        return self.train(batch, partial(value_loss, config=self._own), step, self.name)


def old_pass_share(config: Config, keys: ActorConfig, replay_mode: str, pool_of_role: Mapping[str, str]) -> float:
    """Return the share of a step's rows that get a pass for old log-probs, if none of them is skipped."""
    is_read_by_flow = config.algorithm.use_kl_in_reward or config.algorithm.adv_estimator == TOKEN_BASELINE
    if is_read_by_flow or _all_rows_need_old_policy(config, keys, replay_mode):
        return 1
    first = (keys.ppo_mini_batch_size or config.data.train_batch_size) / config.data.train_batch_size
    if first >= 1 or config.algorithm.rollout_correction.bypass_mode:
        return 0
    # Beside another pool's pass, the whole of this one costs nothing. A part would have to wait for the advantages.
    others = {pool for role, pool in pool_of_role.items() if role != "rollout"} - {pool_of_role["actor"]}
    return 1 if others else 1 - first


def _all_rows_need_old_policy(config: Config, keys: ActorConfig, replay_mode: str) -> bool:
    """Say whether the rows of the first update need that pass too."""
    correction = config.algorithm.rollout_correction
    has_later_epochs = keys.ppo_epochs > 1 and not correction.bypass_mode
    return replay_mode == REPLAY_OLD_POLICY or correction.needs_old_policy or has_later_epochs


def _shares(batch: Batch, other: Batch, names: tuple[str, ...]) -> bool:
    """Say whether two batches hold the very same columns of these names."""
    return all(batch.columns.get(name) is other[name] for name in names)


def _with_examples(
    sampled: Batch, loss: Loss, temperature: float, examples: Batch, weight: float
) -> tuple[Batch, Loss]:
    """Join sampled rows with supervised ones.

    Both kinds of row go through one backward pass. The examples get zeros in the columns that they lack.
    """
    mask: Ragged = examples["response_mask"]
    zeros = {
        name: mask.like(column.values.new_zeros(len(mask.values), *column.values.shape[1:]))
        for name, column in sampled.without(ROUTES).columns.items()
        if isinstance(column, Ragged)
    }
    if sampled.has_routes:  # the examples have none, so the routers choose for them
        zeros[ROUTES] = Ragged(sampled[ROUTES].values[:0], [0] * len(examples))
    supervised = Batch(**zeros).join(examples.only("prompts", "responses", "response_mask", "group"))
    rows = Batch.concatenate([sampled.only(*supervised.columns), supervised])
    is_supervised = torch.arange(len(rows)) >= len(sampled)
    rows = rows.join(is_supervised=is_supervised, temperature=torch.where(is_supervised, 1.0, temperature))
    return rows, partial(with_supervised_term, loss=loss, coefficient=weight, aggregate=Aggregation.over(mask))
