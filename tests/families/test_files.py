"""Each family's files come back bit for bit: through `convert`, through an export, and through a checkpoint."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from megaflow.errors import UserError
from megaflow.models.hub import Model
from megaflow.offline.convert.conversion import convert
from tests.families.support import export, tensors_in
from tests.support import oracle
from tests.support.models import OTHER_FAMILIES
from tests.training.harness import THREE_BATCHES, Case, assert_tensors_match, three_oracle_steps
from tests.training.support import train_and_save

IN_CI = ("qwen3_5_moe",)
EACH_FAMILY = [pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.slow]) for name in OTHER_FAMILIES]


def assert_same_files(folder, original):
    torch.testing.assert_close(tensors_in(folder), tensors_in(original), rtol=0, atol=0)
    configs = [json.loads((each / "config.json").read_text()) for each in (folder, original)]
    assert [(config["model_type"], config["architectures"]) for config in configs[1:]] == [
        (configs[0]["model_type"], configs[0]["architectures"])
    ]


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_convert_gives_the_files_back_through_megatrons_format(tiny, tmp_path, family):
    convert(str(tiny(family)), tmp_path / "megatron", to="megatron")
    convert(str(tmp_path / "megatron"), tmp_path / "back")
    assert_same_files(tmp_path / "back", tiny(family))


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_converted_model_loads_into_the_trainer_and_is_exported_as_the_original(tiny, tmp_path, family):
    convert(str(tiny(family)), tmp_path / "megatron", to="megatron")
    ep = 2 if Model.find(str(tiny(family))).spec.experts else 1
    exported = export(tmp_path / "megatron", Case(tp=2, ep=ep), tmp_path / "exported")
    assert_same_files(exported, tiny(family))
    tokens = torch.arange(20)[None]
    assert torch.equal(oracle.load(exported)(tokens).logits, oracle.load(tiny(family))(tokens).logits)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_checkpoint_resumes_at_another_layout_and_converts_without_the_original(tiny, tmp_path, family):
    original = shutil.copytree(tiny(family), tmp_path / "original")
    ep = 2 if Model.find(str(original)).spec.experts else 1
    train_and_save(original, Case(tp=2, ep=ep), THREE_BATCHES[:2], tmp_path / "second")
    shutil.rmtree(original)
    ranks = train_and_save(tmp_path / "second", Case(pp=2), THREE_BATCHES[2:], tmp_path / "third")
    expected = three_oracle_steps(tiny(family))["parameters"]
    assert_tensors_match(ranks, expected, 1e-5)

    convert(str(tmp_path / "third"), tmp_path / "final")
    torch.testing.assert_close(oracle.as_saved(oracle.load(tmp_path / "final")), expected, rtol=0, atol=1e-5)
    before = tensors_in(tiny(family))
    after = tensors_in(tmp_path / "final")
    untrained = [name for name in before if any(word in name for word in ("vis", "mtp", "projector", "layers.4."))]
    assert after.keys() == before.keys() and all(torch.equal(after[name], before[name]) for name in untrained)


def test_the_routers_bias_keeps_all_its_bits_in_bfloat16(tiny, tmp_path):
    before = tensors_in(tiny("glm4_moe"))
    expected = {name: tensor if "correction_bias" in name else tensor.bfloat16() for name, tensor in before.items()}
    exported = export(tiny("glm4_moe"), Case(pp=2, dtype=torch.bfloat16), tmp_path / "exported")
    convert(str(tiny("glm4_moe")), tmp_path / "converted", dtype=torch.bfloat16)
    for folder in exported, tmp_path / "converted":
        torch.testing.assert_close(tensors_in(folder), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen3_5_text", "qwen3_next", "deepseek_v3", "gemma3", "gemma3_text", "gpt_oss"]
)
def test_a_value_head_is_exported_as_transformers_classifier(tiny, tmp_path, family):
    exported = export(tiny(family), Case(), tmp_path / "critic", head="value")
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(exported, output_loading_info=True)
    assert not report["missing_keys"] and model.config.architectures == [type(model).__name__]
    assert Model.find(str(exported), "value").has_value_head()


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (
            "qwen3_5_moe",
            lambda tensors: tensors.pop("model.language_model.layers.1.mlp.experts.down_proj"),
            "down_proj is missing",
        ),
        (
            "qwen3_next",
            lambda tensors: tensors.update({"model.layers.0.linear_attn.conv1d.weight": torch.ones(3, 1, 4)}),
            r"implies \(256, 1, 4\)",
        ),
        ("glm4_moe", lambda tensors: tensors.pop("model.layers.3.mlp.gate.e_score_correction_bias"), "bias is missing"),
        ("deepseek_v3", lambda tensors: tensors.update({"model.layers.40.x": torch.ones(1)}), "layers.40.x is unknown"),
    ],
)
def test_a_tensor_that_differs_from_the_config_is_named_as_it_is_stored(tiny, tmp_path, family, change, message):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    tensors = tensors_in(folder)
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        Model.find(str(folder))
    with pytest.raises(UserError, match=message):
        convert(str(folder), tmp_path / "converted")
