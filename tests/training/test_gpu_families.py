"""The CUDA-only branches of the layers that Llama lacks: windows, sinks, latents, delta nets and replayed routes."""

import importlib
import sys
from dataclasses import replace

import pytest
import torch

from tests.replay import test_engine as replay
from tests.support.trees import episode_trees
from tests.training.harness import Case, assert_equals_oracle, train_engine, train_oracle

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
TREES = [episode_trees(0, episodes=1, calls=4)]
FAMILIES = ["qwen3_5_text", "qwen3_next", "deepseek_v3", "glm4_moe", "gemma3_text", "gpt_oss"]


@pytest.fixture(autouse=True)
def plain_oracle(monkeypatch):
    """transformers would take flash-linear-attention's kernels too, even on a CPU."""
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fla", None)
        for family in "qwen3_5", "qwen3_next":
            importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def two_layers(tiny, family):
    changes = dict(num_hidden_layers=2)
    if family == "glm4_moe":
        changes["first_k_dense_replace"] = 1
    elif family != "deepseek_v3":
        changes["layer_types"] = ["linear_attention" if "qwen" in family else "sliding_attention", "full_attention"]
    return tiny(family, **changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_float32_equals_transformers(tiny, family):
    folder = two_layers(tiny, family)
    assert_equals_oracle(train_engine(folder, Case(family, max_tokens=96), TREES), train_oracle(folder, TREES))


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_gradients_point_where_transformers_do(tiny, family):
    """Only bf16 reaches FlashAttention. A gradient that a kernel drops, such as a sink's, would point elsewhere."""
    folder = two_layers(tiny, family)
    [rank] = train_engine(folder, replace(Case(family, max_tokens=96), dtype=torch.bfloat16), TREES)
    expected = train_oracle(folder, TREES)
    assert (rank["outputs"]["log_probs"].values - expected["outputs"]["log_probs"].values).abs().mean() < 0.05
    for name, axis, start, gradient in rank["gradients"]:
        wanted = expected["gradients"][name].narrow(axis, start, gradient.shape[axis]).reshape(gradient.shape)
        if ".mlp." not in name and wanted.norm() > 1e-5:  # in bf16, a token may go to another expert
            assert (gradient - wanted).norm() < 0.3 * wanted.norm(), name


def test_routes_are_replayed_and_recorded(tiny):
    replay.test_gradients_are_those_on_the_given_routes_and_recorded_routes_are_the_routers(tiny, Case("qwen3_moe"))
