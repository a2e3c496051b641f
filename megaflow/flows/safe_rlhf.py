"""Safe RLHF (Dai et al. 2023): PPO that keeps a mean cost under a limit, by a learned Lagrange multiplier."""

from dataclasses import replace

from megaflow.algorithms.kl import TokenRewards
from megaflow.algorithms.lagrange import Multiplier, constrained_advantages
from megaflow.algorithms.losses import old_policy_gap
from megaflow.config.schema import Config
from megaflow.flows import rl
from megaflow.preflight.checks import safe_rlhf_faults
from megaflow.preflight.flow import flow
from megaflow.roles.specs import CRITIC, RoleSpec
from megaflow.run.loop import Run
from megaflow.run.sampling import generate, needs_old_policy
from megaflow.tracking.metrics import verdict_metrics


def roles(config: Config) -> list[RoleSpec]:
    return [*rl.roles(config), replace(CRITIC, name="cost_critic", why="the cost has values of its own")]


@flow(roles, faults=safe_rlhf_faults, scores=("reward", "cost"))
def safe_rlhf(run: Run) -> None:
    config, actor, critic, cost_critic = run.config, run.actor, run["critic"], run["cost_critic"]
    keys = config.algorithm.safe_rlhf
    token_rewards, multiplier = TokenRewards(config.algorithm, run.state), Multiplier(keys, run.state)

    for prompts in run.steps():
        trains_actor = run.step >= config.trainer.critic_warmup
        sampled = generate(run, prompts)
        scores, cost_scores = run.reward.score(sampled), run["cost"].score(sampled, "cost")
        batch = sampled.result()
        cost_values = cost_critic.values(batch)
        batch = batch.join(
            actor.old_log_probs(batch) if needs_old_policy(config) or not trains_actor else None,
            run.reference.log_probs(batch) if run.reference else None,
            critic.values(batch),
            scores,
        )
        costs = cost_scores.result().join(cost_values)
        rewards, kl_metrics = token_rewards(batch)
        mean_cost = float(costs["score"].mean())
        weight = multiplier.update(mean_cost) if trains_actor else multiplier.value
        batch, cost_batch = constrained_advantages(batch.join(rewards), costs, weight, config.algorithm)
        run.log(batch, kl_metrics, old_policy_gap(batch), verdict_metrics(costs["verdict"], "cost"))
        run.log({"cost/score/mean": mean_cost, "safe_rlhf/lambda": weight})
        run.log(
            critic.update(batch, run.step),
            cost_critic.update(cost_batch, run.step),
            actor.update(batch, run.step, run.supervised_examples(), keys.ptx_coeff) if trains_actor else None,
            run.rollout.load_weights(actor),
        )
