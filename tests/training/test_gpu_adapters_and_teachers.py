"""LoRA and distillation through the GPU's products, kernels and collectives."""

from dataclasses import replace

import pytest
import torch

from megaflow.models.hub import Model
from megaflow.models.lora import read_lora
from tests.distillation.support import TEACHER, dense, run_both
from tests.lora.support import random_adapter, stored, train_adapters, train_peft
from tests.support.ranks import run_ranks
from tests.training.harness import THREE_BATCHES, Case, assert_tensors_match

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
OFFLOAD = dict(param_offload=True, grad_offload=True, optimizer_offload=True)
ON_HOST = dict(optimizer_cpu_offload=True)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("qwen3_moe", dtype=torch.bfloat16, megatron=OFFLOAD), id="lora_in_bfloat16"),
        Case("qwen3_moe", tp=2, ep=2),
        Case("llama", pp=2, optimizer=ON_HOST, transformer=dict(recompute_granularity="full")),
    ],
    ids=str,
)
def test_adapters_follow_pefts(tiny, tmp_path, case):
    pytest.importorskip("peft")
    folder = tiny(case.family, num_hidden_layers=2)
    model = Model.find(str(folder))
    model = replace(model, spec=replace(model.spec, lora=read_lora(random_adapter(folder), model.spec)))
    ranks = run_ranks(case.world, train_adapters, model, case, THREE_BATCHES, tmp_path)
    expected = train_peft(folder, random_adapter(folder), THREE_BATCHES)
    if case.dtype == torch.float32:
        torch.testing.assert_close(stored(tmp_path / "adapter"), expected["adapters"], rtol=0, atol=1e-5)
    else:
        assert ranks[0]["norms"] == pytest.approx(expected["norms"], rel=0.1)
        for name, gradient in stored(tmp_path / "gradients").items():
            assert torch.cosine_similarity(gradient.flatten().float(), expected["gradients"][name].flatten(), 0) > 0.9


@pytest.mark.parametrize(
    ("mode", "case"),
    [
        pytest.param("reverse_kl_exact", Case(dtype=torch.bfloat16, megatron=OFFLOAD), id="teacher_in_bfloat16"),
        ("forward_kl_exact", Case(tp=2)),
        ("forward_kl_topk", Case(tp=2)),
    ],
    ids=str,
)
def test_a_divergence_follows_the_dense_one(tiny, mode, case, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    metrics, gradients = run_both(tiny(), case, tiny(**TEACHER), Case(dtype=case.dtype), mode)
    loss, expected = dense(tiny(), tiny(**TEACHER), mode)
    tolerance = 1e-5 if case.dtype == torch.float32 else 0.02
    assert metrics["distillation/loss"] == pytest.approx(loss, abs=tolerance)
    assert_tensors_match(gradients, expected, tolerance)
