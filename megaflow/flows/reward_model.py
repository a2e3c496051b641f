"""A Bradley-Terry reward model: the actor has a scalar head in place of its vocabulary."""

from dataclasses import replace
from functools import partial

from megaflow.extend import ACTOR, Run, bradley_terry_loss, flow


@flow([replace(ACTOR, head="value")], "pairs")
def reward_model(run: Run) -> None:
    loss = partial(bradley_terry_loss, centring=run.config.algorithm.reward_model.center_rewards_coefficient)
    for pairs in run.steps(validate=lambda pairs: run.actor.evaluate(pairs, loss)):
        run.log(pairs)
        run.log(run.actor.train(pairs, loss, run.step))
