"""The engine's CUDA-only branches: `launch/test.sh -m gpu`. Cases that need more GPUs than there are skip."""

from dataclasses import replace

import pytest
import torch

from megaflow.training.attention import Bucketed, VariableLength
from megaflow.training.packing import Pack
from tests.training.harness import (
    THREE_BATCHES,
    Case,
    assert_equals_oracle,
    assert_tensors_match,
    ragged_batch,
    three_oracle_steps,
    train_engine,
)
from tests.training.test_checkpoint import train_and_save

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CASES = [
    Case(),
    Case("qwen3", megatron=dict(param_offload=True, grad_offload=True, optimizer_offload=True)),
    Case("qwen3_moe"),
    Case("qwen2", tp=2),
    Case(pp=2, vpp=2),
    Case("mixtral", dp=2, ep=2),
    Case("qwen3", tp=2, pp=2, dp=2),
]


@pytest.mark.parametrize("share", [True, False])
def test_flash_attention_equals_sdpa(share):
    device = torch.device("cuda")
    pack = Pack.of(ragged_batch(0, [(300, (1, 2, 200, 77)), (5, (140,))]), share, 1, device)
    inputs = [torch.randn(len(pack.tokens), heads, 64, device=device).bfloat16() for heads in (8, 2, 2)]
    results = []
    for attend, dtype in (
        (VariableLength(pack.segments, device), torch.bfloat16),
        (Bucketed(pack.segments, torch.float32, device), torch.float32),
    ):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        out = attend(*leaves)
        results.append([tensor.float() for tensor in (out, *torch.autograd.grad(out, leaves, inputs[0].to(dtype)))])
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_float32_equals_transformers(tiny, case, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # Transformer Engine would multiply in TF32
    assert_equals_oracle(train_engine(tiny(case.family), case, THREE_BATCHES), three_oracle_steps(tiny(case.family)))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_bfloat16_stays_close_to_transformers(tiny, case):
    last = train_engine(tiny(case.family), replace(case, dtype=torch.bfloat16), THREE_BATCHES)[-1]
    expected = three_oracle_steps(tiny(case.family))
    gap = last["outputs"]["log_probs"].values - expected["outputs"].select(last["rows"])["log_probs"].values
    assert gap.abs().mean() < 0.05
    assert last["norms"] == pytest.approx(expected["norms"], rel=0.1)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_checkpoint_resumes_on_one_gpu(tiny, tmp_path, case, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    train_and_save(tiny(case.family), case, THREE_BATCHES[:2], tmp_path)
    ranks = train_and_save(tmp_path, Case(), THREE_BATCHES[2:])
    assert_tensors_match(ranks, three_oracle_steps(tiny(case.family))["parameters"], 1e-5)
