"""LoRA's keys in both of verl's spellings, the adapters that are refused, and the merge in bf16."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megaflow.config.load import load_config, read_settings
from megaflow.errors import UserError
from megaflow.models.hub import Model
from megaflow.models.lora import fingerprint
from megaflow.weights.merging import LowRank
from tests.lora.support import random_adapter, with_lora
from tests.planning.support import on_its_shape

pytestmark = pytest.mark.quick

FSDP = "actor_rollout_ref.model."


def modules(folder, *keys):
    targets = with_lora(folder, "model.lora.rank=2", *keys).spec.lora.targets
    return sorted({target.name.split(".", 3)[3] for target in targets}), {target.layer for target in targets}


def test_each_spelling_has_its_own_defaults(tiny):
    def settings(*keys):
        lora = with_lora(tiny(), *keys).spec.lora
        return lora.rank, lora.alpha, lora.start, len(lora.targets)

    assert settings(f"{FSDP}lora_rank=8") == (8, 16, "kaiming", 28)
    assert settings(f"{FSDP}lora.rank=8") == (8, 32, "xavier", 28)
    assert settings(f"{FSDP}lora_rank=8", f"{FSDP}lora_alpha=4", f"{FSDP}target_modules=[q_proj]") == (
        8,
        4,
        "kaiming",
        4,
    )
    # A whole config of verl's has the other spelling's defaults too.
    assert settings("model={lora_rank:8,lora_alpha:16,target_modules:all-linear,lora:{rank:0,alpha:32}}")[:2] == (8, 16)
    assert settings("model={lora_rank:0,lora_alpha:16,lora:{rank:4,alpha:32,dropout:0.0,merge:false}}")[:2] == (4, 32)
    assert load_config(None, ["critic.model.lora_rank=3"]).critic.model.lora.rank == 3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["model.lora_rank=8", "model.lora.rank=4"], "use one spelling"),
        (["model.lora={rank:4,dropout:0.1}"], "without dropout"),
        (["model.lora={rank:4,type:dora}"], "model.lora.type=dora cannot be had"),
        (["model.lora.r=16"], "it is model.lora.rank"),
        (["model.lora={rank:4,target_module:[q_proj]}"], "did you mean model.lora.target_modules?"),
        (["model.lora_rank=-1"], "should be at least 0"),
    ],
)
def test_what_we_lack_is_refused(keys, cause):
    assert cause in read_settings(None, keys).faults[0]


def test_what_we_lack_is_harmless_while_lora_is_off():
    assert not read_settings(None, ["model.lora={dropout:0.1,type:dora}", "model.lora_alpha=3"]).faults


def test_modules_are_chosen_by_pefts_names_by_megatrons_or_by_a_regex(tiny):
    chosen = "model.lora.target_modules="
    assert modules(tiny(), f"{chosen}[linear_proj,up_proj]")[0] == ["mlp.up_proj", "self_attn.o_proj"]
    assert modules(tiny(), rf"{chosen}'.*layers\.[01]\..*v_proj'") == (["self_attn.v_proj"], {0, 1})
    assert modules(tiny("mixtral"), f"{chosen}[w1,w3]")[0] == ["mlp.experts.gate_up_proj"]
    assert modules(tiny("qwen3_moe"), f"{chosen}[gate_proj,up_proj]")[0] == ["mlp.experts.gate_up_proj"]
    without_experts = modules(tiny("qwen3_next"), "model.lora.exclude_modules='.*experts.*'")[0]
    assert "mlp.shared_expert.up_proj" in without_experts and "mlp.experts.down_proj" not in without_experts
    assert "self_attn.o_proj" in modules(tiny("deepseek_v3"), f"{chosen}[linear_qkv,linear_proj]")[0]


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("target_modules=[q_proj,vproj]", "'vproj', which matches nothing; .* self_attn.v_proj"),
        ("target_modules=[lm_head]", "matches nothing"),
        ("target_modules='*.q_proj'", "is no regex"),
        ("target_modules=[up_proj]", "both gate_proj and up_proj"),
        ("exclude_modules=all-linear", "leaves no module"),
        ("alpha=0", "should be above 0"),
    ],
)
def test_a_choice_that_would_train_less_than_it_says_is_refused(tiny, key, cause):
    with pytest.raises(UserError, match=cause):
        modules(tiny("qwen3_moe"), f"model.lora.{key}")


@pytest.mark.parametrize(
    ("settings", "tensor", "cause"),
    [
        (dict(use_dora=True), None, "only plain LoRA"),
        (dict(init_lora_weights="pissa_niter_4"), None, "changes the base"),
        (dict(r=5), None, "has the shape"),
        (dict(r=None), None, "is damaged"),
        ({}, "base_model.model.lm_head.lora_A.weight", "lm_head.lora_A.weight has no place"),
    ],
)
def test_an_adapter_that_would_not_be_applied_whole_is_refused(tiny, tmp_path, settings, tensor, cause):
    adapter = shutil.copytree(random_adapter(tiny()), tmp_path / "adapter")
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings), encoding="utf-8-sig")
    save_file(load_file(weights) | ({tensor: torch.ones(3, 32)} if tensor else {}), weights)
    with pytest.raises(UserError, match=cause):
        with_lora(tiny(), f"model.lora_adapter_path={adapter}")


def test_an_adapters_own_settings_hold_and_it_is_no_model(tiny):
    adapter = random_adapter(tiny())
    assert with_lora(tiny(), f"model.lora_adapter_path={adapter}", "model.lora_rank=3").spec.lora.alpha == 5
    with pytest.raises(UserError, match="has 3; leave the key out"):
        with_lora(tiny(), f"model.lora={{adapter_path:'{adapter}',rank:8}}")
    with pytest.raises(UserError, match="this is an adapter"):
        Model.find(str(adapter))


def test_a_base_is_known_in_another_type_but_not_after_a_change(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(base / "model.safetensors").items()}
    save_file(tensors, base / "model.safetensors")
    assert fingerprint(Model.find(str(base))) == fingerprint(Model.find(str(tiny())))
    tensors["model.layers.2.self_attn.v_proj.weight"] *= 1.01
    save_file(tensors, base / "model.safetensors")
    assert fingerprint(Model.find(str(base))) != fingerprint(Model.find(str(tiny())))


def test_a_merge_in_bf16_keeps_an_update_that_plain_rounding_loses_however_it_is_cut():
    torch.manual_seed(0)
    base = (0.02 + 0.01 * torch.rand(512, 768)).mul(torch.randn(512, 768).sign()).bfloat16()
    update = LowRank(torch.randn(2, 768).sign(), torch.randn(512, 2).sign(), torch.arange(512), 5e-6)
    exact = update.scale * update.up @ update.down
    assert torch.equal((base.float() + exact).bfloat16(), base)
    whole, in_parts = base.clone(), base.clone()
    update.add_to(whole, 0, 0)
    for row, column in (0, 0), (0, 384), (256, 0), (256, 384):
        update.add_to(in_parts[row : row + 256, column : column + 384], row, column)
    assert torch.equal(whole, in_parts)
    kept = ((whole.float() - base.float()) * exact).sum() / exact.square().sum()
    assert kept == pytest.approx(1, abs=0.05)


def test_the_plan_counts_adapters_and_no_reference(plan):
    def actor(*keys):
        facts = plan(*on_its_shape("grpo_8b_lora"), "actor.use_kl_loss=true", *keys)[1]
        return facts["roles"], facts["roles"]["actor"]["bytes_by_stage"][0], facts["checkpoint_bytes"]

    roles, held, checkpoint = actor()
    adapters = 32 * 36 * (2 * 8192 + 2 * 5120 + 3 * 16384)  # the rank, the layers, and each module's two sides
    assert list(roles) == ["actor", "rollout"] and roles["actor"]["adapter_parameters"] == adapters
    assert (held["gradients"], held["optimizer"], checkpoint) == (4 * adapters, 12 * adapters, 14 * adapters)
    in_full = actor("model.lora.rank=0")[1]
    assert held["parameters"] == in_full["parameters"] + 2 * adapters
    assert sum(held.values()) < 0.15 * sum(in_full.values())
