"""What several tests of emulated share."""

import json
import math
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.emulated.launcher import ROOT, on_null_gpu
from tests.support.models import FAMILIES
from tests.support.runs import read_metrics, tiny_overrides


def downloaded_extra(extra, *companions):
    """Returns a folder with the pinned release's Python. It is downloaded once, which needs a network."""
    [pin] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    package = re.sub(r"\[.*\]", "", pin)
    folder = ROOT / ".null_gpu_cache" / package.replace("==", "-")
    if not any(folder.glob("*.dist-info")):
        uv = shutil.which("uv") or ROOT / ".venv-uv/bin/uv"
        options = ["--python", sys.executable, "--no-deps", "--compile-bytecode", "--target", folder]
        subprocess.run([uv, "pip", "install", *options, package, *companions], check=True)
    return folder


# SGLang's GPU code wants realistic sizes.
DENSE = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=2)
_WINDOWS = dict(head_dim=64, layer_types=["sliding_attention", "full_attention"])
_HYBRID = dict(head_dim=64, linear_key_head_dim=64, linear_value_head_dim=64, linear_conv_kernel_dim=4)
_HYBRID |= dict(layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2, linear_num_value_heads=4)
_MROPE = dict(rope_type="default", partial_rotary_factor=0.25, mrope_section=[4, 2, 2], mrope_interleaved=True)
_SHARED = dict(moe_intermediate_size=128, shared_expert_intermediate_size=128)
_SIGMOID = dict(moe_intermediate_size=128, first_k_dense_replace=1)
_LATENT = _SIGMOID | dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
SHAPES = {
    **{family: dict(head_dim=64) for family in FAMILIES},
    "qwen3_moe": dict(head_dim=64, moe_intermediate_size=128),
    "qwen3_5": _HYBRID | dict(rope_parameters=_MROPE),
    "qwen3_5_text": _HYBRID | dict(rope_parameters=_MROPE),
    "qwen3_5_moe": _HYBRID | _SHARED | dict(rope_parameters=_MROPE),
    "qwen3_5_moe_text": _HYBRID | _SHARED | dict(rope_parameters=_MROPE),
    "qwen3_next": _HYBRID | _SHARED,
    "deepseek_v3": _LATENT | dict(q_lora_rank=128),
    "kimi_k2": _LATENT,
    "glm4_moe_lite": _LATENT | dict(q_lora_rank=128),
    "glm4_moe": _SIGMOID | dict(head_dim=64),
    "gemma3_text": _WINDOWS,
    "gemma3": _WINDOWS,
    "gpt_oss": _WINDOWS,
}


def uuid(card):
    return f"GPU-{card:02x}000000-0000-0000-0000-000000000000"


# SGLang's GPU code wants realistic head sizes.
SHAPE = dict(hidden_size=256, head_dim=64, intermediate_size=256, num_hidden_layers=2)


def train_watched(model, folder, *overrides):
    common = [
        f"flow={Path(__file__).with_name('watched_flow.py')}:watched",
        "trainer={device:cuda,total_training_steps:2}",
        "data={train_batch_size:2,max_response_length:6}",
        "rollout.deterministic=false",
        "rollout.checkpoint_engine.update_weights_bucket_megabytes=0.5",
    ]
    on_null_gpu("python", "-m", "megaflow", "train", *tiny_overrides(model, folder), *common, *overrides)
    return read_metrics(folder / "run")


def sglang_shard(model, rank, tp):
    """Cuts a Qwen3's files into what one TP rank of SGLang should hold, without the weight map."""
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(model / "model.safetensors").items()}
    experts = range(sum(name.startswith("model.layers.0.mlp.experts") for name in tensors) // 3)

    def rows(prefix, *names):
        return torch.cat([tensors[f"{prefix}.{name}.weight"].chunk(tp)[rank] for name in names])

    def columns(prefix, name):
        return tensors[f"{prefix}.{name}.weight"].chunk(tp, 1)[rank]

    shard = {name: tensor for name, tensor in tensors.items() if "norm" in name or name.endswith("mlp.gate.weight")}
    for name in "model.embed_tokens.weight", "lm_head.weight":
        padded = torch.nn.functional.pad(tensors[name], (0, 0, 0, -len(tensors[name]) % 64))
        shard[name] = padded.chunk(tp)[rank]
    for layer in range(SHAPE["num_hidden_layers"]):
        attention = f"model.layers.{layer}.self_attn"
        shard[f"{attention}.qkv_proj.weight"] = rows(attention, "q_proj", "k_proj", "v_proj")
        shard[f"{attention}.o_proj.weight"] = columns(attention, "o_proj")
        mlp = f"model.layers.{layer}.mlp"
        if experts:
            prefixes = [f"{mlp}.experts.{expert}" for expert in experts]
            shard[f"{mlp}.experts.w13_weight"] = torch.stack([rows(p, "gate_proj", "up_proj") for p in prefixes])
            shard[f"{mlp}.experts.w2_weight"] = torch.stack([columns(p, "down_proj") for p in prefixes])
        else:
            shard[f"{mlp}.gate_up_proj.weight"] = rows(mlp, "gate_proj", "up_proj")
            shard[f"{mlp}.down_proj.weight"] = columns(mlp, "down_proj")
    return shard


def held_by_sglang(seen, rank=0):
    return load_file(seen / f"model-rank-{rank}-part-0.safetensors")


def assert_sglang_holds(model, seen, tp):
    for rank in range(tp):
        torch.testing.assert_close(held_by_sglang(seen, rank), sglang_shard(model, rank, tp), rtol=0, atol=0)


def assert_trained(rows, seen, algorithm):
    trained = ["actor", "critic"] if algorithm == "ppo" else ["actor"]
    assert [row["training/global_step"] for row in rows] == list(range(1, int(seen.name) + 1))
    assert all(0 < row[f"{role}/grad_norm"] < math.inf for row in rows for role in trained)
    trainers = json.loads((seen / "processes.json").read_text())["trainers"]
    assert set(trainers) == ({*trained, "ref"} if algorithm == "ppo" else {*trained})
    for counters in (counters for ranks in trainers.values() for counters in ranks):
        assert counters["launches"] > 0
        assert counters["uncomputed_launches"] == 0
        assert counters["contexts"] == 1
    if algorithm == "ppo":  # the reference is the actor until the first update, and no longer
        assert rows[0]["actor/kl_loss"] < 1e-3 < rows[1]["actor/kl_loss"]
