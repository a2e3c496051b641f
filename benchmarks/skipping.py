"""An update with half of its groups uninformative, with and without skipping them.

Run `.venv/bin/python benchmarks/skipping.py`. A batch is 4 of the quickstart's prompts x 8 random responses.
"""

from dataclasses import replace

import torch
from runs import seconds, started

from megaflow.batch import Batch, Ragged


def half_informative(prompts: Ragged, length: int) -> Batch:
    responses = Ragged(torch.randint(1000, (len(prompts.lengths) * length,)).int(), [length] * len(prompts.lengths))
    mask = responses.like(responses.values >= 0)
    group = torch.arange(len(prompts.lengths)) // 8
    advantages = mask.like(mask.spread((group % 2).float()))
    return Batch(prompts=prompts, responses=responses, response_mask=mask, group=group, advantages=advantages)


with started() as run:
    for length in 12, 64:
        batch = half_informative(run.setup.inputs.train.batch(range(4)).repeat(8)["prompts"], length)
        times = []
        for skips in False, True:
            run.actor._own = replace(run.actor._own, skip_zero_advantages=skips)
            times.append(seconds(lambda batch=batch: run.actor.update(batch, 1).result(), repeats=3))
        whole, skipping = times
        print(f"{length} tokens: {whole:.1f} s, and {skipping:.1f} s with skipping, {whole / skipping:.2f} times")
