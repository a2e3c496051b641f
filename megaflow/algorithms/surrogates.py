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


def gpg(batch: Batch, config: ActorConfig) -> PerToken:
    """Return REINFORCE's loss, which has no ratio and no clip."""
    return -batch["advantages"].values * batch["log_probs"].values, {}


def dppo_tv(batch: Batch, config: ActorConfig) -> PerToken:
    """Stop a token's gradient once its probability has moved too far in its advantage's direction."""
    new, old = _probabilities(batch)
    return _within_trust_region(batch, config, (new - old).abs())


def dppo_kl(batch: Batch, config: ActorConfig) -> PerToken:
    """Do as `dppo_tv` does, but measure the move by the KL between the token's two chances and their complements."""
    new, old = _probabilities(batch)
    of_token = old * (batch["old_log_probs"].values - batch["log_probs"].values.detach())
    of_others = (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
    return _within_trust_region(batch, config, of_token + of_others)


SURROGATES: dict[str, Surrogate] = {
    loss.__name__: loss for loss in (vanilla, gspo, cispo, sapo, geo_mean, gpg, dppo_tv, dppo_kl)
}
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


def _probabilities(batch: Batch) -> tuple[Tensor, Tensor]:
    return batch["log_probs"].values.detach().exp(), batch["old_log_probs"].values.exp()


def _within_trust_region(batch: Batch, config: ActorConfig, divergence: Tensor) -> PerToken:
    advantages = batch["advantages"].values
    ratio = log_ratio(batch).detach().exp()
    has_risen_too_far = (ratio > 1) & (divergence > config.clip_ratio_high)
    has_fallen_too_far = (ratio < 1) & (divergence > config.clip_ratio_low)
    is_stopped = torch.where(advantages > 0, has_risen_too_far, has_fallen_too_far)
    weight = ratio.clamp(max=config.clip_ratio_c) * ~is_stopped
    is_capped = (ratio > config.clip_ratio_c) & ~is_stopped
    loss = -weight * advantages * batch["log_probs"].values
    return loss, {"pg_clipfrac": is_stopped, "pg_clipfrac_lower": is_capped}
