"""Tiny random models of every family, saved by transformers with a tokenizer of single characters."""

import copy
import json
import string

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

PAD, BOS, EOS = 0, 1, 2
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}:{% endif %}"

_SHAPE = dict(
    vocab_size=101,  # no TP divides it, and the tokenizer lacks its last ids
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=128,
    tie_word_embeddings=False,
    bos_token_id=BOS,
    eos_token_id=EOS,
)
FAMILIES = {
    "llama": dict(tie_word_embeddings=True),
    "mistral": dict(sliding_window=None),
    "qwen2": dict(num_attention_heads=8, head_dim=16, rope_parameters=dict(rope_type="default", rope_theta=1e6)),
    "qwen3": dict(head_dim=16, tie_word_embeddings=True),
    "qwen3_moe": dict(head_dim=16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, norm_topk_prob=True),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
}

_ROPE = dict(rope_type="default", rope_theta=1e4)
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=32)
_HYBRID = dict(
    head_dim=32,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    layer_types=["linear_attention", "full_attention"] * 2,
    full_attention_interval=2,
)
_MROPE = dict(rope_parameters=_ROPE | dict(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True))
_SHARED = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, shared_expert_intermediate_size=16)
_SIGMOID = dict(
    moe_intermediate_size=16,
    n_routed_experts=8,
    num_experts_per_tok=3,
    n_shared_experts=1,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=2.5,
    first_k_dense_replace=1,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    moe_layer_freq=1,
)
_LATENT = _SIGMOID | dict(
    num_key_value_heads=4, q_lora_rank=24, kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=12
)
_WINDOWS = dict(head_dim=16, sliding_window=6, layer_types=["sliding_attention", "full_attention"] * 2)
_GEMMA = _WINDOWS | dict(query_pre_attn_scalar=24, tie_word_embeddings=True, pad_token_id=None)
_SCALED_ROPES = dict(sliding_attention=_ROPE, full_attention=dict(rope_type="linear", rope_theta=1e5, factor=8.0))
# The families whose layers are not Llama's. Kin differ in shape, so that between them they have every option.
OTHER_FAMILIES = {
    "qwen3_5": _HYBRID | _MROPE | dict(tie_word_embeddings=True),
    "qwen3_5_text": _HYBRID | _MROPE | dict(linear_num_value_heads=4, linear_conv_kernel_dim=3),
    "qwen3_5_moe": _HYBRID | _MROPE | _SHARED,
    "qwen3_5_moe_text": _HYBRID | _MROPE | _SHARED | dict(num_key_value_heads=1),
    "qwen3_next": _HYBRID | _SHARED | dict(linear_num_key_heads=2, linear_num_value_heads=6, linear_value_head_dim=32),
    "deepseek_v3": _LATENT
    | dict(n_routed_experts=16, num_experts_per_tok=4, n_group=4, topk_group=2, num_nextn_predict_layers=1)
    | dict(rope_parameters=_YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
    "kimi_k2": _LATENT | dict(q_lora_rank=None, n_shared_experts=2),  # both as Moonlight has them
    "glm4_moe_lite": _LATENT | dict(v_head_dim=32, rope_parameters=_ROPE),
    "glm4_moe": _SIGMOID | dict(head_dim=32, attention_bias=True, use_qk_norm=True, first_k_dense_replace=2),
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA | dict(num_key_value_heads=1, sliding_window=9, rope_parameters=_SCALED_ROPES),
    "gpt_oss": _WINDOWS
    | dict(
        intermediate_size=64, num_local_experts=4, num_experts_per_tok=2, rope_parameters=_YARN | dict(truncate=False)
    ),
}
_QWEN_VISION = dict(
    depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=32, num_position_embeddings=4
)
_VISION_TOWERS = {
    "qwen3_5": _QWEN_VISION | dict(patch_size=2),
    "qwen3_5_moe": _QWEN_VISION | dict(patch_size=2),
    "gemma3": dict(
        num_hidden_layers=1, hidden_size=8, intermediate_size=8, num_attention_heads=2, image_size=32, patch_size=2
    ),
}
_CENTRED_NORMS = ("qwen3_5", "qwen3_next", "gemma3")


def tiny_config(family, **changes):
    settings = copy.deepcopy(_SHAPE | (FAMILIES | OTHER_FAMILIES)[family] | changes)
    if family in _VISION_TOWERS:
        tied = settings["tie_word_embeddings"]
        settings = dict(text_config=settings, vision_config=_VISION_TOWERS[family], tie_word_embeddings=tied)
    return transformers.AutoConfig.for_model("deepseek_v3" if family == "kimi_k2" else family, **settings)


def tiny_tokenizer():
    """ "ab" is one token, so the ids of "a" and "b" do not survive decoding and encoding again."""
    pieces = ["<pad>", "<s>", "</s>", *string.digits, *string.ascii_letters, *"+-=?:.,", "Ġ", "ab"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("a", "b")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=TEMPLATE
    )


def save_tiny_model(folder, family, seed=0, **changes):
    torch.manual_seed(seed)
    auto = transformers.AutoModelForImageTextToText if family in _VISION_TOWERS else transformers.AutoModelForCausalLM
    model = auto.from_config(tiny_config(family, **changes), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        is_centred = family.startswith(_CENTRED_NORMS) and "linear_attn" not in name
        parameter.data.normal_(1.0 if "norm" in name and not is_centred else 0.0, 0.15)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(0.0, 0.1)
        elif name.endswith("A_log"):  # a slow decay, so that a lost state shows
            tensor.uniform_(-5, -1)
        elif name.endswith("gate_up_proj_bias"):  # so that some values are clamped
            tensor[:, :4] = torch.tensor([7.0, 7.0, -1.0, -7.0])
    model.save_pretrained(folder)
    if family in OTHER_FAMILIES:
        _make_like_the_release(folder, family, model)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def _make_like_the_release(folder, family, model):
    """Released files have tensors for multi-token prediction, and some stack their experts."""
    tensors = load_file(folder / "model.safetensors")
    if family == "qwen3_5_moe":
        tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
        tensors |= {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}
    if family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
        tensors["mtp.fc.weight"] = torch.randn(32, 64)
    if family == "deepseek_v3":
        tensors[f"model.layers.{model.config.num_hidden_layers}.eh_proj.weight"] = torch.randn(32, 64)
    save_file(tensors, folder / "model.safetensors", dict(format="pt"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | dict(model_type=family)))
