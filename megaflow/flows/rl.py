"""PPO and GRPO."""

from megaflow.algorithms.advantages import estimate_advantages
from megaflow.algorithms.kl import TokenRewards
from megaflow.algorithms.losses import old_policy_gap
from megaflow.flows.run import Run
from megaflow.rollout.settings import Sampling
from megaflow.tracking.metrics import batch_metrics


def rl(run: Run) -> None:
    config, actor, critic, reference, rollout = run.config, run.actor, run.critic, run.reference, run.rollout
    sampling = Sampling(
        config.data.max_response_length, config.rollout.temperature, config.rollout.top_p, config.rollout.top_k
    )
    token_rewards = TokenRewards(config.algorithm, run.state)
    is_one_update = config.actor.ppo_epochs == 1 and config.actor.ppo_mini_batch_size == config.data.train_batch_size

    for prompts in run.steps():
        trains_actor = run.step >= config.trainer.critic_warmup
        # A single on-policy update is its own old policy, unless something before it needs the log-probs.
        needs_old_policy = not (trains_actor and is_one_update) or config.algorithm.use_kl_in_reward

        batch = rollout.generate(prompts.repeat(config.rollout.n), sampling, run.step).result()
        batch = batch.join(
            actor.old_log_probs(batch) if needs_old_policy else None,
            reference.log_probs(batch) if reference else None,
            critic.values(batch) if critic else None,
            run.reward.score(batch),
        )
        rewards, kl_metrics = token_rewards(batch)
        batch = batch.join(rewards)
        batch = batch.join(estimate_advantages(batch, config.algorithm))
        run.log(kl_metrics, batch_metrics(batch), old_policy_gap(batch))
        run.log(
            critic.update(batch, run.step) if critic else None,
            actor.update(batch, run.step) if trains_actor else None,
            rollout.load_weights(actor),
        )
