"""Each family through the loop on null GPUs, with SGLang's default graphs."""

from pathlib import Path

import pytest

from tests.emulated.launcher import on_null_gpu
from tests.families.test_rollout import rollout
from tests.support.models import FAMILIES, OTHER_FAMILIES
from tests.support.runs import read_metrics, tiny_overrides

# SGLang's GPU code wants realistic sizes.
_DENSE = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=2)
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
LAYOUTS = {"deepseek_v3": rollout(dp=2, ep=2), "qwen3_5_moe": rollout(dp=2, ep=2), "qwen3_5": rollout(tp=2)}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES | OTHER_FAMILIES)
def test_sglang_samples_as_the_trainer_would_and_holds_what_its_own_loader_makes(tiny, tmp_path, family):
    keys = [
        f"flow={Path(__file__).with_name('verified_flow.py')}:verified",
        "trainer={device:cuda,total_training_steps:1}",
        "data={train_batch_size:1,max_response_length:3}",
        "rollout={deterministic:false,n:2}",
        "actor={entropy_coeff:0.1,optim:{lr:0.02}}",
        "rollout.checkpoint_engine.update_weights_bucket_megabytes=0.5",
        # The emulator holds no large tensor.
        "rollout.engine_kwargs.sglang={max_total_tokens:2048,max_mamba_cache_size:32}",
        f"trainer.n_gpus_per_node={2 if family in LAYOUTS else 1}",
        LAYOUTS.get(family, rollout()),
    ]
    model = tiny(family, **_DENSE | SHAPES[family])
    printed = on_null_gpu("python", "-m", "megaflow", "train", *tiny_overrides(model, tmp_path), *keys)
    assert "SGLang's own loader agrees" in printed
    assert read_metrics(tmp_path / "run")[0]["actor/grad_norm"] > 0
