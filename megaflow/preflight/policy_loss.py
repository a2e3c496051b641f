"""Faults and notes that lie between the estimator, the policy loss and the rollout correction."""

from collections.abc import Iterator

from megaflow.algorithms.correction import correction_faults
from megaflow.config.schema import Config
from megaflow.config.schema.algorithm import REINFORCE, AlgorithmConfig

_CORRECTION = "algorithm.rollout_correction"


def policy_loss_faults(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    correction = algorithm.rollout_correction
    loss_mode = config.actor.policy_loss.loss_mode
    yield from correction_faults(correction)
    if algorithm.adv_estimator == "gdpo":
        yield from _gdpo_faults(algorithm)
    if correction.loss_type == REINFORCE and loss_mode not in ("vanilla", "gpg"):
        yield f"{_CORRECTION}.loss_type={REINFORCE} and actor.policy_loss.loss_mode={loss_mode} are two losses"
    distillation = config.distillation.distillation_loss
    distils_by_policy_loss = config.distillation.enabled and distillation.use_policy_gradient
    is_weighted = correction.rollout_is and not correction.bypass_mode
    is_stale_and_unweighted = algorithm.allowed_staleness and not is_weighted
    if distils_by_policy_loss and distillation.policy_loss_mode == "gpg" and is_stale_and_unweighted:
        yield f"distilling by gpg while sampling ahead needs {_CORRECTION}.rollout_is, without bypass_mode"
    if not _has_no_ratio(config):
        return
    if algorithm.allowed_staleness and not correction.rollout_is:
        yield f"the REINFORCE loss has no ratio to the sampler, so sampling ahead needs {_CORRECTION}.rollout_is"
    if distils_by_policy_loss and correction.bypass_mode and correction.rollout_is:
        yield f"in bypass mode, {_CORRECTION}.rollout_is would weigh distillation's policy gradient twice"


def policy_loss_notes(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    correction = algorithm.rollout_correction
    if correction.bypass_mode and correction.rollout_is and not _has_no_ratio(config):
        yield f"in bypass mode the loss has its own ratio to the sampler, so {_CORRECTION}.rollout_is is only measured"
    reward = config.reward
    changes_score = reward.truncated_score is not None or reward.reward_kwargs or reward.reward_model.enable
    changes_score = changes_score or config.rollout.has_agents
    if algorithm.adv_estimator == "gdpo" and changes_score and "score" not in (algorithm.gdpo_reward_keys or ()):
        yield "gdpo_reward_keys lacks `score`, so any penalty, reward model or reward for a turn has no effect on gdpo"


def _has_no_ratio(config: Config) -> bool:
    return config.actor.policy_loss.loss_mode == "gpg" or config.algorithm.rollout_correction.loss_type == REINFORCE


def _gdpo_faults(algorithm: AlgorithmConfig) -> Iterator[str]:
    names = algorithm.gdpo_reward_keys
    if not names:
        yield "algorithm.adv_estimator=gdpo needs algorithm.gdpo_reward_keys, the names of the reward's parts"
    elif algorithm.gdpo_reward_weights and len(algorithm.gdpo_reward_weights) != len(names):
        yield f"algorithm.gdpo_reward_weights should have one weight for each of {', '.join(names)}"
    if algorithm.use_kl_in_reward:
        yield "gdpo reads the reward's parts, which algorithm.use_kl_in_reward leaves alone; use actor.use_kl_loss"
