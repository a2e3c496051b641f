"""Estimators of the KL divergence from the reference policy, and its penalty in the reward."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaflow.algorithms.episodes import SampledTokens, as_responses
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: str) -> Tensor:
    gap = log_probs - ref_log_probs
    if estimator.endswith("+"):  # that estimator's value, with k2's unbiased gradient
        squared = gap.square() / 2
        return kl_estimate(log_probs, ref_log_probs, estimator[:-1]).detach() + (squared - squared.detach())
    match estimator:
        case "kl" | "k1":
            return gap
        case "abs":
            return gap.abs()
        case "mse" | "k2":
            return gap.square() / 2
        case "low_var_kl" | "k3":
            gap = gap.clamp(-20, 20)
            return ((-gap).exp() + gap - 1).clamp(-10, 10)
    raise ValueError(f"unknown KL estimator {estimator!r}")


def token_scores(batch: Batch) -> Tensor:
    """Return each `score` on its response's last trained token, unless the reward has placed it itself.

    Of an episode's score, each turn's reward is on that turn's last token, and the rest is on the episode's.
    """
    if placed := batch.get("token_scores"):
        return placed.values
    if not batch.has_agents:
        return _on_last_tokens(batch["score"], batch["response_mask"])
    sampled = SampledTokens(batch)
    episodes = sampled.as_responses()
    mask: Ragged = episodes["response_mask"]
    turn_rewards = episodes.get("turn_rewards", mask.like(torch.zeros(len(mask.values))))
    by_turn = mask.like(turn_rewards.values * mask.values)
    return sampled.scatter(mask.like(by_turn.values + _on_last_tokens(episodes["score"] - by_turn.sum(), mask))).values


def _on_last_tokens(scores: Tensor, mask: Ragged) -> Tensor:
    placed = np.zeros(len(mask.values), scores.numpy().dtype)
    end = 0
    for score, is_trained in zip(scores.tolist(), mask.rows(), strict=True):
        end += len(is_trained)
        backwards = is_trained.numpy()[::-1]
        if backwards[:1].any():
            placed[end - 1] = score
        elif backwards.any():
            placed[end - 1 - backwards.argmax()] = score
    return torch.from_numpy(placed)


class TokenRewards:
    """Each token's score, less the KL penalty if that is on."""

    def __init__(self, config: AlgorithmConfig, state: dict[str, Any] | None = None) -> None:
        """An adaptive coefficient is kept in `state`."""
        self.config = config
        self._state = {} if state is None else state

    @property
    def coefficient(self) -> float:
        control = self.config.kl_ctrl
        return self._state.get("kl_coef", control.kl_coef) if control.type == "adaptive" else control.kl_coef

    def __call__(self, batch: Batch) -> tuple[Batch, dict[str, float]]:
        mask: Ragged = batch["response_mask"]
        rewards = token_scores(batch)
        if not self.config.use_kl_in_reward:
            return Batch(rewards=mask.like(rewards)), {}

        kl = kl_estimate(batch["old_log_probs"].values, batch["ref_log_probs"].values, self.config.kl_penalty)
        kl = torch.where(mask.values, kl, 0)
        by_response = as_responses(batch.join(kl=mask.like(kl)))
        mean_kl = float((by_response["kl"].sum() / by_response["response_mask"].sum().clamp(min=1)).mean())
        rewards = rewards - self.coefficient * kl
        metrics = {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": self.coefficient}
        control = self.config.kl_ctrl
        if control.type == "adaptive":
            error = min(max(mean_kl / control.target_kl - 1, -0.2), 0.2)
            self._state["kl_coef"] = self.coefficient * (1 + error * len(by_response) / control.horizon)
        return Batch(rewards=mask.like(rewards)), metrics
