"""Reinforced self-training (Gulcehre et al. 2023). Each step grows a data set, and then improves on its best parts."""

from collections.abc import Iterator

from megaflow.algorithms.losses import old_policy_gap
from megaflow.algorithms.supervised import likelihood_loss
from megaflow.config.schema import Config
from megaflow.preflight.flow import flow
from megaflow.roles.specs import ACTOR, ROLLOUT
from megaflow.run.loop import Run
from megaflow.run.sampling import sample


def faults(config: Config) -> Iterator[str]:
    keys = config.algorithm.rest
    if not keys.thresholds or list(keys.thresholds) != sorted(keys.thresholds):
        yield f"algorithm.rest.thresholds={list(keys.thresholds)} should be one or more numbers that do not fall"
    if keys.threshold_kind == "quantile" and not all(0 <= threshold <= 1 for threshold in keys.thresholds):
        yield f"algorithm.rest.thresholds={list(keys.thresholds)} are quantiles, so they should be from 0 to 1"


@flow([ACTOR, ROLLOUT], faults=faults)
def rest(run: Run) -> None:
    actor, keys = run.actor, run.config.algorithm.rest

    for prompts in run.steps():
        batch, scores = sample(run, prompts)
        probe = batch.select(range(0, len(batch), max(len(batch) // 8, 1)))  # enough to show an engine that is stale
        run.log(old_policy_gap(probe.join(actor.old_log_probs(probe))))
        batch = batch.join(scores)
        run.log(batch)
        for index, threshold in enumerate(keys.thresholds):
            least = batch["score"].quantile(threshold) if keys.threshold_kind == "quantile" else threshold
            passed = batch.where(batch["score"] >= least).only("prompts", "responses", "response_mask", "group")
            run.log({f"rest/threshold_{index}": float(least), f"rest/passed_{index}": len(passed) / len(batch)})
            run.log(actor.train(passed, likelihood_loss, run.step) if passed else None)
        run.log(run.rollout.load_weights(actor))
