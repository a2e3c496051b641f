"""Block-FP8 and MXFP4 files load by dequantising, and `convert` writes them in bf16."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megaflow.errors import UserError
from megaflow.models.hub import Model
from megaflow.offline.convert.conversion import convert
from tests.families.support import export, tensors_in
from tests.training.harness import Case

BLOCK = [16, 20]  # most tensors end in part blocks, as DeepSeek-V3's kv_a_proj_with_mqa does


def in_fp8(tensors):
    """Return the quantised tensors, and the values that they stand for."""
    stored = dict(tensors)
    meant = dict(tensors)
    for name, weight in tensors.items():
        if "_proj" not in name or weight.ndim < 2 or "visual" in name:
            continue
        starts = [range(0, size, side) for size, side in zip(weight.shape[-2:], BLOCK, strict=True)]
        scales = (0.5 + torch.rand(*weight.shape[:-2], *map(len, starts))) / 300
        stored[f"{name}_scale_inv"] = scales
        stored[name] = (weight * 300).to(torch.float8_e4m3fn)
        meant[name] = stored[name].float()
        for (i, row), (j, column) in itertools.product(*map(enumerate, starts)):
            meant[name][..., row : row + BLOCK[0], column : column + BLOCK[1]] *= scales[..., i, j, None, None]
    return stored, meant


def in_mxfp4(tensors):
    stored = dict(tensors)
    meant = dict(tensors)
    for name in (name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, meant


def quantized(original, folder):
    shutil.copytree(original, folder)
    config = json.loads((folder / "config.json").read_text())
    is_mx = config["model_type"] == "gpt_oss"
    torch.manual_seed(0)
    stored, meant = (in_mxfp4 if is_mx else in_fp8)(tensors_in(folder))
    save_file(stored, folder / "model.safetensors")
    quantization = dict(quant_method="mxfp4") if is_mx else dict(quant_method="fp8", weight_block_size=BLOCK)
    (folder / "config.json").write_text(json.dumps(config | dict(quantization_config=quantization)))
    return stored, meant


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe", "qwen3_5_moe", "gpt_oss"])
def test_convert_writes_bfloat16(tiny, tmp_path, family):
    stored, meant = quantized(tiny(family), tmp_path / "model")
    convert(str(tmp_path / "model"), tmp_path / "plain")
    was_plain = {name for name, tensor in stored.items() if tensor.dtype == torch.float32}
    expected = {name: tensor if name in was_plain else tensor.bfloat16() for name, tensor in meant.items()}
    assert len(was_plain & meant.keys()) < len(meant)
    torch.testing.assert_close(tensors_in(tmp_path / "plain"), expected, rtol=0, atol=0)
    assert "quantization_config" not in (tmp_path / "plain/config.json").read_text()


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_each_rank_dequantises_its_own_slices(tiny, tmp_path, family):
    _, meant = quantized(tiny(family), tmp_path / "model")
    exported = export(tmp_path / "model", Case(tp=2, ep=2), tmp_path / "exported")
    torch.testing.assert_close(tensors_in(exported), meant, rtol=0, atol=0)
    assert Model.find(str(exported)).spec == Model.find(str(tmp_path / "model")).spec


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (None, "has no quantization_config"),
        (dict(quant_method="fp8", weight_block_size=[8, 8]), "scale_inv has the shape"),
        (dict(quant_method="fp8"), "only FP8 in blocks and MXFP4"),
        (dict(quant_method="awq"), "only FP8 in blocks and MXFP4"),
    ],
)
def test_files_that_the_config_does_not_explain_are_refused(tiny, tmp_path, quantization, message):
    quantized(tiny("qwen3"), tmp_path / "model")
    path = tmp_path / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(quantization_config=quantization)))
    with pytest.raises(UserError, match=message):
        Model.find(str(path.parent))
