"""Reinforced self-training (Gulcehre et al. 2023). Each step grows a data set, and then improves on its best parts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megaflow.extend import ACTOR, FAILURE, ROLLOUT, ROUTES, Config, Run, flow, likelihood_loss, sample

_TRAINED_COLUMNS = "prompts", "responses", "response_mask", "group", "episode", "origin", "columns", ROUTES


def faults(config: Config) -> Iterator[str]:
    keys = config.algorithm.rest
    if config.distillation.replaces_task:
        yield "flow=rest chooses by the reward, so it needs distillation.distillation_loss.use_task_rewards"
    if not keys.thresholds or list(keys.thresholds) != sorted(keys.thresholds):
        yield f"algorithm.rest.thresholds={list(keys.thresholds)} should be one or more numbers that do not fall"
    if keys.threshold_kind == "quantile" and not all(0 <= threshold <= 1 for threshold in keys.thresholds):
        yield f"algorithm.rest.thresholds={list(keys.thresholds)} are quantiles, so they should be from 0 to 1"


@flow([ACTOR, ROLLOUT], faults=faults, uses_policy_loss=False)
def rest(run: Run) -> None:
    keys = run.config.algorithm.rest

    for prompts in run.steps():
        batch, scores = sample(run, prompts)
        batch = batch.join(scores)
        run.log(batch)
        batch = batch.select(row for row, verdict in enumerate(batch["verdict"]) if FAILURE not in verdict)
        for index, threshold in enumerate(keys.thresholds if batch else ()):
            least, passes = passing(batch.by_episode()["score"], threshold, keys.threshold_kind)
            passed = batch.where(torch.isin(batch["score"], batch.by_episode()["score"][passes]))
            passed = passed.only_present(*_TRAINED_COLUMNS).at_temperature(1)
            run.log({f"rest/threshold_{index}": least, f"rest/passed_{index}": int(passes.sum()) / len(passes)})
            run.log(run.actor.train(passed, likelihood_loss, run.step) if passed else None)
        run.log(run.rollout.load_weights(run.actor))


def passing(scores: Tensor, threshold: float, kind: str) -> tuple[float, Tensor]:
    """Return the least score that passes, and which rows do."""
    if kind == "score":
        return threshold, scores >= threshold
    least = scores.quantile(threshold)
    # Where most responses are wrong, a high quantile is still the score of a wrong one.
    return float(least), (scores >= least) & (scores > scores.min())
