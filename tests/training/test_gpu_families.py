"""The CUDA-only branches of the layers that Llama lacks: windows, sinks, latents, delta nets and replayed routes."""

from dataclasses import replace

import pytest
import torch

from tests.replay.harness import assert_routes_are_replayed_and_recorded
from tests.support.trees import episode_trees
from tests.training.harness import Case, assert_equals_oracle, train_engine, train_oracle
from tests.training.support import plain_oracle, two_layers  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
TREES = [episode_trees(0, episodes=1, calls=4)]
FAMILIES = ["qwen3_5_text", "qwen3_next", "deepseek_v3", "glm4_moe", "gemma3_text", "gpt_oss"]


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
    assert_routes_are_replayed_and_recorded(tiny, Case("qwen3_moe"))
