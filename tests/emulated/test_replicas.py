"""Several replicas on one null GPU, which read one inbox through CUDA IPC and divide the card's memory."""

import json
import re
from pathlib import Path

import pytest

from tests.emulated.launcher import on_null_gpu
from tests.emulated.support import SHAPE, assert_sglang_holds, assert_trained, train_watched

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "placement",
    [
        ["trainer.n_gpus_per_node=1"],
        ["trainer.n_gpus_per_node=2", "placement.pools={actor:1,rollout:1}"],
    ],
    ids=["shared", "separate"],
)
def test_both_replicas_of_a_gpu_hold_the_trained_weights(tiny, tmp_path, placement):
    model = tiny("qwen3", tie_word_embeddings=False, **SHAPE)
    rows = train_watched(model, tmp_path, "rollout.replicas_per_gpu=2", *placement)
    last = tmp_path / "seen/2"
    for folder in last, last / "tier-1":
        assert_sglang_holds(tmp_path / "run/final", folder, tp=1)
    assert_trained(rows, last, "grpo")
    released = ["kv_cache"] if len(placement) == 1 else []
    assert json.loads((last / "processes.json").read_text())["released"] == [released] * 2


@pytest.mark.parametrize(("replicas", "free_gib", "together_gib"), [(2, 64, 48), (1, 64, 48), (1, 50, 38)])
def test_replicas_divide_their_share_of_the_card_whatever_others_hold(tiny, replicas, free_gib, together_gib):
    """That is 0.6 of 80 GiB, unless it leaves less than 12 GiB to work in."""
    model = tiny("qwen3", num_key_value_heads=2, **SHAPE)
    script = Path(__file__).with_name("crowded_replica.py")
    output = on_null_gpu("python", script, model, replicas, free_gib, NULL_GPU_MODE="count", GLOO_SOCKET_IFNAME="lo")
    token_bytes = SHAPE["num_hidden_layers"] * 2 * 2 * SHAPE["head_dim"] * 2
    caches_gib = [int(tokens) * token_bytes / 2**30 for tokens in re.findall(r"cache: (\d+)", output)]
    assert caches_gib == pytest.approx([together_gib / replicas] * replicas, rel=0.01)
