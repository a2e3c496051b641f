"""Direct preference optimisation (Rafailov et al. 2023)."""

from functools import partial

from megaflow.extend import ACTOR, REFERENCE, Batch, Run, dpo_loss, flow


@flow([ACTOR, REFERENCE], "pairs")
def dpo(run: Run) -> None:
    loss = partial(dpo_loss, config=run.config.algorithm.dpo)

    def with_reference(pairs: Batch) -> Batch:
        return pairs.join(run["ref"].log_probs(pairs))

    for pairs in run.steps(validate=lambda pairs: run.actor.evaluate(with_reference(pairs), loss)):
        run.log(pairs)
        run.log(run.actor.train(with_reference(pairs), loss, run.step))
