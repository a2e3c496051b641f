"""SGLang's paths with its default graphs, against transformers. Undoing a precaution has to show on the null GPU."""

import json
from pathlib import Path

import pytest

from tests.emulated.launcher import on_null_gpu, pytest_on_null_gpu
from tests.emulated.support import DENSE, SHAPES

R3_WITH_DP = dict(data_parallel_size=2, expert_parallel_size=2, enable_rollout_routing_replay=True)


@pytest.fixture
def replica(tiny):
    def run(family, keys, *fault):
        command = Path(__file__).with_name("lone_replica.py"), tiny(family, **DENSE | SHAPES[family]), json.dumps(keys)
        return on_null_gpu("python", *command, *fault, fails=bool(fault), GLOO_SOCKET_IFNAME="lo")

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma3_text", {}),
        ("deepseek_v3", R3_WITH_DP),
        ("qwen3", dict(deterministic=True, top_p=0.9)),
    ],
)
def test_every_path_agrees_with_transformers_after_a_release(replica, family, keys):
    paths = json.loads(replica(family, keys).partition("agreed:")[2].splitlines()[0])
    kinds = "decoding", "prefill", "prefill from the cache"
    assert set(paths) == {f"{kind} {manner} graphs" for kind in kinds for manner in ("with", "without")}


def test_the_fused_samplers_kernels():
    pytest_on_null_gpu("tests/rollout/test_gpu_draw.py")


@pytest.mark.slow
def test_a_replica_whose_sampler_draws_wrongly_does_not_start(replica):
    assert "draws other tokens or log-probs than the same on the CPU" in replica("qwen3", {}, "draw_with_one_seed")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{}, {"cuda_graph_max_bs_prefill": 8}], ids=["all_graphs", "small_graphs"])
def test_a_scale_outside_the_inner_model_is_refused_for_the_paths_with_graphs(replica, arguments):
    output = replica("gemma3_text", {"engine_kwargs": arguments}, "scale_outside_the_graph")
    assert "replica 0: prefill with graphs differs from prefill without graphs" in output
    assert "without graphs differs" not in output


@pytest.mark.slow
def test_unmapping_without_a_wait_is_a_race(replica):
    assert "race: memory is unmapped while work" in replica("qwen3", {}, "unmap_at_once")


@pytest.mark.slow
def test_routes_cannot_be_taken_from_a_prefill_graph_under_dp_attention(replica):
    """Once this passes without an error, see whether SGLang gives each DP group its own routes there."""
    assert "local_start_pos = dp_rank * cuda_graph_batch" in replica("deepseek_v3", R3_WITH_DP, "keep_prefill_graphs")


@pytest.mark.slow
def test_routed_experts_that_overwrite_the_shared_experts_input_are_refused(replica):
    assert "replica 0: decoding with graphs differs" in replica("deepseek_v3", {}, "overwrite_the_input")
