"""Supervised fine-tuning."""

from megaflow.extend import ACTOR, Run, flow, likelihood_loss


@flow([ACTOR], "conversations")
def sft(run: Run) -> None:
    for examples in run.steps(validate=lambda examples: run.actor.evaluate(examples, likelihood_loss)):
        run.log(examples)
        run.log(run.actor.train(examples, likelihood_loss, run.step))
