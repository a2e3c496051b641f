"""What the plan chooses where no key does. Each choice is held against its neighbours, given as keys."""

import pytest

from megaflow.config.load import load_config
from megaflow.preflight.review import review
from tests.planning.support import KEEPING, SHAPES, on_its_shape

GIB = 2**30
OVERRIDE = "actor.megatron.override_transformer_config"
TOKENS = "actor.ppo_max_token_len_per_gpu"
LORA = on_its_shape("grpo_8b_lora")
SMALL = [*on_its_shape("grpo_0.5b"), "rollout.replicas_per_gpu=1"]
LONG = [*on_its_shape("grpo_32b"), "data.max_response_length=32768"]


def bytes_of(facts, phase):
    [found] = (each for each in facts["memory"]["phases"] if each["phase"] == phase)
    return found["exact_bytes"] + found["estimated_bytes"]


def choices(facts):
    actor = facts["roles"]["actor"]
    return actor["max_tokens"], actor["recomputed_layers"], actor["recomputes_logits"], actor["offloads"]


def test_with_room_nothing_is_recomputed_and_the_micro_batch_fills_the_card(plan):
    status, facts = plan(*LORA)
    tokens, *others = choices(facts)
    assert (status, facts["notes"], others) == (0, [], [0, False, ["weights"]])
    larger = [f"{TOKENS}={tokens + 256}", KEEPING, "actor.megatron.recompute_logits=false"]
    assert bytes_of(facts, "update") <= 68 * GIB < bytes_of(plan(*LORA, *larger)[1], "update")
    assert f"The actor takes micro-batches of {tokens:,} tokens and offloads weights." in plan(*LORA, as_json=False)[1]


@pytest.mark.parametrize("words", [LONG, [*LORA, f"{TOKENS}=16384"]], ids=["a long sequence", "a given size"])
def test_only_as_many_layers_are_recomputed_as_must_be(plan, words):
    status, facts = plan(*words)
    tokens, layers, logits, _ = choices(facts)
    assert (status, facts["notes"], logits) == (0, [], True) and 0 < layers < 32
    assert tokens == 16384 or tokens >= 32768 + 512
    block = f"recompute_granularity:full,recompute_method:block,recompute_num_layers:{layers - 1}"
    fewer = [f"{TOKENS}={min(tokens, 32768 + 512)}", f"{OVERRIDE}={{{block}}}"]
    assert bytes_of(facts, "update") <= 68 * GIB < bytes_of(plan(*words, *fewer)[1], "update")


def test_what_the_sampler_has_room_for_stays_on_the_card(plan):
    assert choices(plan(*SMALL, "rollout.gpu_memory_utilization=0.5")[1])[3] == []
    facts = plan(*SMALL)[1]
    assert choices(facts)[3] == ["optimizer"]
    staying = plan(*SMALL, "actor.megatron.optimizer_offload=false")[1]
    assert bytes_of(facts, "generate") <= 76 * GIB < bytes_of(staying, "generate")


def test_a_role_with_its_own_gpus_offloads_nothing(plan):
    assert choices(plan(*LORA, "trainer.n_gpus_per_node=2", "placement.pools={actor:1,rollout:1}")[1])[3] == []


def test_keys_that_are_given_hold(plan):
    keys = "actor.megatron={recompute_logits:true,param_offload:true,grad_offload:true,optimizer_offload:false}"
    words = [*SMALL, keys, f"{TOKENS}=5000", f"{OVERRIDE}.recompute_granularity=full"]
    assert choices(plan(*words)[1]) == (5000, 24, True, ["weights", "gradients"])
    for spelling in KEEPING, "actor_rollout_ref.model.enable_gradient_checkpointing=False":
        facts = plan(*LONG, spelling)[1]
        assert choices(facts)[1] == 0 and "actor's update needs about" in facts["notes"][0]


def test_a_smaller_card_gets_leaner_choices(plan):
    status, facts = plan(*LORA, "trainer.gpu_memory_gb=40")
    assert status == 0 and choices(facts)[1] > 0 and bytes_of(facts, "update") <= 34 * GIB


def test_a_cpu_takes_the_plain_values_unless_a_sequence_needs_more(plan):
    on_cpu = [*SMALL, "trainer={device:cpu,n_gpus_per_node:1}"]
    assert choices(plan(*on_cpu)[1]) == (16384, 0, True, [])
    assert choices(plan(*on_cpu, "data={max_prompt_length:512,max_response_length:20000}")[1])[0] == 20736


def test_the_first_of_many_stages_is_planned_as_the_null_gpu_counted_it():
    """`benchmarks/long_sequences.py` played this rank. Each of its 16 micro-batches in flight keeps its output."""
    words = [f"model.path={SHAPES / 'Qwen3-32B'}", "data={train_files:null,val_files:null,max_response_length:32768}"]
    words += ["data.max_prompt_length=512", "trainer={nnodes:4,n_gpus_per_node:8,test_freq:-1}", f"{TOKENS}=33280"]
    words += ["actor.megatron.pipeline_model_parallel_size=16", "rollout.tensor_model_parallel_size=4"]
    words += ["actor.megatron.recompute_logits=true", f"{OVERRIDE}.recompute_granularity=full"]
    found = review(load_config("grpo_0.5b", words), is_plan=True)
    assert found.budget.peak_tensors(found.roles["actor"]) / GIB == pytest.approx(67.5, rel=0.03)
