"""What is refused or decided before Ray starts."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megaflow.algorithms.advantages import estimator_of
from megaflow.cli import main
from megaflow.config.load import load_config
from megaflow.flows.rl import rl
from megaflow.preflight.decisions import decided
from megaflow.preflight.placement import Placement
from megaflow.tracking.folder import RunFolder
from tests.support.runs import megatron, tiny_overrides, tiny_setup

pytestmark = pytest.mark.quick


@pytest.fixture
def refusal(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("megaflow.run.cluster.ray_session", lambda: pytest.fail("Ray was started"))

    def message(*overrides, model=None):
        arguments = [*tiny_overrides(model or tiny(), tmp_path), *overrides]
        capsys.readouterr()
        assert main(["train", *arguments]) == 2
        error = capsys.readouterr().err
        assert "Traceback" not in error
        return error

    return message


def test_a_layout_that_nine_heads_cannot_take_is_refused_with_those_they_can(refusal, tiny):
    model = tiny(num_attention_heads=9, num_key_value_heads=3, hidden_size=36, num_hidden_layers=6)
    message = refusal(megatron("actor", tp=2, pp=4), "rollout.tensor_model_parallel_size=2", model=model)
    assert "3 problems" in message and "1, 2, 3 or 6 stages" in message
    for key in "actor.megatron", "rollout":
        assert f"{key}.tensor_model_parallel_size=2 does not fit a model with 9 attention heads" in message
    assert message.count("it can be 1 or 3") == 2


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.path=null", "data.train_files=null"], "2 problems"),
        (["model.path=./absent"], "is not a folder"),
        (["rollout.n=1"], "rollout.n should be at least 2"),
        (["algorithm.adv_estimator=best"], "one of gae, grpo"),
        (["actor.ppo_mini_batch_size=3"], "it can be 1, 2, 4"),
        (["data.train_batch_size=9"], "over the 8 training rows"),
        (["data.max_response_length=200"], "over the model's context of 128"),
        (["actor.ppo_max_token_len_per_gpu=16"], "at least one whole sequence"),
        (
            ["actor.megatron.context_parallel_size=3"],
            "should divide the heads that a rank has at TP 1; it can be 1, 2 or 4",
        ),
        (["actor.megatron.virtual_pipeline_model_parallel_size=2"], "needs a pipeline"),
        ([megatron("actor", ep=2)], "no experts"),
        ([megatron("actor", tp=2), "trainer.n_gpus_per_node=3"], "should divide the 3 device(s)"),
        ([megatron("actor", tp=2), "trainer={nnodes:2,n_gpus_per_node:1}"], "TP stays in a node"),
        (["placement.pools={actor:1,spare:1}"], "no role is on placement.pools.spare"),
        (["placement.pools.a=1", "placement.roles={rollout:b,jury:a}"], "2 problems"),
        (["placement.pools={actor:2,rollout:2}", "trainer.n_gpus_per_node=2"], "ask for 4 devices"),
        (["placement.pools.a=0"], "number of devices"),
        (["trainer.device=cuda"], "finds no GPU"),
        (["trainer.critic_warmup=5"], "needs a critic"),
        (["rollout.engine_kwargs.sglang.tp_size=2"], "cannot be set"),
        (["rollout.engine_kwargs.sglang.page_sise=2"], "not an argument of SGLang"),
        (["trainer.resume_mode=resume_path"], "go together"),
        (["trainer.best_metric=acc"], "needs data.val_files"),
        (["trainer.best_metric=acc"], "set trainer.save_freq"),
        (["trainer.val_only=true"], "needs data.val_files"),
        (["trainer.env_vars.CUDA_VISIBLE_DEVICES=0"], "its own devices"),
        (["trainer.env_vars.LD_PRELOAD=a.so"], "export it"),
        (["trainer.env_vars.A=[1]"], "text or a number"),
        (["algorithm.adv_estimator=gdpo"], "needs algorithm.gdpo_reward_keys"),
        (["algorithm={adv_estimator:gdpo,gdpo_reward_keys:[a,b],gdpo_reward_weights:[1]}"], "one weight for each"),
        (["algorithm={adv_estimator:gdpo,gdpo_reward_keys:[a],use_kl_in_reward:true}"], "use actor.use_kl_loss"),
        (["actor.policy_loss.loss_mode=gpg", "algorithm.max_staleness=1"], "no ratio to the sampler"),
        (["algorithm.rollout_correction.loss_type=reinforce"], "needs bypass_mode"),
        (["algorithm.rollout_correction={rollout_rs:token_k2,rollout_rs_threshold:'1,2'}"], "one for each rule"),
        (["data.source_weights={toy:1,math:1}"], "has 'math', but the training rows' data sources are 'toy'"),
        (["data.source_weights={toy:-1}"], "at least 0"),
        (["data.source_weights={toy:0}"], "above 0"),
        (["data.curriculum=easy_first"], "one of rest_solved"),
        (["data.curriculum=rest_solved", "flow=sft"], "samples none"),
        (["data.train_files=reasoning_gym:chain_sums"], "not one of reasoning-gym's tasks"),
        (["data.train_files=reasoning_gym:chain_sum?terms=2"], "unexpected keyword argument 'terms'"),
        (["reward.scorer=last_number"], "both set"),
        (["reward.custom_reward_function.path=null"], "line 1: no built-in scorer covers the data source 'toy'"),
        (["flow=ppo"], "one of dpo, kto"),
        (["flow=absent.py:mine"], "absent.py is not a Python file"),
        (["algorithm.metrics=[entropy]"], "should be FILE.py:NAME"),
        (["actor.policy_loss.loss_mode=best"], "one of vanilla, gspo"),
        (["flow=safe_rlhf"], "needs a cost"),
        (["flow=rest", "algorithm.rest.thresholds=[1,0]"], "do not fall"),
        (["flow=kto", "data.train_batch_size=1"], "at least 2"),
        (["flow=dpo"], "line 1: there is no column 'chosen'"),
        (["reward.reward_model.enable=true"], "reward.reward_model.model_path is not set"),
        (["reward.reward_model={enable:true,model_path:'${model.path}'}"], "has no score.weight"),
        (["data.gen_batch_size=8"], "for dynamic sampling"),
        (["algorithm.rollout_correction={rollout_is:token,rollout_is_threshold:0.52}"], "such as 0.5_2.0"),
        (["rollout.n=1000000000"], "rollout.n=1000000000 should be at most"),
        (["rollout.n=60000", "data.train_batch_size=100"], "6000000 responses at once"),
        (["actor.megatron.transformer_kwargs.moe_expert_capacity_factor=1.0"], "capacity_factor=1.0 is refused"),
        (["actor.megatron.override_transformer_config.moe_token_dropping=true"], "dropping=True is refused"),
        (["actor.megatron.override_transformer_config.moe_input_jitter_eps=0.1"], "jitter_eps=0.1 is refused"),
        (["actor.megatron.override_transformer_config.softmax_type=off-by-one"], "off-by-one is refused"),
        (["actor.megatron.override_transformer_config.attn_logit_softcapping=30"], "softcapping=30 is refused"),
        (["algorithm.one_step_off_policy=true"], "a pool for the rollout alone"),
        (["trainer.default_local_dir=/proc/run"], "cannot write"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_exits_with_status_2_and_its_cause(refusal, overrides, cause):
    assert cause in refusal(*overrides)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(model_type="gpt2"), "the architecture gpt2 is not supported"),
        (dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)), "RoPE type dynamic"),
        (dict(attention_bias=True), "attention_bias=True"),
        (dict(quantization_config=dict(quant_method="fp8")), "quantization_config"),
        (dict(intermediate_size=64), "gate_proj.weight has the shape (48, 32)"),
        (dict(tie_word_embeddings=False), "lm_head.weight is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_model_is_refused_by_name(refusal, tiny, tmp_path, changes, cause):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    assert cause in refusal(model=folder)


def test_damaged_model_files_are_named(refusal, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    weights = folder / "model.safetensors"
    (folder / "tokenizer.json").unlink()
    assert "tokenizer" in refusal(model=folder)
    save_file(load_file(weights) | {"model.adapter.weight": torch.zeros(1)}, weights)
    assert "model.adapter.weight is unknown" in refusal(model=folder)
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "model.safetensors is missing, cut off or damaged" in refusal(model=folder)


def test_a_run_folder_is_neither_shared_nor_overwritten(refusal, tmp_path):
    other = RunFolder(str(tmp_path / "run"))
    other.log(1, {"kept": 1.0})
    assert "another run is writing" in refusal()
    other.close()
    assert "already holds a run, with no checkpoint" in refusal()
    assert (tmp_path / "run/metrics.jsonl").read_text() == '{"step": 1, "kept": 1.0}\n'


@pytest.mark.parametrize(
    ("overrides", "roles"),
    [
        ([], "actor rollout"),
        (["actor.use_kl_loss=true"], "actor ref rollout"),
        (["algorithm={adv_estimator:gae,use_kl_in_reward:true}"], "actor critic ref rollout"),
    ],
)
def test_roles_exist_only_when_the_algorithm_needs_them(tiny, tmp_path, overrides, roles):
    assert list(tiny_setup(tiny(), tmp_path, *overrides).placement.pool_of_role) == roles.split()


def test_both_kl_terms_together_get_a_notice(tiny, tmp_path, capsys):
    tiny_setup(tiny(), tmp_path, "actor.use_kl_loss=true", "algorithm.use_kl_in_reward=true")
    assert "applies twice" in capsys.readouterr().err


def test_pools_fill_nodes_and_a_sampler_with_its_own_keeps_its_memory():
    overrides = ["trainer={nnodes:3,n_gpus_per_node:8}", "placement.pools={train:20,rollout:4}"]
    config = load_config(None, overrides)
    placement = Placement.of(config, roles := rl.roles_for(config), gpus_here=0)
    assert placement == Placement(
        {"train": [8, 8, 4], "rollout": [4]}, {"actor": "train", "critic": "train", "rollout": "rollout"}
    )
    config = decided(config, "cuda", roles, placement, train_rows=4096)
    assert config.rollout.free_cache_engine is False
    assert (config.model.dtype, config.trainer.total_training_steps) == ("bfloat16", 120)


def test_editing_an_estimators_file_changes_the_next_run_and_not_this_one(tiny, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def estimate(batch, config):\n    return 'as it began'")
    algorithm = tiny_setup(tiny(), tmp_path, f"algorithm.adv_estimator={file}:estimate").config.algorithm
    file.unlink()
    assert estimator_of(algorithm)(None, None) == "as it began"
    file.write_text("def estimate(batch, config):\n    return 'edited'")
    assert estimator_of(algorithm)(None, None) == "as it began"
    tiny_setup(tiny(), tmp_path, f"algorithm.adv_estimator={file}:estimate")
    assert estimator_of(algorithm)(None, None) == "edited"


def test_megatrons_options_pass_at_their_defaults_or_if_they_only_tune(tiny, tmp_path):
    options = "{softmax_type:vanilla,moe_token_dropping:false,moe_input_jitter_eps:null,batch_p2p_comm:false}"
    setup = tiny_setup(tiny(), tmp_path, f"actor.megatron.override_transformer_config={options}")
    assert len(setup.config.actor.megatron.transformer_kwargs) >= 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 30}, "hidden size|implies"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"num_key_value_heads": 3}, "should divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({"num_hidden_layers": 5}, "layers.4.* is missing"),
        ({"vocab_size": "101"}, "vocab_size='101'"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
    ],
    ids=str,
)
def test_a_config_json_that_contradicts_its_weights_is_refused(refusal, tiny, tmp_path, changes, cause):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    assert re.search(cause, refusal(model=model))


@pytest.mark.parametrize(
    ("setting", "note"),
    [
        ("trainer.resume_from_path=somewhere", "trainer.resume_from_path is not used"),
        ("trainer.max_actor_ckpt_to_keep=1", "no checkpoint is due"),
        ("algorithm.rollout_correction={bypass_mode:true,rollout_is:token}", "only measured"),
    ],
)
def test_what_is_harmless_gets_a_note(tiny, tmp_path, setting, note):
    assert any(note in line for line in tiny_setup(tiny(), tmp_path, setting).notes)


def test_after_each_epoch_counts_the_rows_that_are_kept(tiny, tmp_path):
    keys = ["trainer={save_freq:after_each_epoch,test_freq:after_each_epoch}", "data.train_batch_size=2"]
    setup = tiny_setup(tiny(), tmp_path, *keys, "data.train_max_samples=6")
    assert (setup.config.trainer.save_freq, setup.config.trainer.test_freq) == (3, 3)
    lines = [int(row.origin.rpartition(" ")[2]) for row in setup.inputs.train]
    assert lines == sorted(set(lines)) != [1, 2, 3, 4, 5, 6]
    first = tiny_setup(tiny(), tmp_path, "data={train_max_samples:4,shuffle:false}").inputs.train
    assert [row.origin[-1] for row in first] == list("1234")
