"""What `plan` says of long sequences and large jobs."""

import pytest

from megaflow.config.load import load_config, read_settings
from megaflow.weights.layout import layers_by_chunk
from tests.planning.support import KEEPING, SHAPES, on_its_shape
from tests.support.runs import megatron

pytestmark = pytest.mark.quick

GIB = 2**30
OVERRIDE = "actor.megatron.override_transformer_config"
LONG = [*on_its_shape("grpo_32b"), "data.max_response_length=32768", "actor.ppo_max_token_len_per_gpu=34816", KEEPING]
OPTIMIZER = "actor.optim.override_optimizer_config"


def peak(facts):
    phases = facts["memory"]["phases"]
    return max(each["exact_bytes"] + each["estimated_bytes"] for each in phases if each["role"] != "rollout")


def test_the_smallest_change_comes_first_and_the_last_line_agrees(plan):
    status, facts = plan(*LONG)
    assert status == 0 and facts["layouts"][0] == [f"{OVERRIDE}.recompute_granularity=full"]
    first, *fastest = (estimate["step_s"] for estimate in facts["layout_estimates"])
    assert fastest == sorted(fastest) and fastest[0] <= first
    for overrides, estimate in zip(facts["layouts"], facts["layout_estimates"], strict=True):
        assert peak(plan(*LONG, *overrides)[1]) == pytest.approx(estimate["peak_bytes"], abs=2)
        assert estimate["peak_bytes"] <= 68 * GIB
    text = plan(*LONG, as_json=False)[1]
    assert "No faults found" not in text and "runs out of memory in the actor's update" in text.splitlines()[-1]


@pytest.mark.parametrize("pinned", [[], [megatron("ref"), "rollout.log_prob_max_token_len_per_gpu=8192"]])
def test_the_reference_is_sharded_and_tp_stays_within_the_kv_heads(plan, pinned):
    words = [*LONG, f"model.path={SHAPES / 'Qwen3-30B-A3B'}", "actor.use_kl_loss=true", *pinned]
    status, facts = plan(*words, *plan(*words)[1]["layouts"][0])
    assert (status, facts["notes"], facts["layouts"]) == (0, [], [])
    assert facts["roles"]["actor"]["layout"]["TP"] <= 4
    assert pinned or facts["roles"]["ref"]["layout"] == facts["roles"]["actor"]["layout"]


def test_a_role_that_only_just_fits_gets_room_too(plan):
    words = [*on_its_shape("grpo_30b_a3b"), "actor.ppo_max_token_len_per_gpu=65536"]
    assert 68 * GIB < peak(plan(*words)[1]) < 80 * GIB
    estimates = plan(*words, "rollout.tensor_model_parallel_size=3")[1]["layout_estimates"]
    assert estimates and all(estimate["peak_bytes"] <= 68 * GIB for estimate in estimates)


def test_a_cache_that_holds_few_sequences_gets_a_note(plan):
    words = on_its_shape("grpo_32b_32k")
    [note] = plan(*words, "rollout.tensor_model_parallel_size=2")[1]["notes"]
    assert "holds only 5 whole sequence(s) of 34,816 tokens" in note  # 25.5 GiB, at 128 KiB a token
    words += ["rollout.tensor_model_parallel_size=1"]
    assert plan(*words, *plan(*words)[1]["layouts"][0])[1]["notes"] == []


def test_an_optimizer_on_the_host_moves_from_the_device_to_the_node(plan):
    words = [*on_its_shape("grpo_32b_32k"), "actor.megatron.optimizer_offload=false"]
    before = plan(*words)[1]
    after = plan(*words, f"+actor_rollout_ref.{OPTIMIZER}.optimizer_cpu_offload=True")[1]
    [held] = before["roles"]["actor"]["bytes_by_stage"]
    assert after["roles"]["actor"]["bytes_by_stage"] == [held | dict(optimizer=0)]
    more = after["host_memory"]["offloaded_bytes"] - before["host_memory"]["offloaded_bytes"]
    assert more == pytest.approx(8 * held["optimizer"] * 16 / 12)


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ([f"{OPTIMIZER}={{use_precision_aware_optimizer:true,exp_avg_dtype:bf16}}"], "needs GPUs and Transformer Eng"),
        ([f"{OPTIMIZER}={{use_precision_aware_optimizer:true,exp_avg_dtype:fp8}}"], "fp32, bf16"),
        ([f"{OPTIMIZER}.main_grads_dtype=bf16"], "this option of it"),
        ([f"{OVERRIDE}.pipeline_model_parallel_layout=Et*63L"], "a t for each of the model's 64 layers"),
        ([f"{OVERRIDE}.pipeline_model_parallel_layout='Et*32||t*32|L'", megatron("actor", pp=4)], "may have no t"),
        (["actor.megatron.context_parallel_size=16"], "TP 4 x CP 16 x PP 1 should divide the 32"),
    ],
)
def test_what_cannot_work_is_refused(plan, words, fault):
    status, facts = plan(*on_its_shape("grpo_32b_32k"), *words)
    assert status == 2 and fault in facts["faults"][0]


def test_ulysses_is_context_parallelism_and_its_default_of_one_sets_nothing():
    given = ["actor.fsdp_config.ulysses_sequence_parallel_size=4", "ref.ulysses_sequence_parallel_size=1"]
    config = load_config(None, [*given, "critic.ulysses_sequence_parallel_size=2"])
    assert [role.megatron.context_parallel_size for role in (config.actor, config.ref, config.critic)] == [4, 4, 2]
    both = read_settings(None, [*given, "actor.megatron.context_parallel_size=1"])
    assert both.config.actor.megatron.context_parallel_size == 1
    assert "is passed over" in next(both.translation.notes())
    sft = read_settings(None, ["engine.ulysses_sequence_parallel_size=2"]).config
    assert sft.actor.megatron.context_parallel_size == 2


def test_megatrons_notation_of_a_pipeline():
    assert layers_by_chunk("Et*3|(tt|)*29,m|L") == (3, *[2] * 29, 0, 0)
    assert [layers_by_chunk(text) for text in ("tt|tt", "Etx|L", "E((t*9999)*9999)*9999L")] == [None] * 3
