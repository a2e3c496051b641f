"""verl's command lines and files."""

import ast
import inspect
import operator
from pathlib import Path

import pytest

from megaflow.algorithms.failures import ERROR, TIMEOUT
from megaflow.cli import main
from megaflow.config.keys import KEYS, SOURCES
from megaflow.config.load import load_config, read_settings
from megaflow.config.recipe import RECIPES
from megaflow.config.schema import Config
from megaflow.config.schema.distillation import DistillationConfig
from megaflow.config.schema.megatron import OptimizerOverrides
from megaflow.preflight.flow import load_flow
from megaflow.preflight.idle_keys import idle_keys
from megaflow.roles import specs

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]
RECOMPUTE = "actor.megatron.override_transformer_config.recompute"
# The 70 keys that verl's example scripts set most often, each with a value that is not our default.
SAME_NAME = f"""
data.train_files=a.parquet data.val_files=b.parquet data.train_batch_size=8 data.max_prompt_length=9
data.max_response_length=10 data.truncation=left data.filter_overlong_prompts=True algorithm.adv_estimator=grpo
algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.5 model.path=m actor.optim.lr=0.5
actor.ppo_mini_batch_size=4
actor.use_kl_loss=True actor.entropy_coeff=0.5 actor.ppo_max_token_len_per_gpu=99 actor.kl_loss_coef=0.5
actor.kl_loss_type=mse actor.ppo_micro_batch_size_per_gpu=3 actor.clip_ratio_low=0.5 actor.clip_ratio_high=0.5
actor.megatron.tensor_model_parallel_size=2 actor.megatron.pipeline_model_parallel_size=2
actor.megatron.param_offload=True actor.megatron.optimizer_offload=True actor.megatron.grad_offload=True
{RECOMPUTE}_granularity=full {RECOMPUTE}_method=uniform {RECOMPUTE}_num_layers=1
rollout.tensor_model_parallel_size=2 rollout.gpu_memory_utilization=0.6 rollout.n=5
rollout.log_prob_max_token_len_per_gpu=98 rollout.free_cache_engine=True ref.log_prob_max_token_len_per_gpu=97
ref.megatron.tensor_model_parallel_size=4 ref.megatron.pipeline_model_parallel_size=4 ref.megatron.param_offload=False
trainer.project_name=p trainer.experiment_name=e trainer.nnodes=2 trainer.n_gpus_per_node=8 trainer.test_freq=5
trainer.save_freq=20 trainer.total_epochs=15 trainer.critic_warmup=1 trainer.val_before_train=False
""".split()
MAPPED = {
    "trainer.logger=tensorboard": ("trainer.logger", ("tensorboard",)),
    "model.enable_gradient_checkpointing=True": (f"{RECOMPUTE}_granularity", "full"),
    "actor.use_dynamic_bsz=True": ("actor.ppo_micro_batch_size_per_gpu", None),
    "rollout.enable_chunked_prefill=False": ("rollout.engine_kwargs", {"sglang": {"chunked_prefill_size": -1}}),
    "rollout.enforce_eager=True": ("rollout.engine_kwargs", {"sglang": {"disable_cuda_graph": True}}),
    "rollout.max_num_batched_tokens=4096": ("rollout.engine_kwargs", {"sglang": {"chunked_prefill_size": 4096}}),
}
REPORTED = """
data.image_key=images model.use_remove_padding=True model_engine=dp actor.use_torch_compile=False actor.strategy=fsdp2
actor.fsdp_config.param_offload=True actor.fsdp_config.optimizer_offload=True actor.megatron.use_mbridge=True
rollout.name=vllm rollout.log_prob_use_dynamic_bsz=True rollout.log_prob_micro_batch_size_per_gpu=4
rollout.calculate_log_probs=True ref.log_prob_use_dynamic_bsz=True ref.fsdp_config.param_offload=True
ref.log_prob_micro_batch_size_per_gpu=4 trainer.balance_batch=False ray_kwargs.ray_init.runtime_env.py_executable=python
""".split()


def as_in_verl(text):
    return f"+actor_rollout_ref.{text}" if text.startswith(("actor.", "rollout.", "ref.", "model.")) else text


def value_of(config, key):
    return operator.attrgetter(key)(config)


def test_the_70_commonest_keys_are_all_accounted_for():
    assert len({text.partition("=")[0] for text in [*SAME_NAME, *MAPPED, *REPORTED]}) == 70
    config, faults, translation, _ = read_settings(None, [as_in_verl(text) for text in SAME_NAME + REPORTED])
    assert not faults
    for key, _, value in (text.partition("=") for text in SAME_NAME):
        assert str(value_of(config, key)) == value
    notes = list(translation.notes(most_keys=None))
    assert all(any(text.partition("=")[0] in note for note in notes) for text in REPORTED)
    assert notes[0].startswith(
        "model_engine=dp, actor.strategy=fsdp2, rollout.name=vllm: megaflow trains with Megatron"
    )
    for text, (key, value) in MAPPED.items():
        assert value_of(load_config(None, ["actor.ppo_micro_batch_size_per_gpu=3", as_in_verl(text)]), key) == value


