"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024), from responses that are labelled good or bad."""

from collections.abc import Callable, Iterator
from functools import partial

from megaflow.extend import ACTOR, REFERENCE, Batch, Config, Run, Shares, flow, kto_loss, log_ratios, mismatched


def faults(config: Config) -> Iterator[str]:
    if config.data.train_batch_size < 2:
        yield "flow=kto pairs each prompt with another row's response, so data.train_batch_size should be at least 2"


@flow([ACTOR, REFERENCE], "labelled", faults)
def kto(run: Run) -> None:
    actor = run.actor
    reference = run["ref"]

    def with_loss(batch: Batch) -> tuple[Batch, Callable[..., Shares]]:
        # The reference point is the policy's KL from the reference, estimated on responses to other prompts.
        others = mismatched(batch, run.setup.longest)
        of_batch = reference.log_probs(batch)
        others = others.join(reference.log_probs(others), actor.log_probs(others))
        point = max(float(log_ratios(others.join(log_probs=others["actor_log_probs"])).mean()), 0)
        return batch.join(of_batch), partial(kto_loss, config=run.config.algorithm.kto, reference_point=point)

    for batch in run.steps(validate=lambda batch: actor.evaluate(*with_loss(batch))):
        run.log(batch)
        run.log(actor.train(*with_loss(batch), run.step))
