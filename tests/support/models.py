"""Tiny random models of every family, saved by transformers with a tokenizer of single characters."""

import string

import tokenizers
import torch
import transformers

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


def tiny_config(family, **changes):
    return transformers.AutoConfig.for_model(family, **_SHAPE | FAMILIES[family] | changes)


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
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
