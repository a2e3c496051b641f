"""PPO, GRPO and their kin."""

from megaflow.algorithms.advantages import estimate_advantages
from megaflow.algorithms.correction import correct
from megaflow.algorithms.kl import TokenRewards
from megaflow.algorithms.losses import old_policy_gap
from megaflow.config.schema import Config
from megaflow.preflight.checks import rl_faults
from megaflow.preflight.flow import flow
from megaflow.roles.specs import ACTOR, CRITIC, REFERENCE, ROLLOUT, RoleSpec
from megaflow.run.loop import Run
from megaflow.run.sampling import greedy_scores, needs_old_policy, sample


def roles(config: Config) -> list[RoleSpec]:
    critic = [CRITIC] if config.algorithm.adv_estimator == "gae" else []
    reference = [REFERENCE] if config.algorithm.use_kl_in_reward or config.actor.use_kl_loss else []
    return [ACTOR, *critic, *reference, ROLLOUT]


@flow(roles, faults=rl_faults)
def rl(run: Run) -> None:
    config, actor, critic, reference = run.config, run.actor, run.critic, run.reference
    token_rewards = TokenRewards(config.algorithm, run.state)

    for prompts in run.steps():
        trains_actor = run.step >= config.trainer.critic_warmup
        batch, scores = sample(run, prompts)
        batch = batch.join(
            greedy_scores(run, batch) if config.algorithm.adv_estimator == "remax" else None,
            actor.old_log_probs(batch) if needs_old_policy(config) or not trains_actor else None,
            reference.log_probs(batch) if reference else None,
            critic.values(batch) if critic else None,
            scores,
        )
        rewards, kl_metrics = token_rewards(batch)
        batch = batch.join(rewards)
        batch = batch.join(estimate_advantages(batch, config.algorithm))
        correction, correction_metrics = correct(batch, config.algorithm.rollout_correction)
        run.log(batch, kl_metrics, correction_metrics, old_policy_gap(batch))
        run.log(
            critic.update(batch, run.step) if critic else None,
            actor.update(batch.join(correction), run.step) if trains_actor else None,
            run.rollout.load_weights(actor),
        )
