"""On-policy distillation, with everything that can be added from a file of your own. `distil.yaml` runs it.

The student samples, a frozen teacher judges each token, and a further group of workers taxes repetition.
"""

import torch

from megaflow.extend import (
    ACTOR,
    ROLLOUT,
    Batch,
    Collect,
    Dispatch,
    FrozenModel,
    Run,
    TokenRewards,
    Worker,
    Workers,
    estimate_advantages,
    flow,
    remote,
    sample,
)


class Repetition(Worker):
    """A worker group: one instance on each device of its pool."""

    @remote(Dispatch.SPLIT, Collect.ROWS)
    def measure(self, batch: Batch) -> Batch:
        shares = [1 - len(set(tokens)) / len(tokens) for tokens in batch["responses"].tolist()]
        return Batch(repetition=torch.tensor(shares))


TEACHER = FrozenModel("teacher", "the model to imitate", path_key="custom.teacher")


@flow([ACTOR, TEACHER, Workers("repetition", "it finds repeated tokens", Repetition), ROLLOUT])
def distil(run: Run) -> None:
    config, actor = run.config, run.actor
    token_rewards = TokenRewards(config.algorithm, run.state)
    for prompts in run.steps():
        batch, scores = sample(run, prompts)
        repetition = run["repetition"].call(Repetition.measure, batch.only("prompts", "responses"))
        batch = batch.join(run["teacher"].log_probs(batch), repetition, scores)
        batch = batch.join(score=batch["score"] - config.custom["repetition_tax"] * batch["repetition"])
        batch = batch.join(token_rewards(batch)[0])
        batch = batch.join(estimate_advantages(batch, config.algorithm))
        run.log(batch, actor.update(batch, run.step), run.rollout.load_weights(actor))


def teachers_surprise(batch: Batch, config: object) -> Batch:
    """An advantage estimator: a token's reward, and how much likelier the teacher finds it than the student did."""
    gain = batch["teacher_log_probs"].values - batch["rollout_log_probs"].values
    return Batch(advantages=batch["rewards"].like(batch["rewards"].values + gain))


def unclipped(batch: Batch, config: object) -> torch.Tensor:
    """A policy loss: one value for each token."""
    return -batch["advantages"].values * (batch["log_probs"].values - batch["old_log_probs"].values).exp()


def distance(batch: Batch) -> dict[str, float]:
    """A metric."""
    gaps = batch["rollout_log_probs"].values - batch["teacher_log_probs"].values
    return {"distil/kl": float(gaps.mean()), "distil/repetition": float(batch["repetition"].mean())}
