"""Gemma 3 without a vision tower. Most layers have a sliding window, and a RoPE of their own."""

from megaflow.models.architecture import Architecture, Block
from megaflow.models.blocks import ATTENTION, CENTRED_NORMS, DENSE_MLP, QK_NORM, SANDWICH_FRAME

_OWN = Block((), fields=lambda config: {"activation": "gelu", "softmax_scale": config.query_pre_attn_scalar**-0.5})

ARCHITECTURE = Architecture(
    name="Gemma3",
    classifier_name="Gemma3Text",
    blocks=(SANDWICH_FRAME, CENTRED_NORMS, ATTENTION, QK_NORM, DENSE_MLP, _OWN),
    sglang_class="gemma3_causal:Gemma3ForCausalLM",
    required={
        "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    free=("hidden_act",),  # which Gemma does not read
    is_llama_like=False,
)
