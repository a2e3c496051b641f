"""The plan's estimates beside what one H100 measured. docs/performance.md describes each of those runs."""

import json

import pytest

from megaflow.preflight.memory import rates
from tests.planning.support import GSM8K_PROMPTS, QWEN3, QWEN3_SMALL, SHAPES, on_its_shape, seconds, within_a_fifth

DENSE = dict(model_type="qwen2", num_hidden_layers=28, hidden_size=1536, intermediate_size=8960, vocab_size=151936)
DENSE |= dict(num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True)
EIGHT_LAYERS = QWEN3 | dict(num_hidden_layers=8, tie_word_embeddings=True)
MOE = json.loads((SHAPES / "Qwen3-30B-A3B/config.json").read_text()) | dict(num_hidden_layers=12, num_experts=16)


def as_measured(recomputed):
    """The runs had these keys, which the plan would otherwise choose."""
    habits = "recompute_logits:true,param_offload:true,optimizer_offload:true"
    layers = f"override_transformer_config:{{recompute_granularity:{recomputed}}}"
    return ["actor.ppo_max_token_len_per_gpu=16384", f"actor.megatron={{{habits},{layers}}}"]


@pytest.fixture
def flash_attention_2(monkeypatch):
    """All runs but one trial had this kernel, so their estimates take its rate, from the same profile."""
    monkeypatch.setattr(rates, "ATTENTION_FLOPS", 250e12)


@pytest.fixture
def grpo(plan, tmp_path):
    """The plan of GRPO on one card, for a model's config, with micro-batches of 16,384 tokens."""

    def facts_of(config, *words):
        (tmp_path / "config.json").write_text(json.dumps(config))
        own = [f"model.path={tmp_path}", *as_measured("none")]
        status, facts = plan(*on_its_shape("grpo_0.5b"), *own, *words)
        assert status == 0
        return facts

    return facts_of


def test_a_step_of_qwen3_1_7b(grpo, flash_attention_2):
    facts = grpo(QWEN3_SMALL, "data.train_batch_size=64", GSM8K_PROMPTS, "--mean-response-length=445")
    phases = seconds(facts)
    assert facts["time"]["step_s"] == within_a_fifth(15.3)
    assert [phases["sampling"], phases["update"]] == within_a_fifth([8.7, 5.6])
    assert list(phases) == ["sampling", "update", "weight sync", "offloading"]


def test_a_step_of_qwen3_8b_with_lora_and_its_peak_memory(plan, flash_attention_2):
    _, facts = plan(
        *on_its_shape("grpo_8b_lora"), *as_measured("full"), GSM8K_PROMPTS, f"--mean-response-length={230_000 / 512}"
    )
    phases = seconds(facts)
    unneeded = 8.0 / 2  # the measured step also computed old log-probs for the first of its two mini-batches
    assert facts["time"]["step_s"] == within_a_fifth(50 - unneeded)
    assert [phases["sampling"], phases["old log-probs"], phases["update"]] == within_a_fifth(
        [17.5, 8.0 - unneeded, 23.4]
    )
    assert facts["roles"]["actor"]["estimated_peak_allocated_bytes"] == within_a_fifth(25 * 2**30)


def test_the_peak_memory_of_the_dense_model_without_recomputation(grpo):
    assert grpo(DENSE)["roles"]["actor"]["estimated_peak_allocated_bytes"] == within_a_fifth(67e9)


@pytest.mark.parametrize(
    ("config", "measured_ms"),
    [(DENSE, [1240, 638, 877, 1129]), (EIGHT_LAYERS, [1444, 726, 963, 1170]), (MOE, [964, 509, 769, 1050])],
    ids=["dense", "8b", "moe"],
)
def test_the_training_engines_benchmark(grpo, flash_attention_2, config, measured_ms):
    assert benchmark_ms(grpo, config) == within_a_fifth(measured_ms)


def test_the_trial_with_flash_attention_4(grpo):
    assert benchmark_ms(grpo, DENSE) == within_a_fifth([1210, 655, 756, 886])


def benchmark_ms(grpo, config):
    estimated_ms = []
    for prompts, prompt, samples, response in (
        (64, 256, 1, 768),
        (10, 1024, 8, 256),
        (4, 512, 1, 7680),
        (2, 512, 1, 15872),
    ):
        rows = f"data={{train_batch_size:{prompts},max_prompt_length:{2 * prompt},max_response_length:{response}}}"
        keys = [f"rollout.n={samples}", f"actor.ppo_mini_batch_size={prompts}", "algorithm.adv_estimator=remax"]
        facts = grpo(config, rows, *keys, f"--mean-response-length={response}")
        estimated_ms.append(1000 * seconds(facts)["update"])
    return estimated_ms


def test_the_plan_says_what_it_assumes_and_refuses_a_length_that_cannot_be(plan):
    words = on_its_shape("grpo_0.5b")
    assumed = plan(*words, as_json=False)[1]
    assert "prompts of 256 tokens and responses of 512" in assumed and "is an assumption" in assumed
    assert "SGLang's scheduler is slower than the GPU" in assumed
    assert "assumption" not in plan(*words, "--mean-response-length=1024", as_json=False)[1]
    for length in "0", "1025", "nan":
        status, text = plan(*words, f"--mean-response-length={length}", as_json=False)
        assert status == 2 and "should be from 1 to the longest, 1024" in text


def test_pools_work_at_once_only_where_the_flow_lets_them(plan):
    words = [*on_its_shape("grpo_0.5b"), "trainer.n_gpus_per_node=2", "placement.pools={actor:1,rollout:1}"]
    facts = plan(*words)[1]
    assert "offloading" not in seconds(facts)
    assert facts["time"]["step_s"] == pytest.approx(sum(seconds(facts).values()))
    ahead = plan(*words, "algorithm.max_staleness=2")[1]
    phases = seconds(ahead)
    assert ahead["time"]["step_s"] == pytest.approx(max(phases["sampling"], phases["update"]) + phases["weight sync"])