def test_a_megatron_script_gets_no_word_about_engines():
    assert not list(
        read_settings(None, ["model_engine=megatron", "actor_rollout_ref.rollout.name=sglang"]).translation.notes()
    )


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        (["custom_reward_function.path=r.py"], "reward.custom_reward_function.path", "r.py"),
        (
            ["reward.reward_manager.name=batch", "reward_model.reward_manager=dapo"],
            "reward.reward_manager.name",
            "dapo",
        ),
        (
            ["reward.reward_manager.name=batch", "reward_model.reward_manager=null"],
            "reward.reward_manager.name",
            "batch",
        ),
        (["reward_model.model.path=rm"], "reward.reward_model.model_path", "rm"),
        (["+reward_model.reward_kwargs.max_resp_len=9"], "reward.reward_kwargs", {"max_resp_len": 9}),
        (["actor.clip_ratio=0.3"], "actor.clip_ratio_high", 0.3),
        (["actor_rollout_ref.rollout.response_length=9"], "data.max_response_length", 9),
        (["data.max_prompt_length=7", "rollout.prompt_length=${data.max_prompt_length}"], "data.max_prompt_length", 7),
        (["actor.optim.lr_warmup_steps=null", "engine.model_dtype=fp32"], "actor.optim.lr_warmup_steps", -1),
        (["actor.policy_loss.tau_pos=2", "model=hf_model", "actor.model_engine=megatron"], "actor.tau_pos", 2),
        (["+ray_kwargs.ray_init.runtime_env.env_vars.A=1"], "trainer.env_vars", {"A": 1}),
        (["reward.reward_manager.name=gdpo"], "reward.reward_manager.name", "naive"),
        (["reward.reward_manager={name:gdpo,module:{path:m.py}}"], "reward.reward_manager.name", "gdpo"),
        (["trainer.save_freq=after_each_epoch", "trainer.save_freq=-1"], "trainer.save_each_epoch", False),
        (
            ["trainer.save_freq=after_each_epoch", "trainer.test_freq=${trainer.save_freq}"],
            "trainer.test_each_epoch",
            True,
        ),
        (["actor_rollout_ref.actor.profiler.ranks=[3]"], "rollout.profiler.ranks", (3,)),
        (["rollout={name:vllm,tensor_model_parallel_size:2,expert_parallel_size:8}"], "rollout.data_parallel_size", 4),
        (["actor.shuffle=true"], "critic.shuffle", True),
        (["actor.grad_clip=2"], "actor.optim.clip_grad", 2),
        (["actor.optim={lr:2,min_lr_ratio:0.25}"], "actor.optim.min_lr", 0.5),
        (["rollout.val_kwargs={temperature:1,do_sample:false}"], "rollout.val_kwargs.temperature", 0),
        (["rollout.checkpoint_engine.backend=nccl"], "rollout.checkpoint_engine.backend", "auto"),
        (["model.partial_pretrain=m", "optim.lr=0.5"], "flow", "sft"),
        (["engine=megatron", "engine.tensor_model_parallel_size=2"], "actor.megatron.tensor_model_parallel_size", 2),
        (["optim.lr_scheduler=cosine", "flow=dpo"], "flow", "dpo"),
        (
            ["+actor.megatron.override_transformer_config.moe_router_dtype=fp64"],
            "ref.megatron.transformer_kwargs",
            {"moe_router_dtype": "fp64"},
        ),
        (["+ref.megatron.override_transformer_config.moe_router_dtype=fp64"], "actor.megatron.transformer_kwargs", {}),
    ],
)
def test_older_spellings_and_traps(overrides, key, value):
    assert value_of(load_config(None, overrides), key) == value


@pytest.mark.parametrize(
    ("on", "off", "feature"),
    [
        ("model.lora.r=32", "model.lora.r=0", "this spelling"),
        ("actor.optim.optimizer=muon", "actor.optim.optimizer=AdamW", "AdamW"),
        ("rollout.moe_tensor_parallel_size=2", "rollout.moe_tensor_parallel_size=1", "which is 1"),
    ],
)
def test_a_missing_feature_is_refused_only_if_it_is_on(on, off, feature):
    (fault,) = read_settings(None, [as_in_verl(on)]).faults
    assert on in fault and feature in fault
    loaded = read_settings(None, [as_in_verl(off)])
    assert not loaded.faults and off.partition("=")[0] in next(loaded.translation.notes())


