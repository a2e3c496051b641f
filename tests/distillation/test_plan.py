"""Teachers' keys, verl's spellings of them, and what `plan` refuses and counts."""

import json

import pytest

from megaflow.config.load import load_config, read_settings
from tests.distillation.support import TEACHER
from tests.planning.support import SHAPES
from tests.support.runs import tiny_overrides

pytestmark = pytest.mark.quick

LOSS = "distillation.distillation_loss"
FIRST = "distillation.teacher_models.teacher_model"
SECOND = "distillation.teacher_models.second"


@pytest.fixture
def keys(tiny, tmp_path):
    return [*tiny_overrides(tiny(), tmp_path), "distillation.enabled=true", f"{FIRST}.model_path={tiny(**TEACHER)}"]


@pytest.mark.parametrize(
    ("mistakes", "cause"),
    [
        ([f"{FIRST}.model_path=null"], f"{FIRST}.model_path is not set"),
        ([f"{FIRST}.model_pth=x"], f"did you mean {FIRST}.model_path?"),
        ([f"{FIRST}.megatron.tensor_model_parallel_size=3"], f"{FIRST}.megatron.tensor_model_parallel_size=3 does not"),
        ([f"{FIRST}.max_token_len_per_gpu=8"], f"over {FIRST}.max_token_len_per_gpu=8"),
        ([f"{LOSS}.loss_mode=forward"], "should be one of"),
        ([f"{LOSS}.loss_mode=k1"], "ignores the teacher"),
        ([f"{LOSS}={{loss_mode:reverse_kl_exact,use_policy_gradient:true}}"], "is no advantage"),
        ([f"{LOSS}={{use_policy_gradient:true,policy_loss_mode:best}}"], "policy_loss_mode=best"),
        ([f"{LOSS}={{loss_mode:forward_kl_topk,topk:102}}"], "over the model's vocabulary"),
        ([f"{LOSS}.use_task_rewards=false", "algorithm.use_kl_in_reward=true"], "set actor.use_kl_loss"),
        ([f"{LOSS}.use_policy_gradient=true", "flow=sft"], "needs a policy loss"),
        ([f"{LOSS}.use_task_rewards=false", "flow=rest"], "flow=rest chooses by the reward"),
        ([f"{LOSS}.use_task_rewards=false", "flow=safe_rlhf"], "weighs reward against cost"),
        ([f"{LOSS}.use_task_rewards=false", "algorithm.filter_groups.enable=true"], "enable chooses by the reward"),
        (["distillation.use_task_rewards=false"], "distillation.use_task_rewards is not a known key"),
        (["distillation.nnodes=1", "distillation.teacher_models=x"], "should be a valid dictionary"),
        (["flow=dpo"], "distillation is for prompts or conversations"),
        ([f"{SECOND}.model_path=${{model.path}}"], "needs a distillation.teacher_models.NAME.key of its own"),
        ([f"{SECOND}={{model_path:${{model.path}},key:a}}", f"{FIRST}.key=b"], "has 'toy' in the column 'data_source'"),
        (["distillation.teacher_models.ref.model_path=x"], "has the name of another role"),
    ],
)
def test_a_mistake_is_named(plan, keys, mistakes, cause):
    status, facts = plan(*keys, *mistakes)
    assert status == 2 and cause in "\n".join(facts["faults"])


def test_a_teacher_with_a_smaller_vocabulary_is_refused(plan, keys, tiny):
    status, facts = plan(*keys, f"{FIRST}.model_path={tiny(vocab_size=90)}")
    assert status == 2 and "smaller vocabulary" in facts["faults"][0]


def test_the_temperatures_are_stated_and_no_reward_needs_no_critic_or_group(plan, keys):
    more = [f"{LOSS}.use_task_rewards=false", "algorithm.adv_estimator=gae", "rollout={n:1,temperature:0.7}"]
    status, facts = plan(*keys, *more, "reward.custom_reward_function.path=null")
    assert (status, list(facts["roles"])) == (0, ["actor", "rollout", "teacher_model"])
    assert "the student at a temperature of 0.7 with the teacher at 0.7" in "\n".join(facts["notes"])


def test_each_conversation_has_to_have_a_teacher(plan, tiny, tmp_path):
    turns = [dict(role="user", content="1+1="), dict(role="assistant", content="2")]
    rows = [dict(messages=turns, topic=topic) for topic in ("sums", 7, "sums", "maps")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = [f"{name}={{model_path:${{model.path}},key:{key}}}" for name, key in ((FIRST, "sums"), (SECOND, 7))]
    keys += [f"data={{train_files:'{tmp_path / 'rows.jsonl'}',val_files:null,train_batch_size:2}}"]
    status, facts = plan("sft", f"model.path={tiny()}", "distillation={enabled:true,teacher_key:topic}", *keys)
    assert status == 2 and "4 has 'maps' in the column 'topic'" in facts["faults"][0]


def test_verls_servers_become_megatron_groups_on_nodes_of_their_own():
    keys = ["distillation={enabled:true,nnodes:1,n_gpus_per_node:4}", "trainer={nnodes:2,n_gpus_per_node:8}"]
    keys += [f"{FIRST}={{model_path:null,num_replicas:0}}", f"{SECOND}.model_path=x"]
    loaded = read_settings(None, [*keys, f"{SECOND}.inference={{tensor_model_parallel_size:2,name:vllm}}"])
    config = loaded.config
    assert not loaded.faults and config.distillation.teacher_names == ["second"]
    assert config.distillation.teacher_models["second"] == dict(
        model_path="x", megatron=dict(tensor_model_parallel_size=2)
    )
    assert (config.placement.pools, config.trainer.nnodes) == (dict(actor=[8, 8], teachers=[4]), 3)
    assert config.placement.roles == dict(second="teachers")
    assert not load_config(None, [*keys, "distillation.enabled=false"]).placement.pools


def test_the_plan_counts_the_teacher_and_its_head_on_the_student(plan):
    keys = ["grpo_8b_lora", f"model.path={SHAPES / 'Qwen3-8B'}", "data={train_files:null,val_files:null}"]
    keys += ["distillation.enabled=true", f"{FIRST}.model_path={SHAPES / 'Qwen3-32B'}"]

    def exact_bytes(mode):
        facts = plan(*keys, f"{LOSS}.loss_mode={mode}")[1]
        return {phase["role"]: phase["exact_bytes"] for phase in facts["memory"]["phases"]}, "\n".join(facts["notes"])

    (sampled, _), (exact, notes) = exact_bytes("k3"), exact_bytes("reverse_kl_exact")
    assert sampled["teacher_model"] == pytest.approx(2 * 32.8e9, rel=0.01)
    assert exact["actor"] - sampled["actor"] == 151936 * 5120 * 2
    assert "hidden states through the driver" in notes
