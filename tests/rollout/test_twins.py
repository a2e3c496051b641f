"""Samples that are alike for a while, which a CPU computes once, beside transformers on each sample alone."""

import pytest
import torch

from megaflow.engines.sglang.settings import Sampling
from tests.rollout.test_sampling import oracle_log_probs, prompts
from tests.support import oracle
from tests.support.runs import tiny_run

# They differ only at the start, or have no history at all, so the new token alone does not tell them apart.
PROMPTS = [5, 6, 7, 8], [9, 6, 7, 8], [8], [7]


@pytest.mark.parametrize(("family", "tp"), [("llama", 1), ("gemma3", 2)])
def test_each_sample_keeps_its_own_history(shells, tiny, tmp_path, family, tp):
    keys = f"rollout.tensor_model_parallel_size={tp}", f"trainer.n_gpus_per_node={tp}"
    sampling = Sampling(10, top_k=2)  # with two choices a step, samples part one after another
    with tiny_run(shells, tiny(family), tmp_path, *keys) as run:
        batches = [run.rollout.generate(prompts(*PROMPTS, n=6), sampling, step).result() for step in (1, 2)]
    for batch in batches:
        responses = [tuple(response) for response in batch["responses"].tolist()[:6]]
        assert len({response[:2] for response in responses}) < len(set(responses))
        expected = oracle_log_probs(oracle.load(tiny(family)), batch)
        torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=1e-4)
