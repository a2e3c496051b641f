"""What surrounds the mixers and MLPs: the embedding, the heads and the norms."""

from dataclasses import replace

from megaflow.models.architecture import Block, Kind


def in_layer(*kinds: Kind) -> tuple[Kind, ...]:
    """Give names that are relative to a layer their beginnings."""
    hf = "model.layers.{layer}."
    megatron = "decoder.layers.{layer}."
    return tuple(
        replace(
            kind,
            name=hf + kind.name,
            megatron=megatron + kind.megatron,
            sglang=hf + kind.sglang,
            stack=kind.stack and hf + kind.stack,
        )
        for kind in kinds
    )


def norm(name: str, size: str, megatron: str) -> Kind:
    return Kind(f"{name}.weight", (size,), f"{megatron}.weight", f"{name}.weight")


_TABLE = "model.embed_tokens.weight"
EMBEDDING = Kind(_TABLE, ("vocab", "hidden"), "embedding.word_embeddings.weight", _TABLE, "vocab")
LM_HEAD = Kind("lm_head.weight", ("vocab", "hidden"), "output_layer.weight", "lm_head.weight", "vocab")
VALUE_HEAD = Kind("score.weight", ("outputs", "hidden"), "value_head.weight", "")

_FINAL_NORM = norm("model.norm", "hidden", "decoder.final_layernorm")
_INPUT_NORM = norm("input_layernorm", "hidden", "input_layernorm")

# The embedding, and RMS norms before the mixer, the MLP and the head.
FRAME = Block(
    (EMBEDDING, *in_layer(_INPUT_NORM, norm("post_attention_layernorm", "hidden", "pre_mlp_layernorm")), _FINAL_NORM)
)
# The same with a scaled embedding, and with norms after the mixer and the MLP too.
SANDWICH_FRAME = Block(
    (
        EMBEDDING,
        *in_layer(
            _INPUT_NORM,
            norm("post_attention_layernorm", "hidden", "self_attention.output_norm"),
            norm("pre_feedforward_layernorm", "hidden", "pre_mlp_layernorm"),
            norm("post_feedforward_layernorm", "hidden", "mlp.output_norm"),
        ),
        _FINAL_NORM,
    ),
    fields=lambda config: {"has_output_norms": True, "embedding_scale": config.hidden_size**0.5},
)
# Norms multiply by one plus their weight.
CENTRED_NORMS = Block((), {"layernorm_zero_centered_gamma": True})
