"""PPO, GRPO and their kin."""

from collections.abc import Iterator
from concurrent.futures import Future
from statistics import fmean

import torch

from megaflow.extend import (
    ACTOR,
    COMPARE_WITHIN_GROUPS,
    CRITIC,
    REFERENCE,
    ROLLOUT,
    Batch,
    Config,
    RoleSpec,
    Run,
    Sampling,
    TokenRewards,
    UserError,
    estimate_advantages,
    estimator_of,
    flow,
    sample,
    surrogate_of,
    when_done,
)


def estimator(config: Config) -> str | None:
    """Return the estimator of advantages, or None if teachers are the only signal."""
    return None if config.distillation.replaces_task else config.algorithm.adv_estimator


def roles(config: Config) -> list[RoleSpec]:
    critic = [CRITIC] if estimator(config) == "gae" else []
    reference = [REFERENCE] if config.algorithm.use_kl_in_reward or config.actor.use_kl_loss else []
    return [ACTOR, *critic, *reference, ROLLOUT]


def faults(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    for find in lambda: estimator_of(algorithm), lambda: surrogate_of(config.actor):
        try:
            find()
        except UserError as error:
            yield str(error)
    if estimator(config) in COMPARE_WITHIN_GROUPS and config.rollout.n < 2:
        yield (
            f"algorithm.adv_estimator={algorithm.adv_estimator} compares a prompt's responses, "
            "so rollout.n should be at least 2"
        )
    if estimator(config) == "remax" and algorithm.one_step_off_policy:
        yield "algorithm.one_step_off_policy keeps the engines busy, so it cannot go with remax"


@flow(roles, faults=faults)
def rl(run: Run) -> None:
    config = run.config
    actor = run.actor
    token_rewards = TokenRewards(config.algorithm, run.state)

    for prompts in run.steps():
        batch, scores = sample(run, prompts)
        batch = batch.join(
            greedy_scores(run, batch) if estimator(config) == "remax" and "greedy_score" not in batch else None,
            actor.old_log_probs(batch) if actor.needs_old_log_probs else None,
            run.reference.log_probs(batch) if run.reference else None,
            run.critic.values(batch) if run.critic else None,
            scores,
        )
        rewards, kl_metrics = token_rewards(batch)
        batch = batch.join(rewards)
        batch = batch.join(estimate_advantages(batch, config.algorithm) if estimator(config) else None)
        run.log(batch, kl_metrics)
        run.log(
            run.critic.update(batch, run.step) if run.critic else None,
            actor.update(batch, run.step) if run.step >= config.trainer.critic_warmup else None,
            run.rollout.load_weights(actor),
        )


def greedy_scores(run: Run, batch: Batch) -> Future[Batch]:
    """Return each row's `greedy_score`, which is that of the likeliest response to its prompt."""
    greedy = Sampling(run.config.data.max_response_length, temperature=0, is_for_training=False)
    firsts = batch.select(rows[0] for rows in batch.rows_by("group"))
    sampled = run.sampler.generate(firsts, greedy, ("greedy", run.step), "gen_max")

    def by_row(responses: Batch, scored: Batch) -> Batch:
        of_group = dict(zip(responses["group"].tolist(), scored["score"].tolist(), strict=True))
        mean = fmean(of_group.values())  # for a greedy episode that is left out. It biases nothing, on any scale
        return Batch(greedy_score=torch.tensor([of_group.get(group, mean) for group in batch["group"].tolist()]))

    return when_done(by_row, sampled, run.reward.score(sampled))
