"""The shapes of three large models, and syncs of them on 1,024 ranks."""

import transformers

from megaflow.models.spec import ModelSpec
from megaflow.weights.layout import RolloutLayout, TrainLayout


def llama_70b():
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    return ModelSpec.of(config)


def qwen3_235b():
    config = transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=4096,
        moe_intermediate_size=1536,
        num_hidden_layers=94,
        num_attention_heads=64,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    )
    return ModelSpec.of(config)


def deepseek_v3():
    return ModelSpec.of(transformers.DeepseekV3Config())  # its defaults are the release's


BUCKET = 256 << 20  # elements: the default of 512 MB, in bf16
_UNEVEN = dict(pp=8, first_stage_layers=11, last_stage_layers=11)
LARGE_SYNCS = {
    "Llama-70B, TP8 PP8 to TP8, shared": (llama_70b, TrainLayout(1024, 8, 8), RolloutLayout(1024, 8), True),
    "Llama-70B, TP8 PP4 VPP5 to TP4, shared": (llama_70b, TrainLayout(1024, 8, 4, 5), RolloutLayout(1024, 4), True),
    "Llama-70B, TP4 PP8 to TP16, 512 + 512": (llama_70b, TrainLayout(512, 4, 8), RolloutLayout(512, 16), False),
    "Llama-70B, TP8 PP4 to TP8, 992 + 32": (llama_70b, TrainLayout(992, 8, 4), RolloutLayout(32, 8), False),
    "Qwen3-235B, TP4 PP8 EP32 to TP16, shared": (
        qwen3_235b,
        TrainLayout(1024, 4, ep=32, **_UNEVEN),
        RolloutLayout(1024, 16),
        True,
    ),
    "Qwen3-235B, TP4 PP8 EP8 to TP32 EP32, 512 + 512": (
        qwen3_235b,
        TrainLayout(512, 4, ep=8, **_UNEVEN),
        RolloutLayout(512, 32, 32),
        False,
    ),
    "DeepSeek-V3, PP8 EP64 to TP4 DP16 EP64, shared": (
        deepseek_v3,
        TrainLayout(1024, pp=8, ep=64, first_stage_layers=7, last_stage_layers=6),
        RolloutLayout(1024, 64, 64, dp=16),
        True,
    ),
    "DeepSeek-V3, TP4 PP8 EP16 to TP32, 512 + 512": (
        deepseek_v3,
        TrainLayout(512, 4, 8, ep=16, first_stage_layers=7, last_stage_layers=6),
        RolloutLayout(512, 32),
        False,
    ),
}
