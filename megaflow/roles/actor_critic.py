"""The trained roles of policy-gradient algorithms."""

from concurrent.futures import Future
from functools import partial

import torch

from megaflow.algorithms.aggregation import Aggregation, Loss
from megaflow.algorithms.losses import policy_loss, value_loss, with_supervised_term
from megaflow.algorithms.surrogates import surrogate_of
from megaflow.batch import Batch, Ragged
from megaflow.roles.megatron import TrainedRole
from megaflow.roles.role import Metrics


class Actor(TrainedRole):
    def old_log_probs(self, batch: Batch) -> Future[Batch]:
        max_tokens = self.config.rollout.log_prob_max_token_len_per_gpu
        return self._column("old_log_prob", batch, max_tokens, "log_probs", "old_log_probs")

    def update(self, batch: Batch, step: int, examples: Batch | None = None, weight: float = 0) -> Future[Metrics]:
        """The policy loss, plus `weight` times the likelihood loss of as many `examples` as there are prompts."""
        config = self.config
        loss = partial(
            policy_loss,
            config=config.actor,
            surrogate=surrogate_of(config.actor),
            sampler_is_old_policy=config.algorithm.rollout_correction.bypass_mode,
        )
        mini_batches = self._mini_batches(batch, loss)
        if examples is not None:
            parts = zip(mini_batches, self._mini_batches(examples, loss), strict=True)
            mini_batches = [_with_examples(rows, loss, examples, weight) for (rows, loss), (examples, _) in parts]
        return self._optimize(mini_batches, step, self.name)


class Critic(TrainedRole):
    def update(self, batch: Batch, step: int) -> Future[Metrics]:
        return self.train(batch, partial(value_loss, config=self.config.critic), step, self.name)


def _with_examples(sampled: Batch, loss: Loss, examples: Batch, weight: float) -> tuple[Batch, Loss]:
    """Both kinds of row go through one backward pass. The examples get zeros in the columns that they lack."""
    mask: Ragged = examples["response_mask"]
    zeros = {
        name: mask.like(column.values.new_zeros(len(mask.values)))
        for name, column in sampled.columns.items()
        if isinstance(column, Ragged)
    }
    rows = Batch.concatenate([sampled, Batch(**zeros).join(examples)])
    rows = rows.join(is_supervised=torch.arange(len(rows)) >= len(sampled))
    return rows, partial(with_supervised_term, loss=loss, coefficient=weight, aggregate=Aggregation.over(mask))
