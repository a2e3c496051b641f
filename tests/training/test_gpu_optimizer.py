"""AdamW with its state on the host, or in fewer bits. On a CPU neither applies."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.support.ranks import run_ranks
from tests.training.harness import (
    OPTIM,
    THREE_BATCHES,
    Case,
    assert_tensors_match,
    loss_for,
    three_oracle_steps,
)
from tests.training.support import OFFLOAD, train_and_save

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ON_HOST = dict(optimizer_cpu_offload=True)
HALF = ON_HOST | dict(optimizer_offload_fraction=0.5, overlap_cpu_optimizer_d2h_h2d=True)


def _three_steps_each(model, cases):
    """Return each case's weights, and the bytes that stay on the device beside those and their gradients.

    All cases update from the first one's gradients, since two backward passes on a GPU differ in their last bits.
    """
    results = []
    first_gradients = {}
    for case in cases:
        engine = Engine(model, case.config, case.dtype, case.optim())
        parameters = list(engine.chunks[0].parameters())
        for step, batch in enumerate(THREE_BATCHES):
            engine.backward(batch, loss_for(batch), case.limits)
            for index, parameter in enumerate(parameters):
                gradient = first_gradients.setdefault((step, index), parameter.main_grad.clone())
                parameter.main_grad.copy_(gradient)
            engine.optimizer.step(OPTIM.lr)
        shards = [shard for _, _, held in engine.optimizer.shards() for shard in held.values()]
        on_device = sum(state.nbytes for shard in shards for state in shard.state.values() if state.is_cuda)
        masters = torch.cat([shard.state["param"].cpu() for shard in shards])
        weights = torch.cat([parameter.detach().flatten().cpu() for parameter in parameters])
        results.append((masters, weights, on_device / len(weights)))
        engine.close()
    return results


def test_three_steps_on_the_host_equal_the_plain_optimizers_and_leave_nothing_on_the_device(tiny):
    cases = [Case(dtype=torch.bfloat16, optimizer=options) for options in ({}, ON_HOST, HALF)]
    [(plain, on_host, half)] = run_ranks(1, _three_steps_each, Model.find(str(tiny(num_hidden_layers=1))), cases)
    for masters, weights, _ in on_host, half:
        torch.testing.assert_close(masters, plain[0], rtol=0, atol=1e-6)
        assert torch.equal(weights, masters.bfloat16())
    assert (plain[2], on_host[2]) == (12, 0) and 3 < half[2] <= 6


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        (Case("qwen3_moe", dp=2, optimizer=ON_HOST, megatron=OFFLOAD), Case()),
        (Case("qwen3"), Case(cp=2, optimizer=HALF, megatron=OFFLOAD)),
    ],
    ids=["from the host", "to the host"],
)
def test_checkpoints_are_the_same_wherever_the_state_is(tiny, tmp_path, saved, resumed, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    train_and_save(tiny(saved.family), saved, THREE_BATCHES[:2], tmp_path)
    ranks = train_and_save(tmp_path, resumed, THREE_BATCHES[2:])
    assert_tensors_match(ranks, three_oracle_steps(tiny(saved.family))["parameters"], 1e-5)


@pytest.mark.skipif(find_spec("transformer_engine") is None, reason="needs Transformer Engine")
def test_precision_aware_moments_stay_close_and_resume(tiny, tmp_path):
    folder = tiny(num_hidden_layers=1)
    options = dict(use_precision_aware_optimizer=True, exp_avg_dtype="bf16", exp_avg_sq_dtype="bf16")
    plain = Case(dtype=torch.bfloat16)
    small = replace(plain, optimizer=options)
    [(expected, found)] = run_ranks(1, _three_steps_each, Model.find(str(folder)), [plain, small])
    assert found[2] == 8 and (found[0] - expected[0]).abs().mean() < OPTIM.lr / 20
    repeatable = replace(small, megatron=dict(full_determinism=True))
    [whole] = train_and_save(folder, repeatable, THREE_BATCHES)
    train_and_save(folder, repeatable, THREE_BATCHES[:2], tmp_path)
    [resumed] = train_and_save(tmp_path, repeatable, THREE_BATCHES[2:])
    assert all(torch.equal(one[-1], other[-1]) for one, other in zip(whole, resumed, strict=True))
