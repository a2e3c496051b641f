"""Policy losses, by `actor.policy_loss.loss_mode`.

Each reads `log_probs`, `old_log_probs` and `advantages`. It gives a loss for each token, and may add per-token metrics.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megaflow.batch import Batch, Ragged
from megaflow.config.schema.roles import ActorConfig
from megaflow.user_code import choose

type PerToken = tuple[Tensor, dict[str, Tensor]]
type Surrogate = Callable[[Batch, ActorConfig], PerToken | Tensor]


def vanilla(batch: Batch, config: ActorConfig) -> PerToken:
    """PPO's clipped loss, with the dual clip."""
    advantages = batch["advantages"].values
    clipped, is_clipped = _clipped(log_ratio(batch).exp(), advantages, config)
    cap = -advantages * config.clip_ratio_c
    is_capped = (advantages < 0) & (clipped > cap)
    return torch.where(is_capped, cap, clipped), {"pg_clipfrac": is_clipped, "pg_clipfrac_lower": is_capped}


def gspo(batch: Batch, config: ActorConfig) -> PerToken:
    """Return GSPO's loss.

    The ratio is the geometric mean over the response, and each token carries its own gradient of it.
    """
    log_probs = batch["log_probs"].values
    of_sequence = sequence_mean(log_ratio(batch), batch["response_mask"]).detach().clamp(max=10)
    loss, is_clipped = _clipped(
        (log_probs - log_probs.detach() + of_sequence).exp(), batch["advantages"].values, config
    )
    return loss, {"pg_clipfrac": is_clipped}


def cispo(batch: Batch, config: ActorConfig) -> PerToken:
    """Return CISPO's loss. The clipped ratio is a constant weight, so that no token loses its gradient."""
    ratio = log_ratio(batch).detach().exp()
    weight = ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    return -weight * batch["advantages"].values * batch["log_probs"].values, {"pg_clipfrac": weight != ratio}


def sapo(batch: Batch, config: ActorConfig) -> PerToken:
    """Put a sigmoid gate in the place of the clip."""
    advantages = batch["advantages"].values
    tau = torch.where(advantages > 0, config.tau_pos, config.tau_neg)
    return -advantages * 4 / tau * torch.sigmoid(tau * (log_ratio(batch).exp() - 1)), {}


def geo_mean(batch: Batch, config: ActorConfig) -> PerToken:
    """GMPO: the geometric mean of the tokens' ratios, which are clipped as logarithms."""
    mask = batch["response_mask"]
    advantages = batch["advantages"].values
    plain = log_ratio(batch)
    sign = advantages.sign()
    bounded = plain.clamp(-config.clip_ratio_low, config.clip_ratio_high)
    ratio = sequence_mean(sign * torch.minimum(sign * plain, sign * bounded), mask).exp()
    metrics = {"pg_clipfrac": (bounded != plain) & (sign > 0), "pg_clipfrac_lower": (bounded != plain) & (sign < 0)}
    return -sequence_mean(advantages, mask) * ratio, metrics


SURROGATES: dict[str, Surrogate] = {loss.__name__: loss for loss in (vanilla, gspo, cispo, sapo, geo_mean)}
AVERAGED_BY_SEQUENCE = (sapo, geo_mean)  # by their definitions, whatever `loss_agg_mode`


def surrogate_of(config: ActorConfig) -> Surrogate:
    return choose("actor.policy_loss.loss_mode", config.policy_loss.loss_mode, SURROGATES)


def log_ratio(batch: Batch) -> Tensor:
    return (batch["log_probs"].values - batch["old_log_probs"].values).clamp(-20, 20)


def sequence_mean(values: Tensor, mask: Ragged) -> Tensor:
    """Give each token the mean over its response's unmasked tokens."""
    return mask.spread(mask.like(torch.where(mask.values, values, 0)).sum() / mask.sum().clamp(min=1))


def _clipped(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> tuple[Tensor, Tensor]:
    plain = -advantages * ratio
    clipped = torch.maximum(plain, -advantages * ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high))
    return clipped, clipped > plain
