"""`model.override_config`."""

import json
import shutil

import pytest
import torch
import transformers

from megaflow.cli import main
from megaflow.config.load import read_settings
from megaflow.errors import UserError
from megaflow.models.hub import Model
from tests.asynchrony.support import GAP, trained_batches
from tests.models.support import AS_IN_VERL
from tests.support import oracle
from tests.support.runs import read_metrics, tiny_run, train

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


def edited_copy(model, folder, **rope):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= rope
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_both_engines_and_the_export_follow_a_changed_rope(shells, tiny, tmp_path):
    model = edited_copy(tiny("qwen2"), tmp_path / "model", rope_theta=500.0)
    keys = [AS_IN_VERL, "trainer={total_training_steps:1,save_freq:1}", "actor.use_kl_loss=true"]
    with tiny_run(shells, model, tmp_path, *keys) as run:
        batches = trained_batches(run)
        run.setup.flow(run)
    row = batches[1].select([0])
    tokens = row["prompts"].values.tolist(), row["responses"].values.tolist()
    expected, _ = oracle.score(oracle.load(edited_copy(model, tmp_path / "edited", **YARN)), *tokens)
    for name in "rollout_log_probs", "ref_log_probs":
        torch.testing.assert_close(row[name].values, expected, rtol=0, atol=1e-4)
    assert (oracle.score(oracle.load(model), *tokens)[0] - expected).abs().max() > 1e-3
    assert read_metrics(tmp_path / "run")[0][GAP] < 1e-4
    for folder in "final", "global_step_1/actor/huggingface":
        exported = transformers.AutoConfig.from_pretrained(tmp_path / "run" / folder).rope_parameters
        assert exported.items() >= (YARN | {"rope_theta": 500}).items()


def test_scaling_can_be_turned_off_and_keeps_its_older_name_while_it_is_on(tiny, tmp_path):
    scaled = str(edited_copy(tiny(), tmp_path / "scaled", **YARN))
    assert Model.find(scaled).spec != Model.find(str(tiny())).spec
    for off in None, {"rope_type": "default"}:
        changes = {"rope_scaling": off, "output_router_logits": False}
        assert Model.find(scaled, config_changes=changes).spec == Model.find(str(tiny())).spec
    assert Model.find(scaled, config_changes={"rope_theta": 7}).config()["rope_scaling"]["type"] == "yarn"


def test_what_changes_nothing_gets_a_note_and_dropout_is_refused():
    harmless = "attn_implementation=sdpa", "attention_dropout=0.", "embd_pdrop=0", "moe_config.freeze_moe_router=false"
    words = [f"+model.override_config.{word}" for word in (*harmless, "model_config.max_position_embeddings=9")]
    config, faults, *_ = read_settings(None, words)
    assert not faults and config.model.override_config == {"max_position_embeddings": 9}
    assert not read_settings(None, ["actor_rollout_ref.model.override_config=null"]).faults
    assert "dropout" in read_settings(None, ["model.override_config.attention_dropout=0.1"]).faults[0]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"max_position_embedding": 9}, "is not a setting of this model"),
        ("llama", {"hidden_size": 128}, "config.json implies"),
        ("llama", {"eos_token_id": 1}, "cannot be changed"),
        ("llama", {"rope_scaling": {"factor": 2}}, "both a factor and a rope_type"),
        ("llama", {"rope_scaling": YARN | {"orignal_max_position_embeddings": 8}}, "the setting orignal_"),
        ("llama", {"rope_scaling": YARN | {"factor": "4"}}, "a number above 0"),
        ("llama", {"rope_theta": 0}, "a number above 0"),
        ("llama", {"rope_scaling": "yarn"}, "should be a mapping"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type dynamic is not supported"),
        ("gemma3_text", {"rope_theta": 5}, "differs between layers"),
    ],
)
def test_a_change_that_cannot_be_followed_is_refused(tiny, family, changes, cause):
    with pytest.raises(UserError, match=cause):
        Model.find(str(tiny(family)), config_changes=changes)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5", "gpt_oss"])
def test_a_lora_run_of_another_family_follows_a_change_through_to_convert(shells, tiny, tmp_path, family):
    keys = ["model.override_config.rope_theta=7.0", "model.lora.rank=2", "trainer={total_training_steps:1,save_freq:1}"]
    assert train(shells, tiny(family), tmp_path, *keys)[0][GAP] < 1e-4
    assert main(["convert", str(tmp_path / "run/global_step_1"), str(tmp_path / "merged")]) == 0
    for folder in "run/final", "merged":
        config = transformers.AutoConfig.from_pretrained(tmp_path / folder).get_text_config()
        assert config.rope_parameters["rope_theta"] == 7