def test_a_slip_does_not_turn_rl_into_sft():
    config, (fault,), *_ = read_settings("quickstart", ["optim.lr=1e-5"])
    assert config.flow == "rl" and "did you mean actor.optim.lr" in fault
    assert "flow=sft" in next(read_settings(None, ["optim.lr=1e-5"]).translation.notes())


def test_eval_and_generate_take_verls_spellings(capsys):
    assert main(["eval", "data.path=absent.jsonl", "custom_reward_function.path=absent.py"]) == 2
    assert main(["generate", "data.n_samples=4", "rollout.name=vllm", "rollout.response_length=9"]) == 2
    assert "no effect" not in capsys.readouterr().err


def test_a_verl_yaml_file_by_hydras_flags(tiny, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(f"""
hydra: {{searchpath: ["file://verl/trainer/config"]}}
defaults: [ppo_megatron_trainer, _self_]
data: {{train_batch_size: 6}}
actor_rollout_ref:
  hybrid_engine: true
  model: {{path: "{tiny()}"}}
  actor:
    _target_: verl.workers.config.McoreActorConfig
    use_dynamic_bsz: true
    ppo_mini_batch_size: ${{actor_rollout_ref.ref.log_prob_micro_batch_size}}
  ref: {{log_prob_micro_batch_size: 2}}
  rollout: {{name: "???", n: 4, engine_kwargs: {{vllm: {{swap_space: 4}}}}}}
critic:
  use_dynamic_bsz: ${{oc.select:actor_rollout_ref.actor.use_dynamic_bsz,false}}
""")
    assert main(["plan", f"--config-path={tmp_path}", "--config-name=mine.yaml"]) == 0
    plan = capsys.readouterr().out
    assert "6 prompts x 4 = 24 responses; 3 updates of 8" in plan
    assert all(key in plan for key in ("actor._target_", "hybrid_engine", "rollout.engine_kwargs.vllm.swap_space"))
    assert (
        main(["plan", "--config-path=config", "--config-name=ppo_megatron_trainer.yaml", f"model.path={tiny()}"]) == 0
    )


def test_a_key_that_this_run_does_not_read_is_named():
    def idle(*overrides, recipe=None):
        config = load_config(recipe, overrides)
        flow = load_flow(config)
        return list(idle_keys(config, flow, flow.roles_for(config)))

    assert idle("algorithm={adv_estimator:rloo,lam:0.9}", "critic.optim.lr=1", "actor.ppo_epochs=2") == [
        "not used, since this run has no critic: critic.optim.lr",
        "not used, since rloo does not read them: algorithm.lam",
    ]
    assert idle("flow=sft", "rollout.n=2") == ["not used, since flow=sft does not read them: rollout.n"]
    assert not [line for path in RECIPES.glob("*.yaml") for line in idle(recipe=path.stem)]


def test_no_key_goes_unread():
    """A name that several sections have must be read through its section's name, or by code that takes that section."""
    sources = [
        path.read_text() for path in ROOT.glob("megaflow/**/*.py") if "config" not in path.relative_to(ROOT).parts
    ]
    sources += map(inspect.getsource, (OptimizerOverrides, DistillationConfig))  # their properties read their keys
    reads = [
        (
            {
                node.attr
                for node in ast.walk(ast.parse(text))
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
            },
            text,
        )
        for text in sources
    ]
    unread = []
    for key in KEYS:
        *parents, name = key.replace("judge.", "rollout.").split(".") if key != "judge.model_path" else key.split(".")
        section = type(value_of(Config(), ".".join(parents))) if parents else object
        hints = [parents[-1] if parents else "config", *(base.__name__ for base in section.__mro__[:-1])]
        is_read = any(name in names and any(hint in text for hint in hints) for names, text in reads)
        if not is_read and not key.startswith("cost."):  # the code that reads `reward.*` reads those too
            unread.append(key)
    roles = [specs.ACTOR, specs.CRITIC, specs.REFERENCE, specs.scoring_model("reward")]
    by_their_whole_names = {key for role in roles for key in (role.path_key, role.budget_key)}
    by_their_whole_names |= {f"reward.max_{kind}_share" for kind in (TIMEOUT, ERROR)} | {"custom"}
    assert set(unread) - by_their_whole_names == {SOURCES[key] for key in KEYS if key.endswith("clip_ratio_low")}


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("actor.policy_loss.sigma", None),
        ("algorithm.grpo_reward_scale", None),
        ("trianer.seed", "trainer.seed"),
        ("actor.lr", "actor.optim.lr"),
        ("rollout.nn", "rollout.n"),
        ("rollout.tp", None),
        ("data.train_batchsize", "data.train_batch_size"),
    ],
)
def test_a_hint_names_only_a_key_of_a_like_name(key, hint):
    (fault,) = read_settings(None, [f"{key}=1"]).faults
    assert fault == f"{key} is not a known key" + (f"; did you mean {hint}?" if hint else "")
