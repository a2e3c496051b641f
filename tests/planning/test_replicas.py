"""The plan's choice of replicas for each GPU, and what it counts for them."""

import json

import pytest

from megaflow.preflight.memory import fitting
from tests.planning.support import GSM8K_PROMPTS, QWEN3_SMALL, on_its_shape, seconds, within_a_fifth

pytestmark = pytest.mark.quick

GIB = 2**30
SMOL = dict(model_type="llama", num_hidden_layers=30, hidden_size=576, intermediate_size=1536, vocab_size=49152)
SMOL |= dict(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, max_position_embeddings=8192)


@pytest.fixture
def planned(plan, tmp_path):
    """The plan of GRPO on one card, with 256 prompts of 8 responses unless the words say otherwise."""

    def facts_of(config, *words, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        own = [f"model.path={tmp_path}", "actor.ppo_max_token_len_per_gpu=16384", "data.train_batch_size=256"]
        return plan(*on_its_shape("grpo_0.5b"), *own, GSM8K_PROMPTS, *words, **options)[1]

    return facts_of


def per_gpu(facts):
    assert not facts["faults"]
    return facts["roles"]["rollout"]["layout"].get("replicas_per_gpu", 1)


def totals(facts):
    return {each["phase"]: each["exact_bytes"] + each["estimated_bytes"] for each in facts["memory"]["phases"]}


def test_only_a_gpu_that_would_wait_for_its_scheduler_gets_further_replicas(planned):
    assert per_gpu(planned(SMOL)) == 3
    assert "replicas 3 replicas_per_gpu 3" in planned(SMOL, as_json=False)
    assert per_gpu(planned(QWEN3_SMALL, "data.train_batch_size=64")) == 1
    assert per_gpu(planned(SMOL, "data.train_batch_size=8", "actor.ppo_mini_batch_size=8")) == 1
    assert per_gpu(planned(SMOL, "data.max_response_length=8")) == 1
    assert per_gpu(planned(SMOL, "trainer.device=cpu")) == 1
    assert per_gpu(planned(SMOL, "rollout.replicas_per_gpu=1")) == 1
    assert per_gpu(planned(SMOL, "trainer.n_gpus_per_node=3", "rollout.tensor_model_parallel_size=3")) == 1


def test_the_choice_leaves_every_phase_room_on_the_card(planned):
    tight = SMOL, "trainer.gpu_memory_gb=24"
    facts = planned(*tight, "actor.ppo_max_token_len_per_gpu=4096")
    assert per_gpu(facts) < 3 and all(phase["fits"] for phase in facts["memory"]["phases"])
    forced = planned(*tight, "actor.ppo_max_token_len_per_gpu=4096", "rollout.replicas_per_gpu=3")
    assert any("with rollout.replicas_per_gpu=3" in note for note in forced["notes"])
    assert any("rollout.replicas_per_gpu=1" in layout for layout in forced["layouts"])


def test_the_trainer_is_fitted_to_what_the_replicas_leave(planned):
    words = SMOL, "trainer.gpu_memory_gb=48", "actor.ppo_max_token_len_per_gpu=null"
    chosen, one = planned(*words), planned(*words, "rollout.replicas_per_gpu=1")
    assert per_gpu(chosen) == 2  # a third would leave sampling no margin
    assert chosen["roles"]["actor"]["recomputed_layers"] > one["roles"]["actor"]["recomputed_layers"]
    assert totals(chosen)["update"] <= 0.85 * 48 * GIB


@pytest.mark.parametrize(("cores", "gib", "expected"), [(16, 128, 4), (6, 128, 2), (2, 128, 1), (16, 20, 2)])
def test_the_choice_minds_this_hosts_cores_and_memory(planned, monkeypatch, cores, gib, expected):
    monkeypatch.setattr(fitting, "runs_on_gpus_here", lambda config: True)
    monkeypatch.setattr(fitting, "host_memory", lambda: gib * GIB)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    assert per_gpu(planned(SMOL)) == expected


def test_each_replica_counts_in_memory_and_in_the_sync(planned):
    one, three = (planned(SMOL, f"rollout.replicas_per_gpu={count}") for count in (1, 3))
    assert totals(three)["update"] - totals(one)["update"] > 2 * 3 * GIB  # contexts and graphs
    assert three["host_memory"]["processes_bytes"] - one["host_memory"]["processes_bytes"] == 2 * 6 * GIB
    tokens = [facts["roles"]["rollout"]["estimated_cache_tokens"] for facts in (one, three)]
    assert 0.98 * tokens[0] < 3 * tokens[1] < tokens[0]
    assert three["sync"]["bytes_received"] == 3 * one["sync"]["bytes_received"]
    assert three["sync"]["bytes_sent"] == one["sync"]["bytes_sent"]


@pytest.mark.parametrize(("count", "measured_s"), [(1, 27), (3, 11.5)])
def test_the_sampling_time_beside_an_h100(planned, count, measured_s):
    """The three were runs of their own on one card, each with a third of the prompts."""
    facts = planned(SMOL, f"rollout.replicas_per_gpu={count}", f"--mean-response-length={810_000 / 2048}")
    assert seconds(facts)["sampling"] == within_a_fifth(measured_s)


def test_replicas_of_several_devices_cannot_share_them(planned):
    words = "trainer.n_gpus_per_node=3", "rollout.tensor_model_parallel_size=3", "rollout.replicas_per_gpu=2"
    assert "rollout.replicas_per_gpu=2 needs replicas of one device" in planned(SMOL, *words)["faults"][0]
    assert "rollout.replicas_per_gpu" in str(planned(SMOL, "rollout.replicas_per_gpu=0", as_json=False))
