"""Whole runs with LoRA: the sampler follows the adapters, and what is left behind loads in PEFT."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megaflow.cli import main
from megaflow.errors import UserError
from tests.asynchrony.support import GAP
from tests.lora.support import load_base, load_peft, random_adapter, stored
from tests.support.models import EOS
from tests.support.runs import megatron, tiny_run, train, train_recipe

KEYS = ["model.lora={rank:4,alpha:8}", "actor.optim.lr=2e-2", "actor.use_kl_loss=true"]
RELEASE = ["rollout.free_cache_engine=true", "actor.megatron={param_offload:true,optimizer_offload:true}"]


def test_grpo_resumes_at_another_layout_and_leaves_the_adapter_and_the_merged_model(shells, tiny, tmp_path, capsys):
    base = shutil.copytree(tiny("qwen3_moe"), tmp_path / "base")
    run = tmp_path / "run"
    unbroken = train(shells, base, tmp_path / "unbroken", *KEYS, *RELEASE)
    assert max(row[GAP] for row in unbroken) < 1e-4  # so the sampler has the base, and each update exactly once
    assert unbroken[0]["actor/kl_loss"] < 1e-9 and unbroken[2]["actor/kl_loss"] > 1e-3

    train(shells, base, tmp_path, *KEYS, megatron("actor", tp=2, ep=2), "trainer.stop_after_step=2")
    tensors = run / "global_step_2/actor/dist_ckpt"
    assert sum(path.stat().st_size for path in tensors.glob("*.distcp")) > 0
    assert b"embedding" not in (tensors / ".metadata").read_bytes()
    for change, cause in {
        "model.lora.rank=8": "they differ in rank",
        "model.lora.alpha=4": "they differ in alpha",
        "model.lora.rank=0": "trained with LoRA",
        f"model.path={tmp_path / 'unbroken/run/final'}": "adapters for other weights",
    }.items():
        with pytest.raises(UserError, match=cause), tiny_run(shells, base, tmp_path, *KEYS, change):
            pass

    moved = base.rename(tmp_path / "moved")
    rows = train(shells, moved, tmp_path, *KEYS, "trainer.save_freq=3")
    assert rows[2]["actor/grad_norm"] == pytest.approx(unbroken[2]["actor/grad_norm"], rel=1e-3)
    torch.testing.assert_close(stored(run / "adapter"), stored(tmp_path / "unbroken/run/adapter"), rtol=0, atol=1e-4)
    merged = load_peft(moved, run / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(load_base(run / "final").state_dict(), merged, rtol=0, atol=1e-6)
    assert transformers.AutoTokenizer.from_pretrained(run / "adapter").chat_template

    def convert(step, *options):
        capsys.readouterr()
        return main(["convert", str(run / step), str(tmp_path / "out"), "--overwrite", *map(str, options)])

    assert convert("global_step_2") == 2 and "name their base with --base" in capsys.readouterr().err
    assert convert("global_step_2", "--base", run / "final") == 2 and "is not the model" in capsys.readouterr().err
    assert convert("global_step_2", "--base", moved) == 0
    assert convert("global_step_3") == 0
    torch.testing.assert_close(*(load_file(its / "model.safetensors") for its in (tmp_path / "out", run / "final")))
    assert convert("global_step_3", "--to", "adapter") == 0
    for name in "adapter_config.json", "adapter_model.safetensors":
        assert (tmp_path / "out" / name).read_bytes() == (run / "adapter" / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_5", ["algorithm.adv_estimator=gae", "critic.model.lora.rank=2", "trainer.save_freq=3"]),
        ("deepseek_v3", ["actor.router_replay.mode=R3", "rollout.tensor_model_parallel_size=2"]),
        ("gpt_oss", ["placement.pools={actor:2,rollout:1}", megatron("actor", ep=2)]),
        ("gemma3", ["algorithm.max_staleness=1"]),
        ("llama", ["rollout.checkpoint_engine.backend=full", megatron("actor", pp=2)]),
    ],
)
def test_the_sampler_follows_from_a_peft_adapter_on(shells, tiny, tmp_path, family, keys):
    start = f"model.lora.adapter_path={random_adapter(tiny(family))}"
    rows = train(shells, tiny(family), tmp_path, start, *KEYS[1:], *keys)
    assert max(row.get(GAP, 0) for row in rows) < 1e-4 and rows[0]["actor/kl_loss"] > 1e-3


@pytest.mark.parametrize("recipe", ["dpo", pytest.param("kto", marks=pytest.mark.slow)])
def test_a_preference_flows_reference_is_the_base(shells, tiny, tmp_path, recipe):
    keys = ["trainer.total_training_steps=3", "data.val_files=null", "actor.optim.lr=1e-2", "model.lora.rank=4"]
    first, _, last = train_recipe(shells, recipe, tiny(), tmp_path, *keys)
    assert first["train/loss"] == pytest.approx({"dpo": 0.693147, "kto": 0.5}[recipe], abs=1e-5)
    assert last["train/loss"] < 0.95 * first["train/loss"]


def test_a_reward_model_trains_its_whole_head_and_peft_loads_that_too(shells, tiny, tmp_path):
    import peft

    base = tiny(pad_token_id=EOS)
    keys = ["trainer={total_training_steps:3,save_freq:3}", "data.val_files=null", "actor.optim.lr=1e-2"]
    train_recipe(shells, "reward_model", base, tmp_path, *keys, "model.lora.rank=4", megatron("actor", tp=2))
    assert main(["convert", str(tmp_path / "run/global_step_3"), str(tmp_path / "converted")]) == 0
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    tokens = torch.tensor([[1, 5, 6, 7]])
    expected = peft.PeftModel.from_pretrained(load(base, num_labels=1), tmp_path / "run/adapter")(tokens).logits
    assert expected.abs() > 1e-3
    for merged in "run/final", "converted":
        torch.testing.assert_close(load(tmp_path / merged)(tokens).logits, expected)
